"""Norms over the last axis: RMSNorm, alone or fused with an addition or a gate, and LayerNorm."""

import dataclasses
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
from fusedjax.ops import _normalization as normalization
from fusedjax.ops._layer import Layer, ShardedChoice, strongly_typed
from fusedjax.ops._normalization import Moments, NormArrays, RowOptions
from fusedjax.ops.row_norm import xla
from fusedjax.parallel._activations import Roles

Pair = tuple[jax.Array, jax.Array]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    *,
    epsilon: Scalar = 1e-6,
    offset: float = 0.0,
    dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `x / sqrt(mean(x**2) + epsilon) * (scale + offset)`, over the last axis.

    Args:
        x: `[..., features]`.
        scale: `[features]`, or `None` to multiply by nothing.
        epsilon: It may be traced.
        offset: A Python number: 1 for Gemma and Qwen3.5, whose scales start at 0.
        dtype: The result's, by default that of `x`. It is computed in float32 and rounded once.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Examples:
        >>> [round(each, 3) for each in rms_norm(jnp.array([1.0, 7.0]), jnp.ones(2)).tolist()]
        [0.2, 1.4]
    """
    return _row_norm(_operands(x, scale), epsilon, dtype, axes, implementation, offset=offset)


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None,
    *,
    epsilon: Scalar = 1e-6,
    offset: float = 0.0,
    dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns `rms_norm(x + residual, scale)` and `x + residual`, and keeps only the sum.

    `residual` has the shape of `x`, and the sum has the wider of their dtypes. The other arguments
    are those of `rms_norm`.
    """
    operands = _operands(x, scale, residual=residual)
    return _row_norm(operands, epsilon, dtype, axes, implementation, offset=offset)


def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    scale: ArrayLike | None,
    *,
    epsilon: Scalar = 1e-6,
    offset: float = 0.0,
    dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `rms_norm(x, scale) * silu(gate)`.

    `gate` has the shape of `x`. The other arguments are those of `rms_norm`.
    """
    operands = _operands(x, scale, gate=gate)
    return _row_norm(operands, epsilon, dtype, axes, implementation, offset=offset)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    epsilon: Scalar = 1e-6,
    dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `(x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias`, over the last axis.

    `bias` is `[features]` or `None`. The other arguments are those of `rms_norm`.

    Examples:
        >>> [round(each, 3) for each in layer_norm(jnp.array([1.0, 7.0]), None, None).tolist()]
        [-1.0, 1.0]
    """
    operands = _operands(x, scale, bias)
    return _row_norm(operands, epsilon, dtype, axes, implementation, is_centred=True)


@dataclasses.dataclass(frozen=True)
class RowNorm(Layer):
    """A norm with one result."""

    options: RowOptions

    def formula(self, arrays: NormArrays, epsilon: jax.Array) -> Any:
        return xla.row_norm(arrays, epsilon, self.options)

    def forward(self, gpu: Gpu, arrays: NormArrays, epsilon: jax.Array) -> tuple[Any, Moments]:
        from fusedjax.ops.row_norm import kernel as kernels

        y, total, moments = kernels.forward(gpu, self.options, arrays, epsilon)
        return y if total is None else (y, total), moments

    def backward(
        self, gpu: Gpu, kept: NormArrays, epsilon: jax.Array, statistics: Moments, cotangent: Any
    ) -> NormArrays:
        from fusedjax.ops.row_norm import kernel as kernels

        return kernels.backward(gpu, self.options, kept, epsilon, statistics, cotangent, None)


@dataclasses.dataclass(frozen=True)
class AddedRowNorm(RowNorm):
    """A norm of a sum, which it returns too. The backward pass reads the sum and not its terms."""

    term_dtypes: tuple[np.dtype, np.dtype]

    def formula(self, arrays: NormArrays, epsilon: jax.Array) -> Pair:
        summed = _summed(arrays)
        return super().formula(summed, epsilon), summed.x

    def keep(self, arrays: NormArrays, outputs: Pair) -> NormArrays:
        return NormArrays(outputs[1], arrays.scale)

    def through_xla(self, arrays: NormArrays, epsilon: jax.Array) -> Pair:
        summed = _summed(arrays)
        return RowNorm(self.options).through_xla(summed, epsilon), summed.x

    def backward(
        self, gpu: Gpu, kept: NormArrays, epsilon: jax.Array, statistics: Moments, cotangent: Pair
    ) -> NormArrays:
        from fusedjax.ops.row_norm import kernel as kernels

        gradients = kernels.backward(gpu, self.options, kept, epsilon, statistics, *cotangent)
        return self._to_terms(gradients)

    def backward_through_xla(
        self, kept: NormArrays, epsilon: jax.Array, cotangent: Pair
    ) -> NormArrays:
        gradients = RowNorm(self.options).backward_through_xla(kept, epsilon, cotangent[0])
        return self._to_terms(gradients._replace(x=gradients.x + cotangent[1]))

    def _to_terms(self, gradients: NormArrays) -> NormArrays:
        d_x, d_residual = (gradients.x.astype(dtype) for dtype in self.term_dtypes)
        return gradients._replace(x=d_x, residual=d_residual)


def _summed(arrays: NormArrays) -> NormArrays:
    assert arrays.residual is not None
    return NormArrays(arrays.x + arrays.residual, arrays.scale)


def _operands(x: Any, scale: Any, bias: Any = None, **same_shaped: Any) -> NormArrays:
    x = checks.feature_array("x", x)
    operands = normalization.check_operands(x, scale, bias, -1)
    rest = {name: checks.float_array_like(name, each, "x", x) for name, each in same_shaped.items()}
    return operands._replace(**rest)


def _row_norm(
    operands: NormArrays,
    epsilon: Any,
    dtype: DTypeLike | None,
    axes: Axes | None,
    implementation: Implementation,
    *,
    offset: Any = 0.0,
    is_centred: bool = False,
) -> Any:
    x, residual = operands.x, operands.residual
    dtype, epsilon = normalization.check_dtype_and_epsilon(dtype, epsilon, operands)
    options = RowOptions(dtype, is_centred, checks.static_number("offset", offset))
    last = x.ndim - 1
    roles = Roles(2, heads=2, whole=(last,)) if x.ndim == 4 else Roles(last, whole=(last,))
    activations = [each for each in (x, residual, operands.gate) if each is not None]
    choice = ShardedChoice.of(implementation, axes, epsilon.dtype, activations, roles)
    if x.size == 0:
        empty = jnp.zeros_like(x, dtype)
        return empty if residual is None else (empty, strongly_typed(x) + strongly_typed(residual))
    layer = (
        RowNorm(options) if residual is None else AddedRowNorm(options, (x.dtype, residual.dtype))
    )
    return choice.run(layer, operands, epsilon)
