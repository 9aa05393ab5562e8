"""How the experts' kernels load and store their blocks, and their activations."""

import triton
import triton.language as tl

from fusedjax.ops._kernel_tile import silu_and_slope
from fusedjax.ops.gated.kernel import gelu_and_slope
from fusedjax.ops.moe import xla

_LIMIT, _SLOPE = tl.constexpr(xla.GPT_OSS_LIMIT), tl.constexpr(xla.GPT_OSS_SLOPE)


@triton.jit
def _pointers(
    array_ptr: tl.tensor,
    part: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    VIEW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rows = first_row + tl.arange(0, VIEW.block_rows)[:, None]
    columns = first_column + tl.arange(0, VIEW.block_columns)[None, :]
    if VIEW.is_stack:
        lines = rows.to(tl.int64) + part * VIEW.rows
    else:
        lines = rows.to(tl.int64) * VIEW.parts + part
    is_inside = (rows < VIEW.rows) | (VIEW.rows % VIEW.block_rows == 0)
    # The columns of a stack may start anywhere: an up projection's start where its gate's end.
    return array_ptr + lines * VIEW.columns + columns, is_inside & (columns < VIEW.columns)


@triton.jit
def load(
    array: tl.tensor,
    part: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    VIEW: tl.constexpr,
) -> tl.tensor:
    """Returns a block of one part of an array, with zeros past that part's edges."""
    if not VIEW.is_descriptor:
        pointers, mask = _pointers(array, part, first_row, first_column, VIEW)
        block = tl.load(pointers, mask=mask, other=0.0)
    elif VIEW.is_stack:
        block = array.load([part, first_row, first_column])
    else:
        block = array.load([first_row, part, first_column])
    return block.reshape(VIEW.block_rows, VIEW.block_columns)


@triton.jit
def store(
    array: tl.tensor,
    block: tl.tensor,
    part: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    VIEW: tl.constexpr,
) -> None:
    """Writes a block, less what lies past the part's edges."""
    if not VIEW.is_descriptor:
        pointers, mask = _pointers(array, part, first_row, first_column, VIEW)
        tl.store(pointers, block.to(array.dtype.element_ty), mask=mask)
    elif VIEW.is_stack:
        block = block.to(array.dtype).reshape(1, VIEW.block_rows, VIEW.block_columns)
        array.store([part, first_row, first_column], block)
    else:
        block = block.to(array.dtype).reshape(VIEW.block_rows, 1, VIEW.block_columns)
        array.store([first_row, part, first_column], block)


@triton.jit
def gather(
    array_ptr: tl.tensor, tokens: tl.tensor, first_column: tl.tensor, VIEW: tl.constexpr
) -> tl.tensor:
    """Returns a block of these tokens' rows, with zeros for a negative one."""
    columns = first_column + tl.arange(0, VIEW.block_columns)[None, :]
    has_column = (columns < VIEW.columns) | (VIEW.columns % VIEW.block_columns == 0)
    pointers = array_ptr + tokens.to(tl.int64)[:, None] * VIEW.columns + columns
    return tl.load(pointers, mask=(tokens >= 0)[:, None] & has_column, other=0.0)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the activation, and its slopes by the gate and by `up`."""
    if ACTIVATION == "gpt_oss":
        opened, slope = silu_and_slope(tl.where(gate > _LIMIT, _LIMIT, gate) * _SLOPE)
        opened *= 1.0 / _SLOPE
        factor = 1.0 + tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up))
        slope = tl.where(gate > _LIMIT, 0.0, slope)
        by_up = tl.where(tl.abs(up) > _LIMIT, 0.0, opened)
    else:
        if ACTIVATION == "gelu":
            opened, slope = gelu_and_slope(gate)
        else:
            opened, slope = silu_and_slope(gate)
        factor, by_up = up, opened
    return opened * factor, slope * factor, by_up
