"""A model with `add_lora`, and perhaps 4-bit weights, against the same with merged weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fusedjax
from fusedjax import linear_cross_entropy, models, shift_labels
from fusedjax.models._common.sites import sites
from tests.models.checkpoint.adapters import FAMILIES, WIDE, base_model, trained
from tests.models.helpers import assert_all_close, assert_close, by_name, random_tokens
from tests.models.meshes import AXES, make_mesh, needs_eight_devices

TOKENS = random_tokens(4, 8) % 100
TOKENS[1::2, :5] = TOKENS[::2, :5]
ADAPTERS = nnx.DiffState(0, nnx.LoRAParam)


def loss(model, inputs=TOKENS):
    return linear_cross_entropy(model(inputs), model.head, shift_labels(TOKENS))


step = nnx.jit(nnx.value_and_grad(loss, argnums=ADAPTERS))


def adapted(folder, family, quantize=None, dropout=0.0, **options):
    models.save_pretrained(base_model(family, **WIDE | {"intermediate_size": 128}), folder)
    model = models.from_pretrained(folder, quantize=quantize, dtype=jnp.float32, **options)
    targets = ["all-linear", "lm_head"]
    models.add_lora(model, rank=3, alpha=2, targets=targets, dropout=dropout, rngs=nnx.Rngs(0))
    return trained(model)


def merged(model, folder):
    models.save_pretrained(model, folder / "merged", dtype=jnp.float32)
    return models.from_pretrained(folder / "merged", dtype=jnp.float32)


@pytest.mark.parametrize(
    ("family", "quantize", "remat"),
    [
        ("llama", None, False),
        pytest.param("qwen3_moe", "nf4", "offload", marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", "nf4", "layers", marks=pytest.mark.slow),
    ],
)
def test_the_gradients_follow_from_those_of_the_merged_weights(family, quantize, remat, tmp_path):
    model = adapted(tmp_path, family, quantize, remat=remat)
    whole = merged(model, tmp_path)
    expected_loss, gradients = jax.jit(jax.value_and_grad(loss))(whole)
    by_weights = {each.name: np.float64(each.weights[...]) for each in sites(gradients)}
    for inputs in (TOKENS, fusedjax.pack(TOKENS, length=32)):
        value, found = step(model, inputs)
        assert_close(value, expected_loss)
        holder = nnx.clone(model)
        nnx.update(holder, found)
        pairs = [
            (a, b.adapter) for a, b in zip(sites(model), sites(holder), strict=True) if a.adapter
        ]
        assert 2 * len(pairs) == len(jax.tree.leaves(found))
        for site, got in pairs:
            d_weights, own = by_weights[site.name] * 2 / 3, site.adapter
            assert_close(got.lora_a[...], d_weights @ own.lora_b[...].mT, 1e-4, site.name)
            assert_close(got.lora_b[...], own.lora_a[...].mT @ d_weights, 1e-4, site.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize", "implementation"),
    [
        ("llama", "nf4", "triton"),
        ("qwen3_moe", "nf4", None),
        ("qwen3_moe", "nf4", "triton"),
        ("qwen3_5_text", None, None),
    ],
)
def test_sampling_is_that_of_the_merged_weights(family, quantize, implementation, tmp_path):
    model = adapted(tmp_path, family, quantize, dropout=0.5)
    whole = merged(model, tmp_path)
    model.set_attributes(implementation=implementation)
    options = {"max_new_tokens": 3, "group_size": 2}
    found, expected = (
        models.generate(each, TOKENS[:1], jax.random.key(0), **options) for each in (model, whole)
    )
    np.testing.assert_array_equal(found[0], expected[0])
    assert_close(found[2], expected[2], 1e-4)


@pytest.mark.slow
@pytest.mark.wide
@pytest.mark.parametrize("remat", [True, "offload"])
def test_a_recomputed_layer_drops_what_it_dropped_before(remat, tmp_path):
    plain, again = (adapted(tmp_path, "llama", dropout=0.3, remat=each) for each in (False, remat))
    losses = []
    for _ in range(2):
        (value, gradients), expected = step(again), step(plain)
        assert_all_close(by_name(gradients), by_name(expected[1]))
        losses.append(float(value))
    again.eval()
    assert len({*losses, float(loss(again)), float(loss(again))}) == 3


@pytest.mark.slow
def test_only_the_layers_inputs_wait_in_host_memory():
    model = base_model("llama", num_hidden_layers=2)
    model.remat = "offload"
    kept = jax.make_jaxpr(lambda model: jax.vjp(lambda x: x(TOKENS), model)[1])(model).out_avals
    hidden = [each for each in kept if each.shape[:2] == TOKENS.shape and each.ndim > 2]
    on_host = [each.shape for each in hidden if each.memory_space == jax.memory.Space.Host]
    assert on_host == 2 * [(*TOKENS.shape, model.config.hidden_size)]
    expected = jax.jit(jax.grad(loss))(base_model("llama", num_hidden_layers=2))
    assert_all_close(by_name(jax.grad(loss)(model)), by_name(expected))


@needs_eight_devices
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes", "remat"),
    [("Explicit", {"fsdp": 2, "tensor": 2}, True), ("Auto", {"fsdp": 2, "sequence": 2}, "offload")],
)
def test_a_mesh_trains_and_samples_what_one_device_does(kind, sizes, remat, tmp_path):
    def results(model):
        drawn = models.generate(model, TOKENS, jax.random.key(0), max_new_tokens=2)
        return by_name(step(model)[1]) | {"log_probs": drawn[2]}

    expected = results(adapted(tmp_path, "llama", "nf4"))
    with jax.set_mesh(make_mesh(kind, **sizes)):
        model = adapted(tmp_path, "llama", "nf4", axes=AXES, remat=remat)
        assert_all_close(results(model), expected, 1e-4)


def test_new_adapters_change_nothing_and_the_base_shares_its_arrays():
    model = base_model("llama")
    before, expected = jax.tree.leaves(model), loss(model)
    models.add_lora(model, rank=2, targets=["all-linear", "lm_head"], rngs=nnx.Rngs(0))
    assert_close(loss(model), expected)
    base = models.without_adapters(trained(model))
    assert [*map(id, jax.tree.leaves(base))] == [*map(id, before)]
    assert loss(base) == expected != loss(model)


def test_a_new_adapter_on_a_router_changes_no_logit():
    options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    model = models.from_config(FAMILIES["mixtral"], **options)
    expected = model(TOKENS, return_routing=True)[1].logits
    models.add_lora(model, rank=2, targets="gate", rngs=nnx.Rngs(0))
    assert_close(model(TOKENS, return_routing=True)[1].logits, expected)


def test_an_adapter_that_cannot_be_taken_off_is_an_error():
    model = base_model("llama")
    layer = model.layers[0]
    layer.mlp = nnx.LoRA(24, 2, 24, base_module=layer.mlp, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.lora_a`, which cannot be taken off"):
        models.without_adapters(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"targets": ["q_proj", "query"]}, ValueError, "'query', which matches none"),
        ({"targets": []}, ValueError, "matches none"),
        ({"targets": "(q"}, ValueError, "no regular expression"),
        ({"targets": ["k_proj", "o_proj"]}, ValueError, "o_proj` has an adapter"),
        ({"rank": 0}, ValueError, "`rank`"),
        ({"dropout": 1.5}, ValueError, "`dropout`"),
        ({"rngs": 0}, TypeError, "`rngs`"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, error, message):
    model = base_model("llama")
    models.add_lora(model, rank=2, targets=r".*\.o_proj", rngs=nnx.Rngs(0))
    graph = nnx.graphdef(model)
    with pytest.raises(error, match=message):
        models.add_lora(model, **{"rank": 2, "targets": "k_proj", "rngs": nnx.Rngs(0)} | options)
    assert nnx.graphdef(model) == graph


def test_training_4_bit_weights_and_an_unknown_policy_are_errors(tmp_path):
    with pytest.raises(TypeError, match="4-bit weights cannot be trained"):
        nnx.grad(loss)(adapted(tmp_path, "llama", "nf4"))
    with pytest.raises(ValueError, match="'layers', 'offload'"):
        models.from_pretrained(tmp_path, remat="host")
