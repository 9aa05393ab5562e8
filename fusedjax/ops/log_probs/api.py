"""The selective log-softmax of logits that are already in memory."""

import functools
from typing import Any, Literal, NamedTuple, overload

import jax
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks, derivatives, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import TokenLayout
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, Implementation, choose
from fusedjax.ops.log_probs.softmax import (
    Coefficients,
    OptionalStatistics,
    Softmax,
    Statistics,
    statistics_cotangents,
)
from fusedjax.ops.log_probs.transform import Transform, gain_gradient, refuse_cap_gradient
from fusedjax.ops.log_probs.vocabulary import Vocabulary
from fusedjax.parallel._tokens import on_logits


@overload
def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = ...,
    temperature: Scalar = ...,
    return_entropy: Literal[False] = ...,
    axes: Axes | None = ...,
    implementation: Implementation = ...,
) -> jax.Array: ...


@overload
def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = ...,
    temperature: Scalar = ...,
    return_entropy: Literal[True],
    axes: Axes | None = ...,
    implementation: Implementation = ...,
) -> tuple[jax.Array, jax.Array]: ...


def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    temperature: Scalar = 1.0,
    return_entropy: bool = False,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Returns each label's log-probability, without writing out the log-softmax.

    The arguments that are not listed here are those of `cross_entropy`.

    Args:
        temperature: Divides the logits. It may be traced.
        return_entropy: Whether to return each row's entropy too. It is differentiable.

    Returns:
        The log-probabilities, or those and the entropies. Each is `[...]`, in float32 unless
        the logits are float64.

    Examples:
        >>> import jax.numpy as jnp
        >>> round(float(jnp.exp(log_probs(jnp.zeros(4), 3))), 3)
        0.25
    """
    checks.flag("return_entropy", return_entropy)
    return on_logits(
        _log_probs,
        axes,
        {"logits": logits},
        {"labels": labels, "where": where},
        temperature=checks.positive("temperature", temperature),
        return_entropy=return_entropy,
        implementation=implementation,
    )


def _log_probs(
    shard: Shard,
    logits: jax.Array,
    labels: Any,
    where: Any,
    temperature: Scalar,
    return_entropy: bool,
    implementation: Implementation,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    layout, rows, flat_labels, vocab = logits_as_rows(shard, logits, labels, where)
    transform = Transform.of(1.0, None, temperature, wide_dtype(rows.dtype))
    choice = choose(implementation, rows.dtype, matmul=False)
    options = StatisticsOptions(choice, OptionalStatistics(entropy=return_entropy), vocab)
    result = logits_statistics(options, rows, flat_labels, transform)
    return log_prob_outputs(layout, result)


def log_prob_outputs(
    layout: TokenLayout, statistics: Statistics
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Returns the log-probabilities in the tokens' shape, with the entropy if there is one."""
    values = layout.unflatten(statistics.log_prob)
    return values if statistics.entropy is None else (values, layout.unflatten(statistics.entropy))


def logits_as_rows(
    shard: Shard, logits: jax.Array, labels: Any, where: Any
) -> tuple[TokenLayout, jax.Array, jax.Array, Vocabulary]:
    """Checks logits and labels, and returns them with one token axis."""
    layout = TokenLayout.of("logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(
            f"`logits` must be [..., vocab], with at least one class. Received {logits.shape}."
        )
    vocab = Vocabulary.of(logits.shape[-1], shard.vocab)
    return layout, layout.flatten(logits), layout.labels(labels, where, vocab.size), vocab


class StatisticsOptions(NamedTuple):
    """The static half of a call."""

    choice: Choice
    needs: OptionalStatistics
    vocab: Vocabulary


@functools.partial(jax.jit, static_argnums=0)
def logits_statistics(
    options: StatisticsOptions, raw: jax.Array, labels: jax.Array, transform: Transform
) -> Statistics:
    """Returns the statistics of each row of `raw`, and 0 where the label is negative."""
    (raw, transform), labels = options.vocab.vary((raw, transform), labels)
    return _statistics(options, raw, labels, transform)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _statistics(options: StatisticsOptions, *inputs: Any) -> Statistics:
    return options.choice.run(functools.partial(_softmax, options), *inputs).statistics()


def _forward(options: StatisticsOptions, *primals: Any) -> tuple[Statistics, Any]:
    inputs, (_, _, wanted) = derivatives.unwrap(primals)
    refuse_cap_gradient(wanted.cap)
    softmax = options.choice.run(functools.partial(_softmax, options), *inputs)
    return softmax.statistics(), (inputs, softmax, derivatives.pack_flags(bool(wanted.gain)))


def _backward(options: StatisticsOptions, residuals: Any, cotangents: Statistics) -> Any:
    choice, _, vocab = options
    (raw, labels, transform), softmax, flag = residuals
    cotangents = statistics_cotangents(cotangents)
    coefficients = softmax.coefficients(cotangents, transform, vocab.size).only(labels >= 0)
    # The gain's gradient sums terms that nearly cancel, so they must not be rounded first.
    wants_gain = derivatives.unpack_flags(flag)
    write = functools.partial(_gradient, wide_dtype(raw.dtype) if wants_gain else raw.dtype)
    columns = vocab.columns(labels)
    d_raw = choice.run(write, raw, columns, transform, coefficients.times(transform.gain))
    d_gain = gain_gradient(raw, d_raw) / transform.gain if wants_gain else None
    return d_raw.astype(raw.dtype), None, Transform(d_gain, None)


_statistics.defvjp(_forward, _backward, symbolic_zeros=True)


def _softmax(options: StatisticsOptions, gpu: Gpu | None, *inputs: Any) -> Softmax:
    (_, needs, vocab), (raw, labels, transform) = options, inputs
    if gpu is None:
        softmax = Softmax.of_logits(_logits(raw, labels, transform), labels, needs, vocab)
    else:
        softmax = _kernels(gpu, raw, transform).softmax(labels, needs, vocab)
    return tokens.keep(labels >= 0, softmax)


def _gradient(
    dtype: DTypeLike,
    gpu: Gpu | None,
    raw: jax.Array,
    labels: jax.Array,
    transform: Transform,
    coefficients: Coefficients,
) -> jax.Array:
    if gpu is None:
        logits = _logits(raw, labels, transform)
        return coefficients.gradient(logits, labels, transform).astype(dtype)
    return _kernels(gpu, raw, transform).gradient(labels, coefficients, dtype)


def _kernels(gpu: Gpu, raw: jax.Array, transform: Transform) -> Any:
    from fusedjax.ops.log_probs.kernel import LogitsKernels
    from fusedjax.ops.log_probs.kernel_stored import StoredLogits

    return LogitsKernels(gpu, StoredLogits(raw, raw.shape[1]), transform)


def _logits(raw: jax.Array, labels: jax.Array, transform: Transform) -> jax.Array:
    return transform.logits(tokens.keep(labels >= 0, raw).astype(wide_dtype(raw.dtype)))
