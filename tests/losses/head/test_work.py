"""What the losses compute and hold, read from their programs and not from a clock."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from tests.losses.head.problems import ROUTES
from tests.parity import Api

TOKENS, FEATURES, VOCAB = 24, 16, 400


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def trace(function):
    shapes = ((TOKENS, FEATURES), (FEATURES, VOCAB))
    arrays = [jnp.zeros(shape, jnp.bfloat16) for shape in shapes]
    return list(equations(jax.make_jaxpr(function)(*arrays, jnp.zeros(TOKENS, int)).jaxpr))


@pytest.mark.parametrize(
    ("route", "argnums", "matmuls"),
    [
        ("one_pass", None, 1),
        ("one_pass", 0, 2),
        ("one_pass", (0, 1), 3),
        ("own_loss", 0, 2),
        ("own_loss", (0, 1), 3),
        ("recompute", 0, 3),
        ("recompute", (0, 1), 4),
    ],
)
def test_only_the_needed_matmuls_run_and_all_in_bfloat16(route, argnums, matmuls):
    def loss(*arrays):
        return ROUTES[route](Api("xla"), *arrays)

    program = trace(loss if argnums is None else jax.grad(loss, argnums))
    dots = [each for each in program if each.primitive.name == "dot_general"]
    assert len(dots) == matmuls
    assert {operand.aval.dtype.name for dot in dots for operand in dot.invars} == {"bfloat16"}


def test_a_frozen_head_has_no_accumulator(mean_loss):
    def accumulators(argnums):
        program = trace(jax.grad(functools.partial(mean_loss, chunk_size=8), argnums))
        results = [out.aval for each in program for out in each.outvars]
        return [
            aval for aval in results if aval.shape == (FEATURES, VOCAB) and aval.dtype == "float32"
        ]

    assert accumulators((0, 1))
    assert not accumulators(0)


@pytest.mark.wide
def test_memory_grows_only_with_the_hidden_states(mean_loss):
    features, vocab = 16, 8192

    def scratch(tokens):
        shapes = (
            ((tokens, features), "float32"),
            ((features, vocab), "float32"),
            ((tokens,), "int32"),
        )
        differentiate = jax.grad(lambda *arrays: mean_loss(*arrays, chunk_size=64), (0, 1))
        lowered = jax.jit(differentiate).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # Both have many chunks, since XLA may plan a short loop with one buffer of logits fewer.
    assert scratch(10_240) - scratch(5120) < 4 * 4 * 5120 * features


@pytest.mark.parametrize("is_vmapped", [False, True])
def test_chunks_without_a_counted_token_are_skipped(api, is_vmapped):
    seen = []

    def loss_fn(logits, position):
        jax.debug.callback(lambda position: seen.append(position.tolist()), position)
        return logits.sum(-1)

    def loss(hidden, where):
        kernel, positions = jnp.ones((2, 3)), jnp.arange(20)
        return api.linear_loss(loss_fn, hidden, kernel, positions, where=where, chunk_size=2)

    hidden, where = jnp.ones((20, 2)), np.isin(np.arange(20), [3, 11, 19])
    total = jax.vmap(loss)(hidden[None], where[None]) if is_vmapped else loss(hidden, where)
    assert total == 6
    jax.effects_barrier()
    assert sorted(seen) == [[3, 11], [19, 3]]


def test_a_few_tokens_over_a_chunk_do_not_double_the_work():
    sizes = []

    def loss_fn(logits):
        sizes.append(len(logits))
        return logits[:, 0]

    hidden = jax.ShapeDtypeStruct((4100, 8), jnp.float32)
    jax.eval_shape(lambda hidden: fusedjax.linear_loss(loss_fn, hidden, jnp.ones((8, 9))), hidden)
    assert -(-4100 // sizes[0]) * sizes[0] < 1.15 * 4100
