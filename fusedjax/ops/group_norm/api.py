"""GroupNorm, with the channels on any axis but the first."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Implementation
from fusedjax.ops._layer import Layer, ShardedChoice
from fusedjax.ops._normalization import Moments, NormArrays, check_dtype_and_epsilon, check_operands
from fusedjax.ops.group_norm import xla
from fusedjax.parallel._activations import Roles


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    num_groups: int,
    epsilon: Scalar = 1e-6,
    channel_axis: int = -1,
    dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalises each sample's groups of neighbouring channels, over all their positions.

    Args:
        x: `[batch, ..., channels]` as in Flax, or `[batch, channels, ...]` as in PyTorch, with any
            number of spatial axes. Only the first axis is the batch.
        scale: `[channels]`, or `None`.
        bias: `[channels]`, or `None`.
        num_groups: It must divide the channels.
        epsilon: Added to the variance. It may be traced.
        channel_axis: -1 for Flax's layout and 1 for PyTorch's. Neither is transposed.
        dtype: The result's, by default that of `x`. It is computed in float32 and rounded once.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Examples:
        >>> x = jnp.array([[1.0, 3.0, 50.0, 10.0]])
        >>> [round(each, 3) for each in group_norm(x, None, None, num_groups=2)[0].tolist()]
        [-1.0, 1.0, 1.0, -1.0]
    """
    x = checks.float_array("x", x)
    axis = _check_axis(channel_axis, x)
    groups = _check_groups(num_groups, x, axis)
    operands = check_operands(x, scale, bias, channel_axis)
    dtype, epsilon = check_dtype_and_epsilon(dtype, epsilon, operands)
    roles = Roles(1, whole=tuple(range(1, x.ndim)))
    choice = ShardedChoice.of(implementation, _check_axes(axes), epsilon.dtype, [x], roles)
    if x.size == 0:
        return jnp.zeros_like(x, dtype)
    return choice.run(GroupNorm(groups, axis, dtype), operands, epsilon)


@dataclasses.dataclass(frozen=True)
class GroupNorm(Layer):
    """`axis` counts from 0, and `dtype` is the result's."""

    groups: int
    axis: int
    dtype: np.dtype

    def formula(self, arrays: NormArrays, epsilon: jax.Array) -> jax.Array:
        return xla.group_norm(arrays, epsilon, self.groups, self.axis).astype(self.dtype)

    def forward(
        self, gpu: Gpu, arrays: NormArrays, epsilon: jax.Array
    ) -> tuple[jax.Array, Moments]:
        from fusedjax.ops.group_norm import kernel as kernels

        return kernels.forward(gpu, self.groups, self.axis, arrays, epsilon, self.dtype)

    def backward(
        self, gpu: Gpu, kept: NormArrays, epsilon: jax.Array, statistics: Moments, cotangent: Any
    ) -> NormArrays:
        from fusedjax.ops.group_norm import kernel as kernels

        return kernels.backward(gpu, self.groups, self.axis, kept, epsilon, statistics, cotangent)


def _check_axis(channel_axis: Any, x: jax.Array) -> int:
    if x.ndim < 2:
        raise ValueError(
            f"`x` must have a batch axis and a channel axis. Received shape {x.shape}. For one "
            "sample, pass `x[None]`."
        )
    is_integer = isinstance(channel_axis, numbers.Integral) and not isinstance(channel_axis, bool)
    if not is_integer or not 0 < abs(channel_axis) < x.ndim:
        raise ValueError(
            "`channel_axis` must be a Python int that names an axis of `x` after the first, which "
            f"is the batch. Received {checks.describe(channel_axis)}, and `x` {x.shape}. Pass -1 "
            "for Flax's layout, or 1 for PyTorch's."
        )
    return int(channel_axis) % x.ndim


def _check_axes(axes: Any) -> Any:
    if isinstance(axes, Axes) and axes.sequence:
        raise ValueError(
            "GroupNorm's statistics span a whole sample, so only `batch` may split `x`. Received "
            f"{axes}. For split samples, leave `axes` out, and call it outside `shard_map`."
        )
    return axes


def _check_groups(num_groups: Any, x: jax.Array, axis: int) -> int:
    groups = checks.size("num_groups", num_groups)
    if x.shape[axis] % groups:
        raise ValueError(
            f"`num_groups` must divide the channels. Received {groups}, and {x.shape[axis]} "
            f"channels on axis {axis} of `x`, {x.shape}. Check `channel_axis`: it is -1 for Flax's "
            "layout, and 1 for PyTorch's."
        )
    return groups
