"""With a sampler's ratio, packed sequences give what they give as separate rows."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import Rollout, objectives
from tests.parallel.meshes import LAYOUTS, WAYS, run
from tests.parity import assert_close, assert_parity

LENGTH, PROMPT = 64, 4
GAPS = np.array([[0.003], [-0.002], [0.004], [0.001]])
ADVANTAGES = np.array([[1.0], [-0.5], [0.7], [2.0]])


def packed(rows):
    """Lays four sequences out as two rows."""
    return np.broadcast_to(rows, (4, LENGTH)).reshape(2, 2 * LENGTH)


SEGMENTS = packed(np.array([[1], [2], [1], [2]], np.int32))
MASK = packed(np.arange(LENGTH) >= PROMPT)
OLD = np.full(MASK.shape, np.log(0.5), np.float32)
SAMPLED = (OLD - packed(GAPS)).astype(np.float32)
PER_TOKEN = packed(ADVANTAGES).astype(np.float32)


def ratio_of(mode=None):
    return fusedjax.sampler_ratio(OLD, SAMPLED, MASK, mode=mode, segment_ids=SEGMENTS)


def expected():
    """Returns VESPO's loss and its gradient by the log-probabilities, in float64."""
    gaps = (OLD.astype(float) - SAMPLED).reshape(4, LENGTH)[:, PROMPT:]
    w = np.exp(gaps.sum(axis=1, keepdims=True))
    phi = np.where(ADVANTAGES >= 0, w**2 * np.exp(3 * (1 - w)), w**3 * np.exp(2 * (1 - w)))
    gradient = np.roll(packed(-phi * ADVANTAGES) * MASK / MASK.sum(), -1, axis=1)
    return gradient.sum() * np.log(0.5), gradient


def loss_and_gradient(api, rollout, **options):
    def loss(shift):
        # Two classes, so the label's log-probability has half the slope of its logit.
        arguments = 2 * shift[..., None], jnp.array([[1.0, 0.0]]), jnp.zeros(shift.shape, int)
        return api.linear_policy_loss(*arguments, rollout, objectives.vespo(), **options)[0]

    return jax.value_and_grad(loss)(jnp.zeros(rollout.mask.shape))


@pytest.mark.wide
@pytest.mark.parametrize("mode", [None, "sequence_truncate", "token_truncate"])
def test_vespo_counts_a_sequence_s_gap_once(api, mode):
    """The token mode's ratio is constant over each sequence too."""
    rollout = Rollout(MASK, PER_TOKEN, sampler_ratio=ratio_of(mode), segment_ids=SEGMENTS)
    step = jax.jit(functools.partial(loss_and_gradient, api))
    assert_close(step(rollout.shift()), expected())


@pytest.mark.slow
def test_micro_batches_add_up():
    @jax.jit
    def step(mask, segments, sampled):
        ratio = fusedjax.sampler_ratio(OLD, sampled, mask, segment_ids=segments)
        rollout = Rollout(mask, PER_TOKEN, sampler_ratio=ratio, segment_ids=segments).shift()
        whole = objectives.vespo().denominator(rollout)
        one = functools.partial(loss_and_gradient, fusedjax, denominator=whole)
        losses, gradients = jax.lax.map(one, jax.tree.map(lambda each: each[:, None], rollout))
        return losses.sum(), gradients[:, 0]

    assert_close(step(MASK, SEGMENTS, SAMPLED), expected())


@pytest.mark.wide
@pytest.mark.parametrize("way", WAYS)
def test_on_a_mesh_that_splits_the_rows(way):
    def call(axes, log_probs, sampled, mask, advantages, segments):
        options = {"segment_ids": segments, "axes": axes}
        ratio = fusedjax.sampler_ratio(log_probs, sampled, mask, **options)
        rollout = Rollout(mask, advantages, sampler_ratio=ratio, segment_ids=segments)
        shifted = rollout.shift(axes=axes)
        return fusedjax.policy_loss(log_probs, shifted, objectives.vespo(), axes=axes)[0]

    constants = {"sampled": SAMPLED, "mask": MASK, "advantages": PER_TOKEN, "segments": SEGMENTS}
    letters = dict.fromkeys(["log_probs", *constants], "bs")
    gradients, loss = run(call, {"log_probs": OLD}, constants, letters, "", way, LAYOUTS["all"])
    assert_close((loss, gradients["log_probs"] / np.cos(1)), expected())


@pytest.mark.wide
@pytest.mark.parametrize("name", ["vespo", "grpo"])
def test_the_reference_agrees(name):
    def call(lib, log_probs, old, sampled, mask, advantages, segments):
        ratio = lib.sampler_ratio(old, sampled, mask, segment_ids=segments)
        rollout = lib.Rollout(mask, advantages, sampler_ratio=ratio, segment_ids=segments).shift()
        return lib.policy_loss(log_probs, rollout, getattr(lib.objectives, name)())[0]

    constants = {"old": OLD, "sampled": SAMPLED, "mask": MASK, "advantages": PER_TOKEN}
    assert_parity(fusedjax, call, {"log_probs": OLD}, constants | {"segments": SEGMENTS})


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    "use",
    [
        lambda ratio: ratio.mean(where=MASK),
        lambda ratio: jnp.log(ratio),
        lambda ratio: jnp.where(MASK, ratio, 1),
        lambda ratio: jnp.concatenate([ratio, ratio]),
        lambda ratio: (ratio == 0) | (ratio > 1),
        lambda ratio: jnp.asarray(OLD) * ratio + OLD * ratio - ratio / OLD,
        lambda ratio: abs(1 - ratio)[0, 5] + ratio[1, 1] + len(ratio) + ratio.shape[1],
        lambda ratio: ratio.at[0].set(1).T,
    ],
)
def test_the_ratio_reads_as_an_array(use):
    ratio = ratio_of()
    plain = jnp.array(ratio.tolist())
    np.testing.assert_array_equal(ratio, plain)
    assert_close(1.0 * use(ratio), 1.0 * use(plain))
    assert_close(1.0 * jax.jit(use)(ratio), 1.0 * use(plain))


def test_what_keeps_one_value_a_sequence_keeps_the_type():
    ratio = ratio_of()
    kept = [ratio[:1], ratio.reshape(2, 1, -1), ratio.astype(float), ratio.clip(0, 2), 2 * ratio]
    kept += [ratio * np.asarray(MASK, bool), ratio.block_until_ready()]
    kept += [jax.device_get(ratio), pickle.loads(pickle.dumps(ratio))]
    assert all(type(each) is type(ratio) for each in kept)
    assert isinstance(ratio * OLD, jax.Array)
