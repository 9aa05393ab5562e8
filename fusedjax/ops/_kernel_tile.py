"""What the layers' kernels share."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads as float32, with 0 where the mask is false."""
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_scale(
    scale_ptr: tl.tensor, places: tl.tensor, mask: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    """Returns what a norm multiplies by, which is 1 if it has no scale."""
    if scale_ptr is None:
        scale = tl.full(places.shape, 1.0, tl.float32)
    else:
        scale = load_wide(scale_ptr + places, mask) + OFFSET
    return scale


@triton.jit
def zero_tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns float32 zeros. Triton 3.7 takes no constant's attribute as a size in `tl.zeros`."""
    return tl.full((ROWS, COLUMNS), 0.0, tl.float32)


@triton.jit
def silu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns `silu(x)` and its derivative."""
    # `tl.sigmoid` takes twice the instructions, to keep digits below 1e-38.
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    sigmoid = root * root
    return x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's own is good to 11 bits, which a cap of 30 turns into 0.015 of a logit."""
    # Near 0 the exponential form cancels, so the Taylor series takes over.
    square = x * x
    series = -17.0 / 315.0 + square * (62.0 / 2835.0)
    series = 1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * series))
    return tl.where(square < 0.09, x * series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def settled(x: tl.tensor) -> tl.tensor:
    """Returns `x`, which Triton can then not work out again in another layout. It needs a GPU."""
    pack: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, pack)


def like(array: jax.Array | None) -> jax.ShapeDtypeStruct | None:
    """Returns a fresh output with the shape and dtype of `array`, if there is one."""
    return None if array is None else jax.ShapeDtypeStruct(array.shape, array.dtype)


def floats(*shape: int, if_wanted: bool = True) -> jax.ShapeDtypeStruct | None:
    """Returns a fresh float32 output."""
    return jax.ShapeDtypeStruct(shape, jnp.float32) if if_wanted else None


def block_sizes(size: int, block: int) -> np.ndarray:
    """Returns the length of each block of an axis. The last may be shorter."""
    return np.diff([*range(0, size, block), size])


def parameter_gradient(partials: jax.Array | None, parameter: jax.Array | None) -> jax.Array | None:
    """Adds up the programs' shares, which lie along the leading axes. Atomics would not repeat."""
    if parameter is None or partials is None:
        return None
    return partials.reshape(-1, len(parameter)).sum(0).astype(parameter.dtype)


def stages_that_fit(gpu: Gpu, wanted: int, bytes_a_step: int) -> int:
    """Returns how deep a loop's loads can be pipelined. All but one stage sit in shared memory."""
    room = {90: 200, 100: 200}.get(gpu.capability, 80 if gpu.capability >= 80 else 0)
    return min(wanted, 1 + 1024 * room // 2 // bytes_a_step)
