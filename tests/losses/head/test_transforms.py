"""The losses under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import Head
from tests.losses.head.problems import ROUTES, make_problem, picked_log_softmax
from tests.losses.head.transformations import (
    TRANSFORMS,
    grad_of_shard_map,
    shard_map_of_grad,
    summed_over_shards,
)
from tests.parity import Api, assert_close


def plain_losses(hidden, kernel, labels):
    picked = jnp.take_along_axis(jax.nn.log_softmax(hidden @ kernel), labels[..., None], axis=-1)
    return jnp.where(labels >= 0, -picked[..., 0], 0)


def plain_mean(hidden, kernel, labels):
    return plain_losses(hidden, kernel, labels).sum() / jnp.maximum((labels >= 0).sum(), 1)


@pytest.fixture
def batch():
    return make_batch()


def make_batch():
    """Four rows that fill 3, 0, 1 and 2 chunks of 4 tokens."""
    inputs, constants = make_problem(shape=(4, 12), features=16, vocab=50)
    labels = np.abs(constants["labels"]) % 50
    labels[np.arange(12) >= np.array([[12], [0], [3], [7]])] = -100
    return inputs["hidden"], inputs["kernel"], labels


def run(transform, loss, batch):
    return jax.jit(functools.partial(transform, loss))(*batch)


@functools.cache
def plain_result(transform):
    """Every route and implementation is held to the same numbers, so they are compiled once."""
    return run(transform, plain_mean, make_batch())


@pytest.mark.wide(6)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_losses(mean_loss, transform, batch):
    actual = run(transform, functools.partial(mean_loss, chunk_size=4), batch)
    assert_close(actual, plain_result(transform))


@pytest.mark.wide(2)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_cross_entropy(api, transform, batch):
    def loss(hidden, kernel, labels):
        return api.cross_entropy(hidden @ kernel, labels)

    assert_close(run(transform, loss, batch), plain_result(transform))


@pytest.mark.wide
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_log_probs_of_a_short_bfloat16_batch(name_implementation, transform, batch):
    hidden, kernel, labels = batch
    loss = functools.partial(ROUTES["recompute"], name_implementation("triton"))
    actual = run(transform, loss, (hidden.astype(jnp.bfloat16), kernel, labels))
    assert_close(actual, plain_result(transform), 2e-2)  # The inputs are rounded too.


@pytest.mark.wide
def test_float16_inside_shard_map(mean_loss, batch):
    hidden, kernel, labels = batch
    narrow = (hidden.astype(np.float16), kernel, labels)
    actual = run(grad_of_shard_map, functools.partial(mean_loss, chunk_size=4), narrow)
    assert_close(actual, plain_result(grad_of_shard_map), 3e-3)


@pytest.mark.wide
@pytest.mark.parametrize("transform", [grad_of_shard_map, shard_map_of_grad])
def test_a_replicated_closed_over_array_inside_shard_map(api, transform, batch):
    def ours(hidden, kernel, labels):
        def loss_fn(logits, labels):
            return picked_log_softmax(logits * kernel[0, 0], labels)

        # The shard with no counted token must join each sum, and add no NaN to it.
        hidden = jnp.where(labels[..., None] >= 0, hidden, jnp.nan)
        return api.linear_loss(loss_fn, hidden, kernel, labels, where=labels >= 0, chunk_size=4)

    def plain(hidden, kernel, labels):
        return plain_mean(hidden, kernel * kernel[0, 0], labels)

    assert_close(run(transform, ours, batch), run(transform, plain, batch))


@pytest.mark.wide
def test_a_frozen_head_or_frozen_hidden_states(mean_loss, batch):
    for argument in (0, 1):
        actual = jax.grad(functools.partial(mean_loss, chunk_size=16), argument)(*batch)
        assert_close(actual, jax.grad(plain_mean, argument)(*batch))


def trained_and_frozen(frozen, loss, *arrays):
    def total(loss, *arrays):
        loss, stopped = jax.jit(loss), list(arrays)
        stopped[frozen] = jax.lax.stop_gradient(arrays[frozen])
        return loss(*arrays) + loss(*stopped) + jax.checkpoint(loss)(*arrays)

    return jax.grad(functools.partial(total, loss), (0, 1))(*arrays)


@pytest.mark.wide
@pytest.mark.parametrize(
    "transform",
    [functools.partial(trained_and_frozen, frozen) for frozen in (0, 1)],
    ids=["0", "1"],
)
def test_one_cached_trace_serves_frozen_and_trained_calls(mean_loss, batch, transform):
    assert_close(run(transform, mean_loss, batch), plain_result(transform))


def test_one_cached_trace_serves_a_fixed_and_a_trained_temperature(api):
    @jax.jit
    def log_prob(logits, temperature):
        return api.log_probs(logits, 0, temperature=temperature)

    arrays = (jnp.array([0.0, 1.0]), jnp.ones(()))
    expected = jax.grad(log_prob, (0, 1))(*arrays)
    jax.grad(log_prob, 0)(*arrays)
    assert_close(jax.grad(jax.checkpoint(log_prob), (0, 1))(*arrays), expected)
    assert expected[1] == pytest.approx(0.731, abs=1e-3)


def sum_of_shards(loss, *arrays):
    return summed_over_shards(loss)(*arrays)


@pytest.mark.wide
def test_eager_shard_map(mean_loss, batch):
    assert_close(sum_of_shards(mean_loss, *batch), plain_result(sum_of_shards))


def test_strict_promotion_of_ranks(mean_loss, batch):
    hidden, kernel, labels = batch
    head = Head(kernel, kernel[0], softcap=9.0)
    with jax.numpy_rank_promotion("raise"):
        shapes = jax.eval_shape(jax.grad(mean_loss, 1), hidden, head, labels)
    assert shapes.bias.shape == (50,)


@pytest.mark.wide
def test_forward_mode_and_second_derivatives_are_right_or_raise(mean_loss, batch):
    hidden, kernel, labels = batch

    def forward(loss):
        return jax.jvp(loss, (kernel,), (jnp.sin(kernel),))[1]

    def forward_over_reverse(loss):
        return forward(jax.grad(loss))

    def reverse_over_reverse(loss):
        return jax.grad(lambda kernel: jnp.square(jax.grad(loss)(kernel)).sum())(kernel)

    for derivative in (forward, forward_over_reverse, reverse_over_reverse):
        expected = derivative(lambda kernel: plain_mean(hidden, kernel, labels))
        try:
            actual = derivative(lambda kernel: mean_loss(hidden, kernel, labels))
        except (TypeError, ValueError, NotImplementedError):
            continue
        assert_close(actual, expected, 1e-4)


@pytest.mark.wide
def test_a_repeated_call_gives_the_same_bits(mean_loss):
    inputs, constants = make_problem(jnp.bfloat16, features=72)
    head = Head(inputs["kernel"], inputs["bias"])
    differentiate = jax.jit(jax.value_and_grad(mean_loss, (0, 1)))
    first, second = (differentiate(inputs["hidden"], head, constants["labels"]) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_scheduled_numbers_never_retrace(api, batch):
    hidden, kernel, labels = batch
    traces = []

    @jax.jit
    def loss(number):
        traces.append(number)
        head = Head(kernel, scale=number, softcap=30 * number)
        options = {"label_smoothing": number, "z_loss": number, "denominator": number}
        return api.linear_cross_entropy(hidden, head, labels, **options)

    assert loss(0.1) != loss(0.2)
    assert len(traces) == 1


def test_a_closure_is_read_anew_on_each_call(batch):
    hidden, kernel, _ = batch
    factor = jnp.ones(())

    def loss_fn(logits):
        return factor * jnp.square(logits).sum(-1)

    first = Api(None).linear_loss(loss_fn, hidden, kernel)
    factor = 2 * factor
    assert_close(Api(None).linear_loss(loss_fn, hidden, kernel), 2 * first)


def test_a_head_is_a_pytree_whose_python_numbers_are_not_trained():
    head = Head.tied(jnp.ones((5, 2)), jnp.ones(5), scale=2.0, softcap=3.0, vocab_size=4)
    doubled = jax.jit(lambda head: jax.tree.map(lambda leaf: 2 * leaf, head))(head)
    assert (doubled.scale, doubled.softcap, doubled.vocab_size, doubled.is_tied) == (2, 3, 4, True)
    assert doubled.kernel.sum() + doubled.bias.sum() == 30
