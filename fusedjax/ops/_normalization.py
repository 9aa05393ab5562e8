"""What the norms' two implementations share: their operands, statistics and checks."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from fusedjax._base import checks, derivatives
from fusedjax._base.dtypes import wide_dtype

# What XLA keeps for the backward pass, besides the inputs.
STATISTIC = "fusedjax_statistic"


class NormArrays(NamedTuple):
    """A norm's inputs, or their gradients. A part that the norm lacks is `None`."""

    x: jax.Array
    scale: jax.Array | None = None
    bias: jax.Array | None = None
    gate: jax.Array | None = None
    residual: jax.Array | None = None


class Moments(NamedTuple):
    """The statistics of each row or group. Without a mean, the variance is the mean square."""

    mean: jax.Array | None
    variance: jax.Array

    def pool(self, counts: np.ndarray, axis: int | tuple[int, ...]) -> "Moments":
        """Merges the parts along `axis`. `counts` gives their sizes, and broadcasts."""
        counts = np.broadcast_to(counts, np.broadcast_shapes(counts.shape, self._extent(axis)))
        shares = (counts / counts.sum(axis, keepdims=True)).astype(np.float32)
        if self.mean is None:
            return Moments(None, (shares * self.variance).sum(axis))
        # Rounded shares then scale the parts' differences, and not a mean that may be huge.
        origin = self.mean.max(axis, keepdims=True)
        shift = (shares * (self.mean - origin)).sum(axis, keepdims=True)
        variance = (shares * (self.variance + (self.mean - origin - shift) ** 2)).sum(axis)
        return Moments((origin + shift).squeeze(axis), variance)

    def _extent(self, axis: int | tuple[int, ...]) -> tuple[int, ...]:
        axes = np.atleast_1d(axis)
        return tuple(size if at in axes else 1 for at, size in enumerate(self.variance.shape))


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """How a norm over the last axis differs from the others, besides its operands."""

    dtype: np.dtype
    is_centred: bool = False
    offset: float = 0.0


def standardize(
    x: jax.Array, axes: tuple[int, ...], epsilon: jax.Array, is_centred: bool
) -> jax.Array:
    """Returns `x` with a mean square of 1 over `axes`, in the dtype of `epsilon`."""
    return _standardize(axes, is_centred, x.astype(epsilon.dtype), epsilon)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _standardize(axes: tuple[int, ...], is_centred: bool, *primals: jax.Array) -> jax.Array:
    return _normed_and_gain(axes, is_centred, *primals)[0]


@_standardize.defjvp
def _standardize_jvp(
    axes: tuple[int, ...], is_centred: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    """Its two means do not wait for each other, as autodiff's would, so XLA takes one pass."""
    normed, gain = _normed_and_gain(axes, is_centred, *primals)
    fit = normed * (normed * tangents[0]).mean(axes, keepdims=True)
    if is_centred:
        fit += tangents[0].mean(axes, keepdims=True)
    return normed, gain * tangents[0] - gain * fit


def _normed_and_gain(
    axes: tuple[int, ...], is_centred: bool, x: jax.Array, epsilon: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def mean(values: jax.Array) -> jax.Array:
        return checkpoint_name(values.mean(axes, keepdims=True), STATISTIC)

    if not is_centred:
        gain = jax.lax.rsqrt(mean(x * x) + epsilon)
        return x * gain, gain
    # E[x²] - E[x]² cancels unless the mean is small. The second mean is the first one's rounding.
    x -= jax.lax.stop_gradient(mean(x))
    drift = mean(x)
    variance = mean(x * x) - drift * drift
    gain = jax.lax.rsqrt(variance + jax.lax.stop_gradient(jnp.maximum(-variance, 0)) + epsilon)
    return (x - drift) * gain, gain


def check_operands(x: jax.Array, scale: Any, bias: Any, axis: int) -> NormArrays:
    """Checks that `scale` and `bias` have one entry for each place along an axis of `x`."""
    return NormArrays(x, _parameter("scale", scale, x, axis), _parameter("bias", bias, x, axis))


def _parameter(name: str, value: Any, x: jax.Array, axis: int) -> jax.Array | None:
    if value is None:
        return None
    array = checks.float_array(name, value)
    if array.shape != (x.shape[axis],):
        raise ValueError(
            f"`{name}` must have one entry for each place along axis {axis} of `x`, shape "
            f"{(x.shape[axis],)}. Received shape {array.shape}, and `x` {x.shape}. To leave it "
            "out, pass None."
        )
    return array


def check_dtype_and_epsilon(
    dtype: DTypeLike | None, epsilon: Any, operands: NormArrays
) -> tuple[np.dtype, jax.Array]:
    """Returns the result's dtype, and `epsilon` in the one that the norm computes in."""
    dtype = operands.x.dtype if dtype is None else checks.float_dtype("dtype", dtype)
    value = derivatives.refuse_gradient("`epsilon`", checks.scalar("epsilon", epsilon, 0.0))
    widest = jnp.result_type(*(each.dtype for each in operands if each is not None), dtype)
    return dtype, jnp.asarray(value, wide_dtype(widest))
