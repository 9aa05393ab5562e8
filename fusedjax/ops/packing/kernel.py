"""Adds up the gradients of each row's copies. One program does so for a row, so none is atomic."""

import jax
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import load_wide, zero_tile

_COPIES_A_STEP = tl.constexpr(4)


@triton.jit
def _add_copies_kernel(
    copies_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    left_ptr: tl.tensor,
    total_ptr: tl.tensor,  # Updated in place
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(FEATURES, BLOCK)
    entry = tl.program_id(0) // blocks
    target, count = tl.load(targets_ptr + entry), tl.load(left_ptr + entry)
    if target < 0:
        return
    features = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    has_feature = features < FEATURES
    sums = zero_tile(_COPIES_A_STEP, BLOCK)
    for first in range(0, count, _COPIES_A_STEP):
        copies = first + tl.arange(0, _COPIES_A_STEP)[:, None]
        rows = tl.load(order_ptr + entry + copies, mask=copies < count, other=0).to(tl.int64)
        pointers = copies_ptr + rows * FEATURES + features[None, :]
        sums += load_wide(pointers, (copies < count) & has_feature[None, :])
    total_ptr += target.to(tl.int64) * FEATURES + features
    total = load_wide(total_ptr, has_feature) + tl.sum(sums, 0)
    tl.debug_barrier()  # Several threads may read a place that one of them writes.
    tl.store(total_ptr, total, mask=has_feature)


def add_copies(gpu: Gpu, total: jax.Array, *arrays: jax.Array) -> jax.Array:
    """Takes the arrays that `copies._add_copies` describes."""
    entries, features = arrays[0].shape
    block = min(1024, triton.next_power_of_2(features))
    if gpu.interpreted:
        block = interpreter_block(2 * features, 2)
    programs = entries * triton.cdiv(features, block)
    launch = Launch(_add_copies_kernel, gpu, programs, {"FEATURES": features, "BLOCK": block})
    names = "copies_ptr", "targets_ptr", "order_ptr", "left_ptr"
    return launch(dict(zip(names, arrays, strict=True)), {"total_ptr": total})["total_ptr"]
