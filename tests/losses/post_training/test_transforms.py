"""The post-training losses under JAX's transformations, and in micro-batches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import objectives
from tests.losses.head.problems import make_problem
from tests.losses.head.transformations import TRANSFORMS, grad_of_shard_map, grad_of_vmap
from tests.losses.policy.problems import make_objective, make_policy_problem, make_rollout
from tests.losses.post_training.losses import LOSSES
from tests.parity import Api, assert_close

EACH_LOSS = pytest.mark.parametrize("name", LOSSES)


@pytest.fixture
def batch():
    """Four rows of 12, 0, 3 and 7 counted tokens."""
    inputs, constants = make_problem(shape=(4, 12), features=16, vocab=50)
    labels = np.abs(constants["labels"]) % 50
    labels[np.arange(12) >= np.array([[12], [0], [3], [7]])] = -100
    return inputs["hidden"], inputs["kernel"], labels


def run(transform, name, api, batch, **options):
    return jax.jit(functools.partial(transform, lambda *x: LOSSES[name](api, *x, **options)[0]))(
        *batch
    )


@pytest.mark.wide
@EACH_LOSS
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_fused_losses_match_whole_logits(name, transform, batch, name_implementation):
    """Only JSD has kernels of its own. For the rest, the implementations take turns.

    So each loss meets each implementation under one `vmap`, and inside one `shard_map`.
    """
    expected = run(transform, name, Api("xla"), batch, is_fused=False)
    both, turn = ["xla", "triton"], list(LOSSES).index(name) + TRANSFORMS.index(transform)
    for implementation in both if name == "jsd" else [both[turn % 2]]:
        api = name_implementation(implementation)
        assert_close(run(transform, name, api, batch, chunk_size=12), expected)


@pytest.mark.wide
@pytest.mark.parametrize("transform", [grad_of_vmap, grad_of_shard_map])
def test_the_divergence_kernels_on_whole_logits(transform, batch, name_implementation):
    expected = run(transform, "jsd", Api("xla"), batch)
    assert_close(
        run(transform, "jsd", name_implementation("triton"), batch, is_fused=False), expected
    )


@pytest.mark.wide
@EACH_LOSS
@pytest.mark.parametrize("is_fused", [True, False])
def test_micro_batches_add_up(name, is_fused, batch):
    hidden, kernel, labels = batch

    def part(kernel, rows, **options):
        arrays = hidden[rows], kernel, labels[rows]
        return LOSSES[name](Api(None), *arrays, is_fused=is_fused, **options)[0]

    def parts(kernel):
        denominator = LOSSES[name].denominator(labels)
        return sum(part(kernel, rows, denominator=denominator) for rows in (np.s_[:1], np.s_[1:]))

    whole = jax.jit(jax.value_and_grad(lambda kernel: part(kernel, np.s_[:])))(kernel)
    assert_close(jax.jit(jax.value_and_grad(parts))(kernel), whole)


@pytest.mark.parametrize("name", ["dr_grpo", "luspo", "vespo", "sapo"])
def test_packed_micro_batches_add_up(name):
    _, constants, log_probs = make_policy_problem(is_packed=True)
    rollout, objective = make_rollout(fusedjax, constants["fields"]), make_objective(fusedjax, name)

    def loss(log_probs, rollout, **options):
        return fusedjax.policy_loss(log_probs, rollout, objective, entropy=-log_probs, **options)[0]

    each_row = jax.vmap(functools.partial(loss, denominator=objective.denominator(rollout)))
    assert_close(jax.jit(each_row)(log_probs, rollout).sum(), jax.jit(loss)(log_probs, rollout))


@pytest.mark.wide
@EACH_LOSS
def test_changing_an_objective_s_numbers_does_not_recompile(name, batch):
    traces, objective = [], LOSSES[name].objective

    @jax.jit
    def loss(objective):
        traces.append(objective)
        return LOSSES[name](Api(None), *batch, objective)[0]

    halved = jax.tree.map(lambda number: number / 2, objective)
    assert loss(halved) != loss(objective)
    assert len(traces) == 1
    assert_close(loss(halved), jax.jit(lambda: LOSSES[name](Api(None), *batch, halved)[0])())


@pytest.mark.wide
@EACH_LOSS
def test_second_derivatives_are_right_or_raise(name, batch):
    hidden, kernel, labels = batch
    way = np.arange(16).reshape(1, 1, 16) >= 8  # The teacher's features stay where they are.
    slope = jax.grad(lambda step: LOSSES[name](Api("xla"), hidden + step * way, kernel, labels)[0])
    with pytest.raises(ValueError, match="Linearization failed"):
        jax.eval_shape(jax.grad(slope), 0.0)
    curvature = jax.jit(lambda step: jax.jvp(slope, (step,), (1.0,))[1])(0.0)
    if name in ("grpo", "gspo", "dpo"):  # A clip's corners rule out differences.

        def plain(step):
            logits = jax.nn.log_softmax((hidden + step * way) @ kernel)
            picked = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
            api = Api("xla")
            found = picked, -(jnp.exp(logits) * logits).sum(-1)
            api.log_probs = lambda _, labels, return_entropy=False: (
                found if return_entropy else picked.reshape(labels.shape)
            )
            return LOSSES[name](api, hidden, kernel, labels, is_fused=False)[0]

        assert_close(curvature, jax.jit(jax.grad(jax.grad(plain)))(0.0), 1e-4)
    else:
        slope = jax.jit(slope)
        assert_close(curvature, (slope(1e-2) - slope(-1e-2)) / 2e-2, 1e-2)


def test_the_distillation_temperature_refuses_a_gradient(batch):
    def loss(temperature):
        return LOSSES["jsd"](Api(None), *batch, objectives.jsd(temperature=temperature))[0]

    with pytest.raises(NotImplementedError, match="`temperature` cannot be differentiated"):
        jax.eval_shape(jax.grad(jax.jit(loss)), 2.0)
