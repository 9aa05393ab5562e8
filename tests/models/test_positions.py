"""Documents that only `positions` mark are apart, as they are with `segment_ids`."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from fusedjax import linear_cross_entropy, models, shift_labels
from fusedjax._runtime.implementation import Objection
from fusedjax.ops.attention import cudnn
from tests.models.helpers import assert_all_close, assert_close, by_name, random_tokens, tiny_model
from tests.models.meshes import AXES, make_mesh, needs_eight_devices
from tests.models.qwen3_5.helpers import TEXT, arguments, processed, small_qwen

TOKENS = random_tokens(2, 12)
# The first row has a document of one token, and the second starts with the rest of one.
POSITIONS = np.array([np.r_[:5, :1, :6], np.r_[7:10, :9]])
SEGMENTS = np.array([[1] * 5 + [2] + [3] * 6, [1] * 3 + [2] * 9])
FAMILIES = {"llama": tiny_model, "qwen3.5": lambda: small_qwen(TEXT)}


@jax.jit
def call(model, tokens=TOKENS, **inputs):
    return model(tokens, **inputs)


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_those_of_packed_rows(family):
    @jax.jit
    @jax.value_and_grad
    def step(model, labels, **inputs):
        return linear_cross_entropy(model(TOKENS, **inputs), model.head, labels)

    model = FAMILIES[family]()
    loss, gradients = step(model, shift_labels(TOKENS, where=POSITIONS > 0), positions=POSITIONS)
    want = step(model, shift_labels(TOKENS, segment_ids=SEGMENTS), segment_ids=SEGMENTS)
    assert_close(loss, want[0])
    assert_all_close(by_name(gradients), by_name(want[1]), 2e-5)


@pytest.mark.parametrize("has_mask", [False, True])
def test_restarts_mean_what_they_do_in_transformers(has_mask, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model, mask = tiny_model(), np.ones_like(TOKENS)
    models.save_pretrained(model, tmp_path)
    want = transformers.AutoModel.from_pretrained(tmp_path)(
        torch.tensor(TOKENS),
        position_ids=torch.tensor(POSITIONS),
        attention_mask=torch.tensor(mask) if has_mask else None,
        use_cache=False,
    )
    got = call(model, positions=POSITIONS, segment_ids=mask if has_mask else None)
    assert_close(got, want.last_hidden_state.detach())


def test_positions_that_skip_ahead_are_one_sequence():
    model, positions = tiny_model(), np.arange(12, dtype=np.uint8) ** 2
    want = call(model, positions=positions, segment_ids=np.ones_like(TOKENS))
    assert_close(call(model, positions=positions), want)


@pytest.mark.wide
@pytest.mark.parametrize("has_text_row", [False, True])
def test_three_kinds_restart_together_and_not_within_an_image(has_text_row):
    model = small_qwen()
    # A word, an image of 2 x 3 tokens and a word. Then an image of 2 x 1 tokens and two words.
    inputs = arguments(model, processed([[1, (4, 6), 1, (4, 2), 2]], length=12))
    time = [0, 1, 1, 1, 1, 1, 1, 4, 0, 0, 2, 3]
    height = [0, 1, 1, 1, 2, 2, 2, 4, 0, 1, 2, 3]
    width = [0, 1, 2, 3, 1, 2, 3, 4, 0, 0, 2, 3]
    positions = np.array([np.r_[:8, :4]] * has_text_row + [time, height, width])[:, None]
    want = call(model, **inputs | {"segment_ids": np.array([[1] * 8 + [2] * 4])})
    assert_close(call(model, **inputs | {"segment_ids": None}, positions=positions), want)


def test_only_the_text_row_of_four_marks_documents():
    model, kinds = small_qwen(TEXT), random_tokens(3, 2, 12) % 7
    want = call(model, positions=kinds, segment_ids=SEGMENTS)
    assert_close(call(model, positions=np.array([POSITIONS, *kinds])), want)
    one_sequence = call(model, positions=kinds, segment_ids=np.ones_like(TOKENS))
    cached, _ = call(model, positions=np.array([POSITIONS, *kinds]), cache=model.init_cache(2, 12))
    assert_close(cached, one_sequence)


@pytest.mark.wide
@needs_eight_devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh(kind, tmp_path):
    models.save_pretrained(model := small_qwen(TEXT), tmp_path)
    want = call(model, segment_ids=SEGMENTS)
    with jax.set_mesh(make_mesh(kind, data=2, sequence=2)):
        tokens, positions = jax.device_put((TOKENS, POSITIONS), P("data", "sequence"))
        got = call(models.from_pretrained(tmp_path, axes=AXES), tokens, positions=positions)
    assert_close(got, want)


def test_whole_rows_are_still_offered_to_cudnn(monkeypatch):
    offered = []
    monkeypatch.setattr(
        cudnn, "objections", lambda *given: offered.append(not given[-1]) or [Objection("")]
    )
    jax.eval_shape(lambda model: model(TOKENS), tiny_model())
    assert offered
    assert all(offered)


def test_empty_rows():
    tokens = np.zeros((2, 0), int)
    assert call(tiny_model(), tokens, positions=tokens).shape == (2, 0, 24)
