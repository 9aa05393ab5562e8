"""Sizes that only a GPU reaches: real tiles, 64-bit offsets and long grids."""

import functools

import jax
import jax.numpy as jnp
import pytest

from fusedjax._runtime import hardware
from tests.losses.head.problems import make_head, make_problem
from tests.parity import Api, assert_close, assert_parity

pytestmark = pytest.mark.gpu


def every_route(tied, lib, hidden, kernel, bias, **rest):
    head = make_head(lib, kernel, bias, tied=tied)
    return (
        lib.linear_cross_entropy(hidden, head, chunk_size=300, **rest),
        lib.linear_cross_entropy(hidden, head, label_smoothing=0.1, **rest),
        lib.linear_log_probs(hidden, head, return_entropy=True, **rest),
    )


@pytest.mark.parametrize(("features", "tied"), [(576, False), (576, True), (300, False)])
def test_more_tiles_than_multiprocessors(api, features, tied):
    problem = make_problem(jnp.bfloat16, shape=(700,), features=features, vocab=50_257)
    assert_parity(api, functools.partial(every_route, tied), *problem, output_tolerance=1e-5)


def test_the_kernels_that_other_cards_get(monkeypatch):
    monkeypatch.setattr(hardware.Gpu, "has_descriptors", False)
    monkeypatch.setattr("fusedjax._runtime.tiles.TABLE", [])
    # No other test has these sizes, so no cached trace can stand in.
    problem = make_problem(jnp.bfloat16, shape=(301,), features=136, vocab=5000)
    assert_parity(Api("triton"), functools.partial(every_route, False), *problem)


def last_row_alone(loss, rows, labels):
    """Checks the last row's gradient, when it is one of many, against a call on it alone."""
    weights = jnp.zeros(labels.size).at[-1].set(1)
    differentiate = jax.jit(jax.value_and_grad(loss))
    value, gradient = differentiate(rows, labels, weights)
    alone = differentiate(rows[-1:], labels[-1:], weights[-1:])
    assert_close((value, gradient[-1:]), alone, 6e-3)
    assert gradient[-1].any()


def test_logits_past_32_bit_offsets(api):
    rows, vocab = 70_000, 32_000
    key = jax.random.key(0)
    logits = jnp.zeros((rows, vocab), jnp.bfloat16)
    logits = logits.at[-1].set(jax.random.normal(key, (vocab,), jnp.bfloat16))
    labels = jax.random.randint(key, (rows,), 0, vocab)
    last_row_alone(lambda z, labels, w: api.cross_entropy(z, labels, weights=w), logits, labels)


@pytest.mark.parametrize("label_smoothing", [None, 0.1])
def test_a_chunk_past_32_bit_offsets(api, label_smoothing):
    rows, features, vocab = 70_000, 20, 32_000
    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (rows, features), jnp.bfloat16)
    kernel = jax.random.normal(keys[1], (features, vocab), jnp.bfloat16)
    # XLA would hold such a chunk in float32, and its offsets are not ours to test.
    chunk_size = rows if api.implementation == "triton" else None

    def loss(hidden, labels, weights):
        options = {"weights": weights, "label_smoothing": label_smoothing, "chunk_size": chunk_size}
        return api.linear_cross_entropy(hidden, kernel, labels, **options)

    last_row_alone(loss, hidden, jax.random.randint(keys[2], (rows,), 0, vocab))
