"""Sizes that only a GPU reaches: real tiles, the hardware's logarithm and 64-bit offsets."""

import jax
import jax.numpy as jnp
import pytest

from fusedjax import Teacher, objectives
from tests.losses.distillation.problems import WITH_LABELS, as_logits, make_distillation_problem
from tests.losses.distillation.test_parity import TERMS, linear_call, logits_call
from tests.parity import assert_close, assert_parity

pytestmark = pytest.mark.gpu


@TERMS
@pytest.mark.parametrize(("vocab", "teacher_vocab"), [(50_257, 50_304), (50_304, 49_152)])
def test_more_tiles_than_multiprocessors(api, vocab, teacher_vocab, terms):
    sizes = {"vocab": vocab, "teacher_vocab": teacher_vocab, "shape": (700,), "features": 576}
    problem = make_distillation_problem(jnp.bfloat16, **sizes)
    call = linear_call("jsd", chunk_size=300, **terms)
    assert_parity(api, call, *problem, output_tolerance=1e-4)
    assert_parity(api, logits_call("jsd", **terms), *as_logits(problem), output_tolerance=1e-5)


def test_a_chunk_past_32_bit_offsets(name_implementation):
    api, (rows, features, vocab) = name_implementation("triton"), (70_000, 24, 32_000)
    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (rows, features), jnp.bfloat16)
    kernel = jax.random.normal(keys[1], (features, vocab), jnp.bfloat16)
    labels = jax.random.randint(keys[2], (rows,), 0, vocab)

    @jax.jit
    @jax.grad
    def gradient(hidden, kernel, labels):
        rest = Teacher(hidden, kernel / 2), labels, objectives.jsd(**WITH_LABELS)
        return api.linear_distillation_loss(hidden, kernel, *rest, denominator=1, chunk_size=rows)[
            0
        ]

    alone = gradient(hidden[-1:], kernel, labels[-1:])
    assert_close(gradient(hidden, kernel, labels)[-1:], alone, 6e-3)
    assert alone.any()
