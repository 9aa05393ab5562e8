"""A model gives a packing what it gives the same rows unshared."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax import linear_cross_entropy, models, pack, shift_labels
from tests.models.helpers import assert_all_close, assert_close, by_name, randomised, tiny_model
from tests.models.meshes import AXES, make_mesh, needs_eight_devices
from tests.models.qwen3_5.helpers import TEXT, arguments, processed, small_qwen
from tests.models.test_lora import adapted
from tests.ops.packing.forests import groups, random_batch

FAMILIES = {
    "llama": functools.partial(tiny_model, num_hidden_layers=2, intermediate_size=38),
    "mistral": functools.partial(
        tiny_model,
        model_type="mistral",
        sliding_window=5,
        num_hidden_layers=2,
        intermediate_size=38,
    ),
    "qwen3.5": functools.partial(small_qwen, TEXT),
}
TOKENS, SEGMENT_IDS = random_batch(3, rows=6, length=20, most_documents=2)
BATCH = {"tokens": TOKENS, "segment_ids": SEGMENT_IDS}


def loss(model, inputs, labels):
    hidden = model(**inputs)
    return linear_cross_entropy(hidden, model.head, labels, reduction="sum"), hidden


step = jax.jit(nnx.grad(loss, has_aux=True))


def assert_same(model, batch, packing, packed_model=None):
    labels = np.asarray(shift_labels(batch["tokens"], segment_ids=batch["segment_ids"]))
    actual = step(packed_model or model, {"tokens": packing}, labels)
    with jax.set_mesh(None):
        expected = step(model, batch, labels)
    assert_close(actual[1], expected[1], 1e-4)
    assert_all_close(by_name(actual[0]), by_name(expected[0]), 1e-4)


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_and_every_gradient(api, family):
    model = FAMILIES[family]()
    model.set_attributes(implementation=api.implementation, raise_if_not_found=False)
    packing, labels = pack(**BATCH, length=48), shift_labels(**BATCH)
    assert (packing.ends >= 0).sum() < 0.8 * (SEGMENT_IDS != 0).sum()

    @jax.jit
    @functools.partial(nnx.grad, has_aux=True)
    def gradients(model, inputs):
        hidden = model(**inputs)
        return api.linear_cross_entropy(hidden, model.head, labels), hidden

    actual, expected = gradients(model, {"tokens": packing}), gradients(model, BATCH)
    assert_close(actual[1], expected[1], 1e-4)
    assert_all_close(by_name(actual[0]), by_name(expected[0]), 1e-4)


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Auto", {"data": 2, "sequence": 4}), ("Explicit", {"fsdp": 2, "sequence": 2, "tensor": 2})],
)
def test_on_eight_devices(family, kind, sizes, tmp_path):
    model = FAMILIES[family]()
    models.save_pretrained(model, tmp_path)
    with jax.set_mesh(make_mesh(kind, **sizes)):
        split = models.from_pretrained(tmp_path, axes=AXES, remat=True)
        assert_same(model, BATCH, pack(**BATCH, length=48, rows=2), split)


def test_adapters_and_remat():
    assert_same(randomised(adapted(remat=True), 1), BATCH, pack(**BATCH, length=20))


def with_images(model):
    """All rows have the same tokens until their last two. Rows 0 and 2 have the same image."""
    output = processed(4 * [[2, (4, 6), 3]], length=12)
    output["input_ids"][:, :9] = output["input_ids"][0, :9]
    output["pixel_values"][48:72] = output["pixel_values"][:24]
    output["pixel_values"][72:], output["image_grid_thw"][3] = (
        output["pixel_values"][:24],
        (1, 6, 4),
    )
    return arguments(model, output)


def test_placeholders_are_shared_only_for_the_same_image():
    places = pack(**with_images(small_qwen()), length=40).places
    assert (places == places[0])[:, :11].sum(1).tolist() == [11, 2, 9, 2]


@pytest.mark.slow
@pytest.mark.parametrize("length", [40, 12])
def test_images(length):
    model = small_qwen()
    assert_same(model, with_images(model), pack(**with_images(model), length=length))


@pytest.mark.slow
@needs_eight_devices
def test_images_on_eight_devices(tmp_path):
    model = small_qwen()
    models.save_pretrained(model, tmp_path)
    with jax.set_mesh(make_mesh("Explicit", data=2, sequence=2, tensor=2)):
        split, batch = models.from_pretrained(tmp_path, axes=AXES), with_images(model)
        assert_same(model, batch, pack(**batch, length=24, rows=2), split)


def test_micro_batches_add_up():
    model, labels = tiny_model(), np.asarray(shift_labels(**BATCH))
    parts = [{name: each[at::2] for name, each in BATCH.items()} for at in range(2)]
    packings = jax.tree.map(lambda *x: np.stack(x), *(pack(**x, length=60, rows=1) for x in parts))

    @jax.jit
    def total(model):
        one = functools.partial(step, model)
        stacked = {"tokens": packings}, np.stack([labels[::2], labels[1::2]])
        return jax.tree.map(lambda x: x.sum(0), jax.lax.map(lambda each: one(*each)[0], stacked))

    assert_all_close(by_name(total(model)), by_name(step(model, BATCH, labels)[0]), 1e-4)


def test_a_new_packing_of_the_same_shape_does_not_recompile():
    model, traces = small_qwen(TEXT), []
    call = jax.jit(lambda model, packing: traces.append(1) or model(packing))
    for batch in (BATCH, {"tokens": groups(2, 3, 9, 11) % 100}, {"tokens": 0 * TOKENS}):
        assert np.isfinite(call(model, pack(**batch, length=50, rows=2))).all()
    assert len(traces) == 1


def test_pairs_keep_their_leading_axes():
    model, pairs = tiny_model(), groups(3, 2, 4, 2).reshape(3, 2, 6) % 100
    call = jax.jit(lambda model, tokens: model(tokens))
    assert_close(call(model, pack(pairs, length=24)), call(model, pairs))


def test_errors():
    model, packing = tiny_model(), pack([[1, 2], [3, 4]], length=2)
    with pytest.raises(ValueError, match="`cache` cannot go with one"):
        model(packing, cache=model.init_cache(2, 4))
    for name in ("segment_ids", "positions", "embeddings", "vision"):
        with pytest.raises(ValueError, match=f"`{name}` cannot go with one"):
            model(packing, **{name: jnp.ones((2, 2), int)})
    with pytest.raises(ValueError, match="must stay whole"):
        model(jax.tree.map(lambda each: each[:1], packing))
    with pytest.raises(ValueError, match=r"ids from 0 to 130\. Received 131"):
        model(pack([[1, 131]], length=2))
