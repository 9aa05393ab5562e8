"""The divergence between two arrays of logits that are already in memory."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import tokens
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.divergence.xla import Comparison, Divergence
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary


class DivergenceOptions(NamedTuple):
    """The static half of a call."""

    choice: Choice
    divergence: Divergence
    vocab: Vocabulary


class LogitPair(NamedTuple):
    """Both models' `[rows, vocab]` logits. `gain` multiplies both."""

    student: jax.Array
    teacher: jax.Array
    counted: jax.Array
    gain: jax.Array | None = None


@functools.partial(jax.jit, static_argnums=0)
def divergences(options: DivergenceOptions, pair: LogitPair) -> jax.Array:
    """Returns each counted row's divergence, over the columns that both models have.

    Only the student's logits get a gradient.
    """
    logits, common = options.vocab.vary(pair[:2], pair[2:])
    return _divergences(options, LogitPair(*logits, *common))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _divergences(options: DivergenceOptions, pair: LogitPair) -> jax.Array:
    return _forward(options, pair)[0]


def _forward(options: DivergenceOptions, pair: LogitPair) -> tuple[jax.Array, Any]:
    def compare(gpu: Gpu | None, pair: LogitPair) -> Comparison:
        if gpu is None:
            found = options.divergence.compare(*_logits(pair), options.vocab)
        else:
            found = _kernels(gpu, options, pair).compare()
        return tokens.keep(pair.counted, found)

    comparison = options.choice.run(compare, pair)
    return comparison.loss, (pair, comparison)


def _backward(options: DivergenceOptions, residuals: Any, cotangent: jax.Array) -> Any:
    def write(gpu: Gpu | None, pair: LogitPair, found: Comparison, weights: jax.Array) -> jax.Array:
        if gpu is not None:
            return _kernels(gpu, options, pair).gradient(found, weights, pair.student.dtype)
        gradient = options.divergence.gradient(*_logits(pair), found, weights)
        cut = pair.student.shape[1] - gradient.shape[1]
        return jnp.pad(gradient.astype(pair.student.dtype), ((0, 0), (0, cut)))

    pair, comparison = residuals
    weights = tokens.keep(pair.counted, cotangent if pair.gain is None else cotangent * pair.gain)
    d_student = options.choice.run(write, pair, comparison, weights)
    return (LogitPair._make((d_student, None, None, None)),)


_divergences.defvjp(_forward, _backward)


def _kernels(gpu: Gpu, options: DivergenceOptions, pair: LogitPair) -> Any:
    from fusedjax.ops.divergence.kernel import DivergenceKernels, Side
    from fusedjax.ops.log_probs.kernel_stored import StoredLogits

    own, target = (Side(StoredLogits(raw, raw.shape[1]), pair.gain) for raw in pair[:2])
    labels = pair.counted.astype(jnp.int32) - 1
    return DivergenceKernels(gpu, options.divergence, own, target, labels, options.vocab)


def _logits(pair: LogitPair) -> tuple[jax.Array, jax.Array]:
    student, teacher, _, gain = pair
    size, wide = min(student.shape[1], teacher.shape[1]), wide_dtype(student.dtype)
    scale = Transform(gain, None).logits
    return scale(student[:, :size].astype(wide)), scale(teacher[:, :size].astype(wide))
