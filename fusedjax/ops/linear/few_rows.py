"""The forward pass of projections side by side, whose time goes on reading their weights."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base import varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.linear import float8
from fusedjax.ops.linear.nf4 import operands

MOST_ROWS = 256
# Each adapter's rank is padded to a multiple of this, which is the least that a tile can have.
RANK_STEP = 16


class SideBySide(NamedTuple):
    """The arrays of `x @ kernel + x @ lora_a @ lora_b + bias`, the first three in one dtype.

    `lora_b` is 0 outside each projection's own ranks and columns. Weights in float8 are transposed.
    """

    kernel: Any  # `Weights`, or `float8.Rounded`
    lora_a: Any = None
    lora_b: Any = None
    bias: jax.Array | None = None


class Parts(NamedTuple):
    """How the arrays divide among the projections.

    Attributes:
        columns: Where each one's columns start, and then where the last one's end.
        ranks: Likewise for their adapters' ranks.
        is_gated: Whether the result is `silu(first) * second`, of two projections.
    """

    columns: tuple[int, ...]
    ranks: tuple[int, ...]
    is_gated: bool = False

    @classmethod
    def of_one(cls, arrays: SideBySide) -> Self:
        rank = 0 if arrays.lora_a is None else arrays.lora_a.shape[-1]
        return cls((0, arrays.kernel.shape[-1]), (0, rank))


@functools.partial(jax.jit, static_argnums=(0, 1))  # One trace for all layers.
def project(choice: Choice, parts: Parts, x: jax.Array, arrays: SideBySide) -> jax.Array:
    """Takes `[..., features]`, with one leading axis for the kernel. It has no gradient."""

    def run(gpu: Gpu | None, x: jax.Array, arrays: SideBySide) -> jax.Array:
        if isinstance(arrays.kernel, float8.Rounded):
            # XLA rounds a step's rows in the launches that make them.
            by_kernels = choice.is_named or len(x) > MOST_ROWS
            left = float8.rounded(gpu if by_kernels else None, x, rows=True).rows
            return _finished(parts, x, float8.product(left, arrays.kernel, x.dtype), arrays)
        if gpu is None or not 0 < len(x) <= MOST_ROWS:
            return _finished(parts, x, jnp.matmul(*operands(x, arrays.kernel)), arrays)
        from fusedjax.ops.linear import kernel_few_rows

        return kernel_few_rows.project(gpu, parts, x, arrays)

    return choice.run(run, *varying.alike((x, arrays)))


def gated(x: jax.Array) -> jax.Array:
    gate, up = jnp.split(x.astype(wide_dtype(x.dtype)), 2, axis=-1)
    return (jax.nn.silu(gate) * up).astype(x.dtype)


def _finished(parts: Parts, x: jax.Array, y: jax.Array, arrays: SideBySide) -> jax.Array:
    """Adds the rest to the weights' product, `y`."""
    _, lora_a, lora_b, bias = arrays
    if lora_a is not None:
        y += x @ lora_a @ lora_b
    if bias is not None:
        y += jax.lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
    return gated(y) if parts.is_gated else y
