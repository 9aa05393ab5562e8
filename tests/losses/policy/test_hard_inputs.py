"""Inputs on which policy losses are known to go wrong, each with its right value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import Rollout, objectives
from tests.parity import Api, assert_close

LOG_HALF = np.log(0.5)


@pytest.fixture(params=["log_probs", "xla", "triton"])
def run(request, name_implementation):
    """Returns one row's loss, metrics and gradient by its log-probabilities, which are log 0.5.

    `d` and `x` are the log-ratio to the old policy, and the reference's to this one.
    """

    def from_log_probs(shift, rollout, objective):
        return fusedjax.policy_loss(LOG_HALF + shift, rollout, objective)

    def from_the_head(shift, rollout, objective):
        # Two classes, so the label's log-probability has half the slope of its logit.
        arguments = (2 * shift[..., None], jnp.array([[1.0, 0.0]]), jnp.zeros(shift.shape, int))
        return api.linear_policy_loss(*arguments, rollout, objective)

    api = None if request.param == "log_probs" else name_implementation(request.param)

    def run(objective, d, advantages, x=None, mask=None, **fields):
        d = np.array([d], np.float32)
        fields = {"advantages": advantages, "mask": mask or [1] * d.size, **fields}
        fields = {name: np.array([values]) for name, values in fields.items()}
        reference = None if x is None else LOG_HALF + np.array([x])
        rollout = Rollout(old_log_probs=LOG_HALF - d, ref_log_probs=reference, **fields)
        loss = jax.value_and_grad(from_the_head if api else from_log_probs, has_aux=True)
        (value, metrics), gradient = jax.jit(loss)(jnp.zeros(d.shape), rollout, objective)
        return float(value), metrics, gradient[0].tolist()

    return run


def near(expected):
    return pytest.approx(expected, abs=1e-3)


def test_shift_keeps_the_mask_in_step_with_the_labels():
    mask, segments = jnp.array([[0, 1, 1, 1, 1]]), jnp.array([[1, 1, 1, 2, 2]])
    shifted = Rollout(mask, jnp.arange(5.0)[None], segment_ids=segments).shift()
    assert shifted.mask.tolist() == [[1, 1, 0, 1, 0]]
    assert shifted.advantages[0, :4].tolist() == [1, 2, 3, 4]
    labels = fusedjax.shift_labels(jnp.ones((1, 5), int), segment_ids=segments, where=mask)
    assert (shifted.mask == (labels >= 0)).all()


def test_one_axis_is_one_value_a_row_even_in_a_square_batch():
    rollout = Rollout(jnp.ones((2, 2)), jnp.array([1.0, 5.0]), sampler_ratio=jnp.array([1.0, 2.0]))
    losses, _ = fusedjax.policy_loss(
        jnp.zeros((2, 2)), rollout.shift(), objectives.dapo(), reduction="none"
    )
    assert losses.tolist() == [[-1, 0], [-10, 0]]


@pytest.mark.wide
@pytest.mark.parametrize("objective", [objectives.gspo(beta=0.1), objectives.vespo(beta=0.1)])
def test_padding_that_overflows_is_ignored(run, objective):
    padding = [0, 100, np.inf, np.nan]
    loss, metrics, gradient = run(objective, padding, 1.0, x=padding, mask=[1, 0, 0, 0])
    assert np.isfinite([loss, *metrics.values()]).all()
    assert gradient == near([-1, 0, 0, 0])


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("objective", "advantage", "expected"),
    [(objectives.dapo(), 1.0, -1.2), (objectives.dapo(), 0.0, 0), (objectives.sapo(), 1.0, -4)],
)
def test_a_clipped_ratio_may_overflow(run, objective, advantage, expected):
    loss, _, gradient = run(objective, [100], advantage)
    assert (loss, gradient) == (near(expected), [0])


def test_a_dropped_token_s_ratio_may_overflow(run):
    loss, _, gradient = run(objectives.dapo(), [100, 0], -1.0, sampler_ratio=[0.0, 1.0])
    assert (loss, gradient) == (near(0.5), near([0, 0.5]))


@pytest.mark.wide
def test_the_kl_follows_its_tangent_above_20(run):
    loss, metrics, gradient = run(objectives.grpo(beta=0.04), [0] * 3, 0.0, x=[0.0, 95.0, 0.0])
    slope = np.expm1(20.0)
    kl = (slope - 20 + 75 * slope) / 3
    assert_close([loss, metrics["kl"]], [0.04 * kl, kl])
    assert_close(np.array(gradient), np.array([0, -0.04 * slope / 3, 0]))


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("objective", "advantage", "x", "factor"),
    [
        (objectives.grpo(), -1.0, None, 1.0),
        (objectives.gspo(), -1.0, None, 1.0),
        (objectives.grpo(beta=1.0, kl_estimator="k1", bias_corrected_kl=True), 0.0, [-2.0], 2.0),
    ],
)
def test_a_ratio_that_nothing_clips_follows_its_tangent(run, objective, advantage, x, factor):
    loss, _, gradient = run(objective, [100], advantage, x=x)
    slope = factor + (0 if x is None else 61)
    assert_close([loss, gradient[0]], [factor * 61 * np.exp(40), slope * np.exp(40)])


def test_vespo_with_no_decay_stays_finite(run):
    loss, _, gradient = run(objectives.vespo(k_pos=5.0, lambda_pos=0.0), [20], 1.0)
    assert_close([loss, gradient[0]], [-LOG_HALF * 61 * np.exp(40), -61 * np.exp(40)])


@pytest.mark.parametrize("mode", ["sequence_truncate", "sequence_mask"])
def test_a_sampler_ratio_with_no_bound_stays_finite(mode):
    ones = jnp.ones((1, 1000))
    ratio = fusedjax.sampler_ratio(-ones, -1.1 * ones, ones, mode=mode, high=None)
    assert_close(ratio, np.exp([[40.0]]))


@pytest.mark.parametrize("scale", ["group", "batch", None])
@pytest.mark.parametrize("worst", [-1e20, float(np.finfo(np.float32).min)])
def test_a_huge_reward_does_not_overflow_the_deviation(worst, scale):
    rewards = np.array([[worst, worst, 0, 1], [0, 1, 0, 1]])
    expected = rewards - rewards.mean(axis=1, keepdims=True)
    if scale:
        expected /= rewards.std(1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4
    assert_close(fusedjax.group_advantages(rewards.astype(np.float32), scale=scale), expected)


def test_a_penalty_scheduled_to_zero_may_be_infinite(run):
    loss, _, gradient = run(objectives.dapo(beta=jnp.zeros(())), [0], 1.0, x=[np.inf])
    assert (loss, gradient) == (near(-1), near([-1]))


@pytest.mark.wide
def test_which_tokens_are_clipped(run):
    d, advantages = np.log([1.5, 0.5, 0.5, 1.5]), [1.0, 1.0, -1.0, -1.0]
    _, metrics, gradient = run(objectives.dapo(), d, advantages)
    assert metrics["clip_ratio"] == 0.5
    assert gradient == near([0, -0.125, 0, 0.375])
    rollout = Rollout(np.ones((1, 4)), np.array([advantages]), np.zeros((1, 4)))
    _, metrics = fusedjax.policy_loss(d[None], rollout, objectives.dapo(), reduction="none")
    assert metrics["clip_ratio"].tolist() == [[1, 0, 1, 0]]


def test_a_ratio_on_the_bound_keeps_its_whole_gradient(api):
    def loss(hidden):
        rollout, objective = Rollout(jnp.ones((1, 1)), jnp.ones(1)), objectives.grpo(0.0, 0.0)
        return api.linear_policy_loss(hidden, jnp.array([[2.0, 0]]), [[0]], rollout, objective)[0]

    assert float(jax.grad(loss)(jnp.zeros((1, 1, 1)))[0, 0, 0]) == near(-1)


def test_luspo_leaves_padding_out(run):
    loss, _, _ = run(objectives.luspo(), [0] * 4, [1.0, 1.0, 10.0, 10.0], mask=[1, 1, 0, 0])
    assert loss == near(-2)


@pytest.mark.wide
def test_vespo_leaves_padding_and_dropped_tokens_out(run):
    padded = run(objectives.vespo(), [0] * 3, 1.0, sampler_ratio=[1, 1, 0.5], mask=[1, 1, 0])
    assert padded[2] == near([-0.5, -0.5, 0])
    dropped = run(objectives.vespo(), [0] * 3, 1.0, sampler_ratio=[1, 1, 0.0])
    assert dropped[2] == near([-0.333, -0.333, 0])


def test_cispo_is_not_capped_at_an_epsilon(run):
    assert run(objectives.cispo(), [0], 1.0)[2] == near([-1])


@pytest.mark.wide
def test_the_kl_is_corrected_by_the_token_s_own_ratio(run):
    objective = objectives.gspo(beta=0.1, bias_corrected_kl=True)
    assert float(run(objective, [1, -1], 1.0, x=[1.0, 0.0])[1]["kl"]) == near(0.976)


@pytest.mark.wide
def test_packed_sequences_are_averaged_apart(run):
    loss, _, _ = run(objectives.grpo(), [0] * 4, [-4.0, 0.0, 0.0, 0.0], segment_ids=[1, 2, 2, 2])
    assert loss == near(2)


def test_the_kl_s_gradient_keeps_its_digits_near_the_reference():
    def loss(log_probs):
        rollout = Rollout(jnp.ones((1, 1)), jnp.zeros(1), ref_log_probs=jnp.zeros((1, 1)))
        return fusedjax.policy_loss(log_probs, rollout, objectives.grpo(beta=1.0))[0]

    assert float(jax.grad(loss)(jnp.array([[-1e-6]]))[0, 0]) == pytest.approx(-1e-6, rel=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_traced_negative_label_under_the_mask_gives_nan(api, chunk_size):
    """Even if the token has no advantage, and the sampler's ratio drops it."""
    rollout = Rollout(jnp.ones((1, 2)), jnp.zeros(1), sampler_ratio=jnp.zeros(1))
    arguments = (jnp.ones((1, 2, 4)), jnp.ones((4, 3)), jnp.array([[0, -100]]), rollout)
    loss = jax.jit(api.linear_policy_loss, static_argnames="chunk_size")
    assert jnp.isnan(loss(*arguments, objectives.gspo(), chunk_size=chunk_size)[0])


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0)])
@pytest.mark.parametrize("quantile", [None, 0.5])
def test_no_counted_token_gives_zero(shape, quantile):
    nan = jnp.full(shape, jnp.nan)
    rollout = Rollout(jnp.zeros(shape), nan, nan, nan, segment_ids=jnp.ones(shape, int))
    objective = objectives.gspo(beta=0.1, entropy_coef=0.1, top_entropy_quantile=quantile)

    def loss(hidden, kernel):
        return Api(None).linear_policy_loss(
            hidden, kernel, jnp.zeros(shape, int), rollout, objective
        )

    differentiate = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
    results = differentiate(jnp.full((*shape, 4), jnp.nan), jnp.ones((4, 5)))
    assert not any(np.any(each) for each in jax.tree.leaves(results))


@pytest.mark.parametrize(("quantile", "kept"), [(0.7, 8), (0.2, 3), (0.0, 1), (1.0, 11)])
def test_the_entropy_mask_keeps_a_token_that_is_on_the_quantile(quantile, kept):
    rollout, entropy = Rollout(jnp.ones((1, 11)), -jnp.ones(1)), jnp.arange(11.0)[None]
    objective = objectives.dapo(top_entropy_quantile=quantile)
    total, _ = fusedjax.policy_loss(
        0 * entropy, rollout, objective, entropy=entropy, reduction="sum"
    )
    assert total == kept


def test_equal_rewards_have_no_advantage():
    advantages = fusedjax.group_advantages(jnp.full(14, 1000.1), group_size=7)
    assert not advantages.any()
    assert not fusedjax.group_advantages(jnp.array([3.0, jnp.nan]), group_size=1).any()
