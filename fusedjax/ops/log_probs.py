"""The selective log-softmax of logits that are already in memory."""

import functools
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike, DTypeLike

from fusedjax._core import checks, derivatives, tokens, varying
from fusedjax._core.checks import Scalar
from fusedjax._core.hardware import Gpu
from fusedjax._core.implementation import Choice, Implementation, choose
from fusedjax._core.softmax import Coefficients, Needs, Softmax, Statistics, wide_dtype
from fusedjax._core.tokens import TokenLayout
from fusedjax._core.transform import Transform, gain_gradient, refuse_cap_gradient


@overload
def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = ...,
    temperature: Scalar = ...,
    return_entropy: Literal[False] = ...,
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
    implementation: Implementation = ...,
) -> tuple[jax.Array, jax.Array]: ...


def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    temperature: Scalar = 1.0,
    return_entropy: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Returns each label's log-probability, without writing out the log-softmax.

    Args:
        logits: `[..., vocab]`. Entries may be `-inf`.
        labels: Token ids, `[...]`, lined up with `logits`. A negative id does not count, and one
            past the vocabulary gives NaN.
        where: Booleans or 0/1, `[...]`. A token that does not count gives 0 and gets no gradient.
        temperature: Divides the logits. It may be traced.
        return_entropy: Whether to return each row's entropy too. It is differentiable.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Returns:
        The log-probabilities, or those and the entropies. Each is `[...]`, in float32 unless
        the logits are float64.

    Examples:
        >>> import jax.numpy as jnp
        >>> round(float(jnp.exp(log_probs(jnp.zeros(4), 3))), 3)
        0.25
    """
    checks.flag("return_entropy", return_entropy)
    layout, rows, flat_labels = logits_as_rows(logits, labels, where)
    temperature = checks.positive("temperature", temperature)
    transform = Transform.of(1.0, None, temperature, wide_dtype(rows.dtype))
    choice = choose(implementation, rows.dtype, matmul=False)
    result = logits_statistics(choice, Needs(entropy=return_entropy), rows, flat_labels, transform)
    return log_prob_outputs(layout, result)


def log_prob_outputs(
    layout: TokenLayout, statistics: Statistics
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Returns the log-probabilities in the tokens' shape, with the entropy if there is one."""
    values = layout.unflatten(statistics.log_prob)
    return values if statistics.entropy is None else (values, layout.unflatten(statistics.entropy))


def logits_as_rows(
    logits: Any, labels: Any, where: Any
) -> tuple[TokenLayout, jax.Array, jax.Array]:
    """Checks logits and labels, and returns them with one token axis."""
    logits = checks.float_array("logits", logits)
    layout = TokenLayout.of("logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(
            f"`logits` must be [..., vocab], with at least one class. Received {logits.shape}."
        )
    return layout, layout.flatten(logits), layout.labels(labels, where, logits.shape[-1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def logits_statistics(
    choice: Choice, needs: Needs, raw: jax.Array, labels: jax.Array, transform: Transform
) -> Statistics:
    """Returns the statistics of each row of `raw`, and 0 where the label is negative."""
    return _statistics(choice, needs, *varying.alike((raw, labels, transform)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _statistics(
    choice: Choice, needs: Needs, raw: jax.Array, labels: jax.Array, transform: Transform
) -> Statistics:
    return choice.run(functools.partial(_softmax, needs), raw, labels, transform).statistics()


def _forward(choice: Choice, needs: Needs, *primals: Any) -> tuple[Statistics, Any]:
    (raw, labels, transform), (_, _, wanted) = derivatives.unwrap(primals)
    refuse_cap_gradient(wanted.cap)
    softmax = choice.run(functools.partial(_softmax, needs), raw, labels, transform)
    return softmax.statistics(), (
        raw,
        labels,
        transform,
        softmax,
        derivatives.pack_flags(bool(wanted.gain)),
    )


def _backward(choice: Choice, needs: Needs, residuals: Any, cotangents: Statistics) -> Any:
    raw, labels, transform, softmax, flag = residuals
    cotangents = derivatives.statistics_cotangents(cotangents)
    coefficients = softmax.coefficients(cotangents, transform, raw.shape[1]).only(labels >= 0)
    # The gain's gradient sums terms that nearly cancel, so they must not be rounded first.
    wants_gain = derivatives.unpack_flags(flag)
    write = functools.partial(_gradient, wide_dtype(raw.dtype) if wants_gain else raw.dtype)
    d_raw = choice.run(write, raw, labels, transform, coefficients.times(transform.gain))
    d_gain = gain_gradient(raw, d_raw) / transform.gain if wants_gain else None
    return d_raw.astype(raw.dtype), None, Transform(d_gain, None)


_statistics.defvjp(_forward, _backward, symbolic_zeros=True)


def _softmax(
    needs: Needs, gpu: Gpu | None, raw: jax.Array, labels: jax.Array, transform: Transform
) -> Softmax:
    if gpu is None:
        softmax = Softmax.of_logits(_logits(raw, labels, transform), labels, needs)
    else:
        from fusedjax._kernels import logits as kernels
        from fusedjax._kernels.stored import StoredLogits

        softmax = kernels.softmax(gpu, StoredLogits(raw, raw.shape[1]), labels, transform, needs)
    return softmax.only(labels >= 0)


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
    from fusedjax._kernels import logits as kernels
    from fusedjax._kernels.stored import StoredLogits

    stored = StoredLogits(raw, raw.shape[1])
    return kernels.gradient(gpu, stored, labels, transform, coefficients, dtype)


def _logits(raw: jax.Array, labels: jax.Array, transform: Transform) -> jax.Array:
    return transform.logits(tokens.keep(labels >= 0, raw).astype(wide_dtype(raw.dtype)))
