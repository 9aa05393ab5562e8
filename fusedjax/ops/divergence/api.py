"""The divergence between two arrays of logits that are already in memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import tokens
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.divergence.xla import Comparison, Divergence
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def divergences(
    choice: Choice,
    divergence: Divergence,
    vocab: Vocabulary,
    student: jax.Array,
    teacher: jax.Array,
    counted: jax.Array,
    gain: jax.Array | None,
) -> jax.Array:
    """Returns each counted row's divergence, over the columns that both arrays have.

    `gain` multiplies both. Only `student` gets a gradient.
    """
    logits, common = vocab.vary((student, teacher), (counted, gain))
    return _divergences(choice, divergence, vocab, *logits, *common)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _divergences(
    choice: Choice, divergence: Divergence, vocab: Vocabulary, *inputs: Any
) -> jax.Array:
    return _forward(choice, divergence, vocab, *inputs)[0]


def _forward(
    choice: Choice, divergence: Divergence, vocab: Vocabulary, *inputs: Any
) -> tuple[jax.Array, Any]:
    comparison = choice.run(functools.partial(_compare, divergence, vocab), *inputs)
    return comparison.loss, (inputs, comparison)


def _backward(
    choice: Choice, divergence: Divergence, vocab: Vocabulary, residuals: Any, cotangent: jax.Array
) -> Any:
    (student, teacher, counted, gain), comparison = residuals
    weights = tokens.keep(counted, cotangent if gain is None else cotangent * gain)
    write = functools.partial(_gradient, divergence, vocab)
    return choice.run(write, student, teacher, counted, gain, comparison, weights), None, None, None


_divergences.defvjp(_forward, _backward)


def _compare(
    divergence: Divergence,
    vocab: Vocabulary,
    gpu: Gpu | None,
    student: jax.Array,
    teacher: jax.Array,
    counted: jax.Array,
    gain: jax.Array | None,
) -> Comparison:
    if gpu is None:
        return divergence.compare(*_logits(student, teacher, gain), vocab).only(counted)
    from fusedjax.ops.divergence.kernel import DivergenceKernels

    kernels = DivergenceKernels.of_arrays(gpu, divergence, student, teacher, counted, gain, vocab)
    return kernels.compare().only(counted)


def _gradient(
    divergence: Divergence,
    vocab: Vocabulary,
    gpu: Gpu | None,
    student: jax.Array,
    teacher: jax.Array,
    counted: jax.Array,
    gain: jax.Array | None,
    comparison: Comparison,
    weights: jax.Array,
) -> jax.Array:
    if gpu is None:
        gradient = divergence.gradient(*_logits(student, teacher, gain), comparison, weights)
        cut = student.shape[1] - gradient.shape[1]
        return jnp.pad(gradient.astype(student.dtype), ((0, 0), (0, cut)))
    from fusedjax.ops.divergence.kernel import DivergenceKernels

    kernels = DivergenceKernels.of_arrays(gpu, divergence, student, teacher, counted, gain, vocab)
    return kernels.gradient(comparison, weights, student.dtype)


def _logits(
    student: jax.Array, teacher: jax.Array, gain: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    size, wide = min(student.shape[1], teacher.shape[1]), wide_dtype(student.dtype)
    scale = Transform(gain, None).logits
    return scale(student[:, :size].astype(wide)), scale(teacher[:, :size].astype(wide))
