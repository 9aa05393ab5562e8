"""Qwen3.5's packing, cache, meshes and errors, against its own plain pass."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from fusedjax import linear_cross_entropy, models, shift_labels
from tests.models.helpers import assert_all_close, assert_close, by_name, tiny_model
from tests.models.meshes import AXES, make_mesh, needs_eight_devices
from tests.models.qwen3_5.helpers import MULTIMODAL, ROWS, TEXT, arguments, processed, small_qwen

call = jax.jit(lambda model, inputs, cache=None: model(**inputs, cache=cache))


@jax.jit
@nnx.value_and_grad
def step(model, inputs):
    labels = shift_labels(inputs["tokens"], segment_ids=inputs["segment_ids"])
    return linear_cross_entropy(model(**inputs), model.head, labels, reduction="sum")


@pytest.fixture(scope="module")
def model():
    return small_qwen()


@pytest.mark.slow
def test_a_packed_row_equals_its_documents_run_apart(model):
    apart = processed([ROWS["mixed"][0], ROWS["image"][1]])
    is_real = apart["attention_mask"] != 0
    packed = apart | {"input_ids": apart["input_ids"][is_real][None]}
    packed["attention_mask"] = (is_real * [[1], [2]])[is_real][None]
    apart, packed = arguments(model, apart), arguments(model, packed, 60)
    assert_close(call(model, packed)[0], call(model, apart)[is_real])
    assert_all_close(by_name(step(model, packed)[1]), by_name(step(model, apart)[1]), 2e-5)


@pytest.mark.slow
def test_decoding_in_steps_of_any_size_equals_one_pass(model):
    """The first piece ends with an image, and the second has padding in its middle."""
    output = processed([[2, (4, 6), 10], [14]], side="left")
    inputs = arguments(model, output)
    want, ids, mask = call(model, inputs), inputs["tokens"], inputs["segment_ids"]
    first = inputs | {"tokens": ids[:, :8], "segment_ids": mask[:, :8]}
    hidden, cache = call(model, first, model.init_cache(2, 18))
    got = [hidden]
    second = {
        "tokens": np.insert(ids[:, 8:15], 3, -1, 1),
        "segment_ids": np.insert(mask[:, 8:15], 3, 0, 1),
    }
    hidden, cache = call(model, second, cache)
    got.append(np.delete(hidden, 3, 1))
    for at in range(15, 18):
        hidden, cache = call(model, {"tokens": ids[:, at, None]}, cache)
        got.append(hidden)
    assert_close(np.concatenate(got, 1), want)


@pytest.mark.slow
def test_an_image_may_come_in_a_later_piece(model):
    output = processed([[9, (4, 6), 3]])
    pieces = [arguments(model, output | {"input_ids": output["input_ids"][:, 9:]})]
    pieces.insert(0, arguments(model, processed([[9]], length=9)))
    cache = model.init_cache(1, 18)
    for piece in pieces:
        hidden, cache = call(model, piece | {"segment_ids": None}, cache)
    assert_close(hidden, call(model, arguments(model, output))[:, 9:])


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Auto", {"sequence": 4}), ("Explicit", {"fsdp": 2, "sequence": 2, "tensor": 2})],
    ids=["ulysses on 4", "ulysses on 2 with fsdp and tensor"],
)
def test_a_mesh_gives_one_device_s_loss_and_gradients(model, kind, sizes, tmp_path):
    """An image and a document cross the seams, and the second row's shards have no image."""
    output = processed([[1, (2, 2, 4), 2, (6, 4), 2], [13]], length=20)
    output["attention_mask"][1, 6:13] = 2
    inputs = arguments(model, output)
    models.save_pretrained(model, tmp_path)
    # In float32, rounding alone moves the decays' small gradient by over 2e-5 on some processors.
    load = functools.partial(
        models.from_pretrained, tmp_path, dtype="float64", param_dtype="float64"
    )
    with jax.enable_x64(True):
        want = step(load(), inputs)
        with jax.set_mesh(make_mesh(kind, **sizes)):
            got = step(load(axes=AXES, remat=True), jax.device_put(inputs, jax.P(AXES.batch)))
    assert_close(got[0], want[0], 1e-10)
    assert_all_close(by_name(got[1]), by_name(want[1]), 1e-10)


