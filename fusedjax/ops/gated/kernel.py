"""GeGLU and SwiGLU: one pass over flat arrays, in each direction."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import like, silu_and_slope
from fusedjax.ops.gated import xla

_LINEAR = tl.constexpr(xla.GELU_LINEAR)
_CUBIC = tl.constexpr(xla.GELU_CUBIC)
_SATURATION = tl.constexpr(xla.GELU_SATURATION)

_BLOCK, _WARPS = 1024, 4


@triton.jit
def gelu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Unlike a minimum and a maximum, this keeps a NaN.
    bounded = tl.where(x > _SATURATION, _SATURATION, tl.where(x < -_SATURATION, -_SATURATION, x))
    cubic = _CUBIC * bounded * bounded
    sigmoid = tl.sigmoid(bounded * (_LINEAR + cubic))
    return x * sigmoid, sigmoid * (1.0 + bounded * (1.0 - sigmoid) * (_LINEAR + 3.0 * cubic))


@triton.jit
def product_and_gradients(
    gate: tl.tensor, up: tl.tensor, d_product: tl.tensor, DTYPE: tl.constexpr, IS_GELU: tl.constexpr
) -> tl.tuple:
    """Returns the gated product, and with `d_product` the halves' gradients, in `DTYPE`."""
    if IS_GELU:
        activation, slope = gelu_and_slope(gate.to(tl.float32))
    else:
        activation, slope = silu_and_slope(gate.to(tl.float32))
    other = up.to(tl.float32)
    results: tl.tuple = ((activation * other).to(DTYPE),)
    if d_product is not None:
        wide = d_product.to(tl.float32)
        results += ((wide * other * slope).to(DTYPE), (wide * activation).to(DTYPE))
    return results


@triton.jit
def _gate_block(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    cotangent_ptr: tl.tensor,
    result_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    IS_GELU: tl.constexpr,
) -> None:
    gate = tl.load(gate_ptr + offsets, mask=mask).to(tl.float32)
    other = tl.load(up_ptr + offsets, mask=mask).to(tl.float32)
    if IS_GELU:
        activation, slope = gelu_and_slope(gate)
    else:
        activation, slope = silu_and_slope(gate)
    if cotangent_ptr is not None:
        cotangent = tl.load(cotangent_ptr + offsets, mask=mask).to(tl.float32)
        tl.store(d_gate_ptr + offsets, cotangent * other * slope, mask=mask)
        other = cotangent
    tl.store(result_ptr + offsets, activation * other, mask=mask)


@triton.jit
def _gated_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    cotangent_ptr: tl.tensor,  # None in the forward pass
    result_ptr: tl.tensor,  # The product, or the gradient of `up`
    d_gate_ptr: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_GELU: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # A mask with an odd bound would make every block load one element at a time.
    if tl.program_id(0) < SIZE // BLOCK:
        _gate_block(gate_ptr, up_ptr, cotangent_ptr, result_ptr, d_gate_ptr, offsets, None, IS_GELU)
    else:
        mask = offsets < SIZE
        _gate_block(gate_ptr, up_ptr, cotangent_ptr, result_ptr, d_gate_ptr, offsets, mask, IS_GELU)


def forward(gpu: Gpu, gate: jax.Array, up: jax.Array, is_gelu: bool) -> jax.Array:
    """Returns the activation of `gate`, times `up`."""
    product = jax.ShapeDtypeStruct(gate.shape, jnp.result_type(gate.dtype, up.dtype))
    inputs = {"gate_ptr": gate, "up_ptr": up, "cotangent_ptr": None}
    outputs = {"result_ptr": product, "d_gate_ptr": None}
    return _launch(gpu, gate.size, is_gelu)(inputs, outputs)["result_ptr"]


def backward(
    gpu: Gpu, gate: jax.Array, up: jax.Array, cotangent: jax.Array, is_gelu: bool
) -> tuple[jax.Array, jax.Array]:
    inputs = {"gate_ptr": gate, "up_ptr": up, "cotangent_ptr": cotangent}
    outputs = {"result_ptr": like(up), "d_gate_ptr": like(gate)}
    results = _launch(gpu, gate.size, is_gelu)(inputs, outputs)
    return results["d_gate_ptr"], results["result_ptr"]


def _launch(gpu: Gpu, size: int, is_gelu: bool) -> Launch:
    block = 2 ** min(18, (size // 4).bit_length()) if gpu.interpreted else _BLOCK
    constants = {"SIZE": size, "BLOCK": block, "IS_GELU": is_gelu}
    return Launch(_gated_kernel, gpu, triton.cdiv(size, block), constants, num_warps=_WARPS)
