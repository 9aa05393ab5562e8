"""GeGLU and SwiGLU: one pass over flat arrays, in each direction."""

from typing import Any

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
    inputs: tl.tuple, outputs: tl.tuple, offsets: tl.tensor, mask: tl.tensor, IS_GELU: tl.constexpr
) -> None:
    # Widened any later, a small GeGLU takes 3% longer.
    gate = tl.load(inputs[0] + offsets, mask=mask).to(tl.float32)
    up = tl.load(inputs[1] + offsets, mask=mask).to(tl.float32)
    cotangent = None
    if inputs[2] is not None:
        cotangent = tl.load(inputs[2] + offsets, mask=mask).to(tl.float32)
    results = product_and_gradients(gate, up, cotangent, tl.float32, IS_GELU)
    for at in tl.static_range(len(results)):
        if outputs[at] is not None:
            tl.store(outputs[at] + offsets, results[at], mask=mask)


@triton.jit
def _gated_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    cotangent_ptr: tl.tensor,  # None in the forward pass
    product_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_up_ptr: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_GELU: tl.constexpr,
) -> None:
    inputs, outputs = (gate_ptr, up_ptr, cotangent_ptr), (product_ptr, d_gate_ptr, d_up_ptr)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # A mask with an odd bound would make every block load one element at a time.
    if tl.program_id(0) < SIZE // BLOCK:
        _gate_block(inputs, outputs, offsets, None, IS_GELU)
    else:
        _gate_block(inputs, outputs, offsets, offsets < SIZE, IS_GELU)


def forward(gpu: Gpu, gate: jax.Array, up: jax.Array, is_gelu: bool) -> jax.Array:
    """Returns the activation of `gate`, times `up`."""
    inputs = {"gate_ptr": gate, "up_ptr": up, "cotangent_ptr": None}
    outputs = {"product_ptr": _product(gate, up), "d_gate_ptr": None, "d_up_ptr": None}
    return _launch(gpu, gate.size, is_gelu)(inputs, outputs)["product_ptr"]


def backward(
    gpu: Gpu, halves: Any, cotangent: jax.Array, is_gelu: bool, remakes_product: bool = False
) -> tuple[jax.Array | None, tuple[jax.Array, jax.Array]]:
    """Returns the product if it is asked for, and the gradients of `gate` and `up`."""
    gate, up = halves
    inputs = {"gate_ptr": gate, "up_ptr": up, "cotangent_ptr": cotangent}
    product = _product(gate, up) if remakes_product else None
    outputs = {"product_ptr": product, "d_gate_ptr": like(gate), "d_up_ptr": like(up)}
    found = _launch(gpu, gate.size, is_gelu)(inputs, outputs)
    return found.get("product_ptr"), (found["d_gate_ptr"], found["d_up_ptr"])


def _product(gate: jax.Array, up: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(gate.shape, jnp.result_type(gate.dtype, up.dtype))


def _launch(gpu: Gpu, size: int, is_gelu: bool) -> Launch:
    block = 2 ** min(18, (size // 4).bit_length()) if gpu.interpreted else _BLOCK
    constants = {"SIZE": size, "BLOCK": block, "IS_GELU": is_gelu}
    return Launch(_gated_kernel, gpu, triton.cdiv(size, block), constants, num_warps=_WARPS)