@needs_eight_devices
def test_a_tower_whose_heads_do_not_divide_the_mesh(model):
    vision = arguments(model, processed(ROWS["mixed"]))["vision"]
    tower, run = (
        nnx.clone(model.visual),
        jax.jit(lambda tower: tower(jax.tree.map(jnp.asarray, vision))),
    )
    want = run(tower)
    tower.set_attributes(axes=AXES)
    with jax.set_mesh(make_mesh("Auto", data=2, tensor=4)):
        assert_close(run(tower), want)


def test_bfloat16_follows_float32(model):
    inputs = arguments(model, processed(ROWS["mixed"]))
    hidden = call(small_qwen(dtype=jnp.bfloat16), inputs)
    assert hidden.dtype == jnp.bfloat16
    assert_close(hidden, call(model, inputs), 0.06)


def test_the_published_sizes_need_no_model():
    ids = np.array([[5, 248_056, 248_056, 6], [7, 8, 9, 10]])
    pixels = torch.ones(8, 1536, dtype=torch.bfloat16)
    output = {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": [[1, 2, 4]]}
    assert models.prepare_vision(output, patch_budget=9).places.tolist() == [[1, 2, -1], [-1] * 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: {"input_ids": out["input_ids"][:, :7]}, "makes 11. Received 9.*truncated"),
        (lambda out: {"pixel_values": None, "image_grid_thw": None}, "makes 0. Received 11"),
        (lambda out: {"pixel_values": out["pixel_values"][4:]}, "the 44 patches .* Received 40"),
        (lambda out: {"pixel_values": out["pixel_values"][:, 1:]}, r"\[patches, 24\]"),
        (
            lambda out: {"image_grid_thw": out["image_grid_thw"][[1, 0, 2]]},
            "image 1 starts in row 0",
        ),
        (lambda out: {"image_grid_thw": [[1, 4, 11]]}, "multiples of 2"),
        (lambda out: processed([[1, (8, 6), 1]]), "`patch_budget` patches, 40. Row 0 has 48"),
    ],
)
def test_placeholders_and_patches_must_agree(model, change, message):
    output = processed(ROWS["image"])
    with pytest.raises(ValueError, match=message):
        arguments(model, output | change(output))


def test_vision_that_is_not_of_these_tokens(model):
    inputs = arguments(model, processed(ROWS["mixed"]))
    moved = inputs | {"tokens": np.roll(inputs["tokens"], 1, 1)}
    with pytest.raises(ValueError, match="Row 0 has none at index 2"):
        model(**moved)
    assert np.isnan(call(model, moved)).any((1, 2)).tolist() == [True, False]
    with pytest.raises(ValueError, match="end a prompt with text"):
        models.generate(
            model, **arguments(model, processed([[1, (2, 2)]])), key=None, max_new_tokens=1
        )
    with pytest.raises(ValueError, match=r"10 placeholders\. Received patches for 0"):
        models.generate(model, inputs["tokens"], None, max_new_tokens=1)
    with pytest.raises(ValueError, match=r"the tokens' rows, \(1,\). Received \(2,\)"):
        model(inputs["tokens"][:1], vision=inputs["vision"])
    with pytest.raises(ValueError, match=r"patches of 24 numbers.*Pass `model=`"):
        model([[1]], vision=models.prepare_vision({"input_ids": [[1]]}, patch_budget=4))
    for text_only in (tiny_model(), small_qwen(TEXT)):
        with pytest.raises(ValueError, match="needs a model with a vision tower"):
            text_only(**inputs)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("text_config.layer_types", ["linear_attention", "sliding_attention"]),
        ("text_config.linear_num_value_heads", 3),
        ("text_config.attn_output_gate", False),
        ("text_config.hidden_act", "gelu"),
        ("text_config.rope_parameters.mrope_interleaved", False),
        ("text_config.rope_parameters.partial_rotary_factor", 0.2),
        ("text_config.rope_parameters.mrope_section", [7, -1, 0]),
        ("vision_config.deepstack_visual_indexes", [0]),
        ("vision_config.out_hidden_size", 25),
        ("vision_config.num_position_embeddings", 24),
        ("quantization_config", {"bits": 4}),
        ("vision_config", None),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(path, value):
    config = section = copy.deepcopy(MULTIMODAL)
    *outer, name = path.split(".")
    for step_in in outer:
        section = section[step_in]
    section[name] = value
    with pytest.raises(ValueError, match=f"`{name}`"):
        models.from_config(config, rngs=nnx.Rngs(0))
