"""Gated activations: GeGLU and SwiGLU."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Implementation
from fusedjax.ops._layer import Layer, ShardedChoice
from fusedjax.ops.gated import xla
from fusedjax.parallel._activations import Roles

Pair = tuple[jax.Array, jax.Array]


def geglu(
    gate: ArrayLike,
    up: ArrayLike,
    *,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `gelu(gate) * up`, with the tanh approximation, and keeps only its inputs.

    Args:
        gate: Any shape.
        up: The same shape.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Returns:
        The same shape, in the wider of the two dtypes. It is computed in float32 and rounded once.

    Examples:
        >>> round(float(geglu(1.0, 2.0)), 3)
        1.682
    """
    return _gated(Gated(is_gelu=True), gate, up, axes, implementation)


def swiglu(
    gate: ArrayLike,
    up: ArrayLike,
    *,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `silu(gate) * up`, and keeps only its inputs. The arguments are those of `geglu`.

    Examples:
        >>> round(float(swiglu(1.0, 2.0)), 3)
        1.462
    """
    return _gated(Gated(is_gelu=False), gate, up, axes, implementation)


@dataclasses.dataclass(frozen=True)
class Gated(Layer):
    """An activation of one array, times another."""

    is_gelu: bool

    def formula(self, arrays: Pair, constants: None) -> jax.Array:
        dtype = jnp.result_type(*arrays)
        gate, up = (each.astype(wide_dtype(dtype)) for each in arrays)
        return ((xla.gelu if self.is_gelu else jax.nn.silu)(gate) * up).astype(dtype)

    def product(self, gpu: Gpu | None, halves: Pair) -> jax.Array:
        """Returns the formula's value, for a pass of another op."""
        return self.formula(halves, None) if gpu is None else self.forward(gpu, halves, None)[0]

    def product_and_gradients(self, halves: Pair, d_product: jax.Array) -> tuple[jax.Array, Pair]:
        """Returns the formula's value and the halves' gradients, in plain JAX."""
        product, pull_back = jax.vjp(lambda halves: self.formula(halves, None), halves)
        return product, pull_back(d_product)[0]

    def forward(self, gpu: Gpu, arrays: Pair, constants: None) -> tuple[jax.Array, None]:
        from fusedjax.ops.gated import kernel as kernels

        return kernels.forward(gpu, *arrays, self.is_gelu), None

    def backward(
        self, gpu: Gpu, kept: Pair, constants: None, statistics: None, cotangent: jax.Array
    ) -> Pair:
        from fusedjax.ops.gated import kernel as kernels

        return kernels.backward(gpu, kept, cotangent, self.is_gelu)[1]


def _gated(
    layer: Gated, gate: Any, up: Any, axes: Axes | None, implementation: Implementation
) -> jax.Array:
    gate = checks.float_array("gate", gate)
    up = checks.float_array_like("up", up, "gate", gate)
    dtype = jnp.result_type(gate.dtype, up.dtype)
    heads = 2 if gate.ndim == 4 else max(gate.ndim - 1, 0)
    choice = ShardedChoice.of(implementation, axes, dtype, [gate, up], Roles(heads, heads))
    return choice.run(layer, (gate, up), None) if gate.size else jnp.zeros_like(gate, dtype)
