"""A wrong value that is concrete raises an error that names it, in every call that takes one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import Axes, Head, Rollout, Teacher, objectives
from tests.parallel.meshes import LAYOUTS, layout

SHAPE = (2, 2, 4)
HIDDEN, KERNEL = jnp.ones((*SHAPE, 8)), jnp.ones((8, 8))
HEAD = Head(jnp.ones((8, 12)), vocab_size=8)
LABELS = np.zeros(SHAPE, np.int32)
LABELS[1, 0, 2] = 8
PAST = r"below the vocabulary's size, 8. Received 8 at \[1, 0, 2\]"

LOSSES = {
    "cross_entropy": lambda x, ids, **kw: fusedjax.cross_entropy(x, ids, **kw),
    "log_probs": lambda x, ids, **kw: fusedjax.log_probs(x, ids, **kw).sum(),
    "distillation": lambda x, ids, **kw: fusedjax.distillation_loss(
        x, x, ids, objectives.jsd(), **kw
    )[0],
    "linear_cross_entropy": lambda x, ids, **kw: fusedjax.linear_cross_entropy(x, HEAD, ids, **kw),
    "linear_log_probs": lambda x, ids, **kw: fusedjax.linear_log_probs(x, HEAD, ids, **kw).sum(),
    "linear_distillation": lambda x, ids, **kw: fusedjax.linear_distillation_loss(
        x, HEAD, Teacher(x, HEAD), ids, objectives.jsd(), **kw
    )[0],
    "linear_preference": lambda x, ids, **kw: fusedjax.linear_preference_loss(
        x, HEAD, ids, objectives.cpo(), **kw
    )[0],
    "linear_policy": lambda x, ids, where=LABELS >= 0, **kw: fusedjax.linear_policy_loss(
        x, HEAD, ids, Rollout(where, x[..., 0]), objectives.grpo(), **kw
    )[0],
}
EACH_LOSS = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
TRANSFORMS = {"eager": lambda f: f, "grad": jax.grad, "jit": jax.jit}
EACH_TRANSFORM = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


@pytest.mark.wide(3)
@EACH_LOSS
@EACH_TRANSFORM
def test_a_label_past_the_vocabulary(loss, transform):
    for labels in (LABELS, jnp.asarray(LABELS)):
        with pytest.raises(ValueError, match=PAST):
            transform(lambda hidden, labels=labels: loss(hidden, labels))(HIDDEN)


@EACH_LOSS
def test_the_same_label_may_be_masked_or_traced(loss):
    jax.eval_shape(lambda hidden: loss(hidden, LABELS, where=LABELS < 8), HIDDEN)
    step = jax.jit(lambda where: loss(HIDDEN, LABELS, where=where))
    assert np.isfinite(step(LABELS < 8))
    assert np.isnan(step(LABELS >= 0))
    assert "callback" not in step.lower(LABELS >= 0).as_text()


@EACH_LOSS
def test_the_same_label_on_a_mesh(loss):
    where = LAYOUTS["all"]
    with jax.set_mesh(where.mesh("auto")), pytest.raises(ValueError, match=PAST):
        jax.eval_shape(lambda hidden: loss(hidden, LABELS, axes=where.axes), HIDDEN)


@pytest.mark.parametrize("is_linear", [False, True])
def test_inside_shard_map_labels_count_all_the_shards(is_linear):
    axes = Axes(vocab="x")

    def trace(labels):
        def loss(columns):
            if is_linear:
                return fusedjax.linear_cross_entropy(HIDDEN, columns, labels, axes=axes)
            return fusedjax.cross_entropy(HIDDEN @ columns, labels, axes=axes)

        specs = {"in_specs": jax.P(None, "x"), "out_specs": jax.P()}
        jax.eval_shape(jax.shard_map(loss, mesh=layout(axes, x=4).mesh("auto"), **specs), KERNEL)

    trace(np.minimum(LABELS, 7))
    with pytest.raises(ValueError, match=PAST):
        trace(LABELS)


@pytest.mark.wide
@EACH_TRANSFORM
@pytest.mark.parametrize("segments", [None, np.array([[1, 1, 2, 2]])])
def test_a_rollout_that_was_not_shifted(transform, segments):
    mask = np.array([[0, 1, 0, 1]])
    labels = fusedjax.shift_labels(np.ones((1, 4), int), where=mask, segment_ids=segments)
    given = Rollout(mask, np.ones((1, 4)), segment_ids=segments)
    hidden = HIDDEN[0, :1]
    fixed = fusedjax.linear_log_probs(hidden, KERNEL, labels)

    def linear(hidden, rollout=given):
        return fusedjax.linear_policy_loss(hidden, KERNEL, labels, rollout, objectives.grpo())[0]

    def of_log_probs(hidden, rollout=given):
        is_jitted = transform is jax.jit
        log_probs = fixed if is_jitted else fusedjax.linear_log_probs(hidden, KERNEL, labels)
        return fusedjax.policy_loss(log_probs, rollout, objectives.grpo())[0]

    for loss in (linear, of_log_probs):
        with pytest.raises(ValueError, match=r"pass `rollout.shift\(\)`"):
            transform(loss)(hidden)
        assert loss(hidden, given.shift()) == -1


def test_a_certain_last_token_is_no_sign_of_a_missing_shift():
    rollout = Rollout(jnp.ones((1, 3)), jnp.ones(1))
    assert fusedjax.policy_loss(jnp.array([[-1.0, -1, 0]]), rollout, objectives.grpo())[0] == -1


@EACH_TRANSFORM
@pytest.mark.parametrize("reward", [-np.inf, np.inf])
def test_an_infinite_reward(transform, reward):
    rewards = jnp.array([0, 1, reward, 2])
    with pytest.raises(ValueError, match=rf"`rewards` must be finite.*Received {reward} at \[2\]"):
        transform(lambda scale: (scale * fusedjax.group_advantages(rewards)).sum())(1.0)
    assert np.isnan(jax.jit(fusedjax.group_advantages)(rewards)).all()


def test_an_infinite_advantage_matters_only_where_it_counts():
    advantages, zeros = np.array([1, -np.inf]), jnp.zeros((2, 4), int)
    for loss in (
        lambda *rest: fusedjax.policy_loss(1.0 * zeros, *rest),
        lambda *rest: fusedjax.linear_policy_loss(HIDDEN[0], KERNEL, zeros, *rest),
    ):
        with pytest.raises(ValueError, match=r"`rollout.advantages` must be finite.*-inf at \[1"):
            loss(Rollout(zeros + 1, advantages), objectives.dapo())
        assert loss(Rollout(zeros.at[0].set(1), advantages), objectives.dapo())[0] == -1
