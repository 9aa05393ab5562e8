"""A model on a mesh computes what it does on one device, and leaves its tokens where they are."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from fusedjax import Axes, linear_cross_entropy, models, shift_labels
from fusedjax._runtime import default_device as hardware
from tests.models.helpers import (
    assert_all_close,
    assert_close,
    by_name,
    random_tokens,
    randomised,
    tiny_model,
)
from tests.models.meshes import AXES, make_mesh, moved, needs_eight_devices, part_shape

pytestmark = needs_eight_devices

SIZES = {"intermediate_size": 40, "head_dim": 4, "attention_bias": True, "model_type": "qwen3"}
MODELS = {
    # Its two key heads do not divide eight devices.
    "even": SIZES | {"vocab_size": 136, "num_attention_heads": 8},
    # Split two ways, its 131 words and 3 key heads do not divide, nor do a device's 3 heads again.
    "odd": SIZES
    | {"num_attention_heads": 6, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
COMBINED = {"fsdp": 2, "sequence": 2, "tensor": 2}

# No parameter has a multiple of 7 entries, so that tells activations from weights.
ROWS, LENGTH = 8, 56
TOKENS = random_tokens(ROWS, LENGTH)
# Documents start on the seams between devices and off them, and a device gets only padding.
SEGMENTS = 1 + (np.arange(LENGTH) >= 4 * np.arange(1, ROWS + 1)[:, None])
SEGMENTS[1, 20:] = 0


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for name, settings in MODELS.items():
        models.save_pretrained(tiny_model(**settings), folder / name)
    return lambda name, **options: models.from_pretrained(folder / name, **options)


def loss_fn(model, tokens, segment_ids=None):
    labels = shift_labels(tokens, segment_ids=segment_ids)
    return linear_cross_entropy(model(tokens, segment_ids=segment_ids), model.head, labels)


step = jax.jit(nnx.value_and_grad(loss_fn))


@pytest.fixture(scope="module")
def on_one_device(load):
    return functools.cache(lambda name: step(load(name), TOKENS, SEGMENTS))


def assert_same_step(got, want):
    assert_close(got[0], want[0])
    assert_all_close(by_name(got[1]), by_name(want[1]))


@pytest.mark.wide(2)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("even", {"data": 8}),
        ("even", {"sequence": 8}),
        ("even", {"fsdp": 8}),
        ("even", {"tensor": 8}),
        ("even", {"data": 2, "fsdp": 2, "tensor": 2}),
        ("odd", COMBINED),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else each,
)
def test_the_loss_and_gradients_are_those_of_one_device(load, on_one_device, name, sizes, kind):
    want = on_one_device(name)
    with jax.set_mesh(make_mesh(kind, **sizes)):
        model = load(name, axes=AXES)
        inputs = jax.device_put((TOKENS, SEGMENTS), P(AXES.batch, AXES.sequence))
        compiled = step.lower(model, *inputs).compile()
        got = compiled(model, *inputs)
    assert_same_step(got, want)
    parts = jax.tree.map(part_shape, (got[1], nnx.state(model)))
    assert jax.tree.leaves(parts[0]) == jax.tree.leaves(parts[1])

    gathered = moved(compiled, "all-gather")
    assert gathered or "fsdp" not in sizes
    for shape in gathered + moved(compiled, "collective-permute"):
        if math.prod(shape) % 7 == 0:
            # Key heads that are repeated have their gradient gathered, along the heads alone.
            assert shape[:2] == part_shape(inputs[0]), f"Activations of shape {shape} were moved."
    if name == "even":
        rows = part_shape(model.embed_tokens.embedding[...])[0]
        assert not [shape for shape in gathered if shape[0] in (rows, 136)], "The table was moved."


def test_on_an_explicit_mesh_the_types_stand_in_for_axes(load, on_one_device):
    want = on_one_device("odd")
    with jax.set_mesh(make_mesh("Explicit", **COMBINED)):
        model = load("odd", axes=AXES)
        model.set_attributes(axes=None)
        inputs = jax.device_put((TOKENS, SEGMENTS), P("fsdp", "sequence"))
        assert jax.eval_shape(model, inputs[0]).sharding.spec == P("fsdp", "sequence", None)
        assert_same_step(step(model, *inputs), want)


def test_lora_with_remat_and_tiled_mlps(load):
    def adapter_gradients(**options):
        model = load("even", remat=True, **options)
        model.set_attributes(chunk_size=64)
        layer = model.layers[0]
        for owner, name in ((layer.self_attn, "q_proj"), (layer.mlp, "down_proj")):
            base = getattr(owner, name)
            adapter = nnx.eval_shape(
                lambda base=base: nnx.LoRA(base.in_features, 3, base.out_features, rngs=nnx.Rngs(0))
            )
            setattr(owner, name, randomised(adapter, 1))
            getattr(owner, name).base_module = nnx.data(base)
        gradients = nnx.grad(loss_fn, argnums=nnx.DiffState(0, nnx.LoRAParam))
        compiled = jax.jit(gradients).lower(model, TOKENS).compile()
        return by_name(compiled(model, TOKENS)), moved(compiled, "all-gather")

    want, _ = adapter_gradients()
    with jax.set_mesh(make_mesh("Explicit", **COMBINED)):
        got, gathered = adapter_gradients(axes=AXES)
    assert len(got) == 4
    assert_all_close(got, want)
    assert max(map(math.prod, gathered)) <= 24 * 136  # Weights alone.


@pytest.mark.slow
@pytest.mark.wide
@pytest.mark.parametrize(("kind", "rows"), [("Auto", 1), ("Explicit", 4)])
def test_generate_samples_what_one_device_does(load, kind, rows):
    prompts, mask = TOKENS[:rows, :5], np.arange(5) >= np.arange(rows)[:, None]

    def generate(model):
        options = {"max_new_tokens": 4, "segment_ids": mask, "top_k": 20}
        return models.generate(model, prompts, jax.random.key(0), **options)

    want = generate(load("odd"))
    with jax.set_mesh(make_mesh(kind, **COMBINED)):
        got = generate(load("odd", axes=AXES))
    assert all(each.is_fully_replicated for each in got)
    np.testing.assert_array_equal(got[:2], want[:2])
    assert_close(got[2], want[2])


def test_eager_calls_with_a_cache_and_no_mesh_in_the_context(load):
    tokens = TOKENS[:2, :4]
    want = jax.jit(lambda model: model(tokens))(load("even"))
    mesh = make_mesh("Auto", data=2, tensor=4)
    model = load("even", axes=Axes(batch="data", heads="tensor", mesh=mesh))
    cache = model.init_cache(2, 4)
    assert part_shape(cache.layers[0].keys) == (1, 1, 4, 4)
    first, cache = model(tokens[:, :2], cache=cache)
    second, cache = model(tokens[:, 2:], cache=cache)
    assert_close(np.concatenate([first, second], 1), want)
    assert part_shape(cache.layers[0].keys) == (1, 1, 4, 4)

    with pytest.raises(ValueError, match=r"room for 4 tokens. This call would bring one to 5"):
        model(tokens[:, :1], cache=cache)
    with pytest.raises(ValueError, match="one sequence in each row"):
        model(tokens, segment_ids=np.full((2, 4), 2), cache=model.init_cache(2, 4))
    with pytest.raises(ValueError, match=r"from 0 to 135. Received 136"):
        model(np.full((2, 4), 136))


def test_dropout_advances_on_a_mesh(load):
    with jax.set_mesh(make_mesh("Explicit", data=2)):
        model = load("even", axes=AXES)
        mlp = model.layers[0].mlp
        mlp.up_proj = nnx.Sequential(mlp.up_proj, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        assert not np.allclose(model(TOKENS[:2, :2]), model(TOKENS[:2, :2]))


def test_cudnn_gets_whole_rows_of_one_devices_heads(monkeypatch):
    shapes = []

    def attention(query, key, value, **options):
        shapes.append((query.shape, key.shape, options["implementation"]))
        return query

    model = tiny_model(dtype=jnp.bfloat16, **MODELS["even"] | {"head_dim": 8})
    model.set_attributes(axes=AXES)
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    with jax.set_mesh(make_mesh("Auto", **COMBINED)):
        jax.eval_shape(model, np.zeros((6, 64), int))
    assert shapes == [((3, 64, 2, 8), (3, 64, 1, 8), "cudnn")]


def test_a_shard_map_around_the_model_may_split_only_the_batch(load):
    with jax.set_mesh(make_mesh("Auto", data=2, sequence=2)):
        model = load("even", axes=Axes(batch="data", sequence="sequence"))

        def hidden(spec, **options):
            call = jax.shard_map(lambda m, t: m(t), in_specs=(P(), spec), out_specs=spec, **options)
            return jax.eval_shape(call, model, TOKENS)

        assert hidden(P("data")).shape == (ROWS, LENGTH, 24)
        with pytest.raises(ValueError, match=r"only the batch.*\('sequence',\)"):
            hidden(P("data", "sequence"))
        with pytest.raises(ValueError, match=r"leaves out \('sequence',\)"):
            hidden(P("data"), axis_names={"data"})
