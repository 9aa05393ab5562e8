"""Rounds matrices to float8 in two passes: one finds the scales, and the other applies them.

A matrix is either stored, or worked out in both passes from an MLP's pre-activations. A stored one
may be one of a stack, or be gathered from the rows of another.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import floats, settled
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.gated.kernel import product_and_gradients
from fusedjax.ops.linear.float8 import DTYPE, Layouts, Product, Rounded, scales_for
from fusedjax.ops.matmul.kernel import load_block

_SOURCES = "x_ptr", "up_ptr", "d_product_ptr"
# On earlier cards, Triton rounds through float16 or has no float8.
_FIRST_TO_CONVERT = 90
# By the number of sources: a block's rows and columns, and the warps, for each of the two passes
_TILES = {
    1: ((128, 128, 8), (128, 128, 8)),
    2: ((8, 512, 4), (8, 512, 4)),
    3: ((32, 64, 4), (128, 64, 8)),
}


class Sizes(NamedTuple):
    """Those of any stack, of each matrix, and of the block that a program takes."""

    depth: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    is_gelu: bool
    converts: bool


@triton.jit
def _lines(AXIS: tl.constexpr, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a program's place along one axis of the grid, and its rows or its columns."""
    across: tl.constexpr = (SIZES.columns + SIZES.block_columns - 1) // SIZES.block_columns
    block: tl.constexpr = SIZES.block_columns if AXIS else SIZES.block_rows
    place = tl.program_id(0) % across if AXIS else tl.program_id(0) // across
    if SIZES.depth > 1 and AXIS == 0:
        place %= (SIZES.rows + SIZES.block_rows - 1) // SIZES.block_rows
    return place, place * block + tl.arange(0, block)


@triton.jit
def _level(SIZES: tl.constexpr) -> tl.tensor:
    """Returns which matrix of a stack a program takes."""
    across: tl.constexpr = (SIZES.columns + SIZES.block_columns - 1) // SIZES.block_columns
    down: tl.constexpr = (SIZES.rows + SIZES.block_rows - 1) // SIZES.block_rows
    return tl.program_id(0) // (across * down) if SIZES.depth > 1 else tl.full((), 0, tl.int32)


@triton.jit
def _load(sources: tl.tuple, AT: tl.constexpr, scales: tl.tuple, SIZES: tl.constexpr) -> tl.tensor:
    """Returns a program's block of one source, times any scales that its matmul left out."""
    down, rows = _lines(0, SIZES)
    along, columns = _lines(1, SIZES)
    if sources[3] is None:
        block = load_block(
            sources[AT] + _level(SIZES).to(tl.int64) * SIZES.rows * SIZES.columns,
            down * SIZES.block_rows, along * SIZES.block_columns,
            SIZES.rows, SIZES.columns, SIZES.block_rows, SIZES.block_columns, False,
        )  # fmt: skip
    else:
        picks = tl.load(sources[3] + rows, rows < SIZES.rows, -1)[:, None]
        pointers = sources[AT] + picks.to(tl.int64) * SIZES.columns + columns[None, :]
        block = tl.load(pointers, (picks >= 0) & (columns < SIZES.columns)[None, :], 0.0)
    if scales[0] is not None:
        # The halves are projections of one input, and so share their rows' scales.
        of_rows = tl.load(scales[0] + AT // 2 * SIZES.rows + rows, rows < SIZES.rows, 0.0)
        of_columns = tl.load(scales[1] + AT * SIZES.columns + columns, columns < SIZES.columns, 0.0)
        block *= of_rows.to(block.dtype)[:, None] * of_columns.to(block.dtype)[None, :]
    return block


@triton.jit
def _own_blocks(
    sources: tl.tuple, scales: tl.tuple, DTYPE: tl.constexpr, SIZES: tl.constexpr
) -> tl.tuple:
    """Returns a program's block of each matrix."""
    x = _load(sources, 0, scales, SIZES)
    if sources[1] is None:
        blocks = (x,)
    else:
        up = _load(sources, 1, scales, SIZES)
        d_product = None if sources[2] is None else _load(sources, 2, scales, SIZES)
        blocks = product_and_gradients(x, up, d_product, DTYPE, SIZES.is_gelu)
    return blocks


@triton.jit
def _store_largest(
    shares_ptr: tl.tensor, blocks: tl.tuple, AXIS: tl.constexpr, SIZES: tl.constexpr
) -> None:
    if shares_ptr is not None:
        size: tl.constexpr = SIZES.columns if AXIS else SIZES.rows
        lines, share = _lines(AXIS, SIZES)[1], _lines(1 - AXIS, SIZES)[0].to(tl.int64)
        for at in tl.static_range(len(blocks)):
            # As integers, magnitudes keep their order, and a NaN is the largest.
            magnitudes = blocks[at].to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
            largest = tl.max(magnitudes, 1 - AXIS).to(tl.float32, bitcast=True)
            matrix = (share * len(blocks) + at) * SIZES.depth + _level(SIZES)
            tl.store(shares_ptr + matrix * size + lines, largest, lines < size)


@triton.jit
def _largest_kernel(
    x_ptr: tl.tensor,  # The one matrix, or an MLP's gate
    up_ptr: tl.tensor,
    d_product_ptr: tl.tensor,
    picks_ptr: tl.tensor,  # Which row of `x_ptr` each row is, or -1 for zeros
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    of_rows_ptr: tl.tensor,  # `[blocks across, matrices, rows]`
    of_columns_ptr: tl.tensor,  # `[blocks down, matrices, columns]`
    SIZES: tl.constexpr,
) -> None:
    """Stores the largest magnitude of each row and each column within a block."""
    sources, scales = (x_ptr, up_ptr, d_product_ptr, picks_ptr), (row_scales_ptr, column_scales_ptr)
    blocks = _own_blocks(sources, scales, tl.float32, SIZES)
    _store_largest(of_rows_ptr, blocks, 0, SIZES)
    _store_largest(of_columns_ptr, blocks, 1, SIZES)


@triton.jit
def _float8_bits(x: tl.tensor) -> tl.tensor:
    """Rounds magnitudes up to 256 to the nearest float8, and ties to an even one."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    # This keeps 3 of the 23 bits of the fraction, and moves the exponent's bias from 127 to 7.
    normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2**14, the last bit of a float32 is worth what that of a tiny float8 is.
    tiny = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True)
    code = tl.where(tl.abs(x) < 0.015625, tiny, normal)
    return (code & 0x7F | (bits >> 24) & 0x80).to(tl.uint8)


@triton.jit
def _store_rounded(
    outputs: tl.tuple,
    inverses_ptr: tl.tensor,
    blocks: tl.tuple,
    AXIS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Stores each block with a scale for each line along `AXIS`, which becomes the first axis."""
    size: tl.constexpr = SIZES.columns if AXIS else SIZES.rows
    length: tl.constexpr = SIZES.rows if AXIS else SIZES.columns
    lines, inner = _lines(AXIS, SIZES)[1], _lines(1 - AXIS, SIZES)[1]
    stacked = _level(SIZES) * size + lines
    for at in tl.static_range(len(blocks)):
        if outputs[at] is not None:
            inverses = tl.load(inverses_ptr + at * size + stacked, lines < size, 0.0)[:, None]
            scaled = (blocks[at].T if AXIS else blocks[at]).to(tl.float32) * inverses
            values = scaled.to(tl.float8e4nv) if SIZES.converts else _float8_bits(scaled)
            places = stacked.to(tl.int64)[:, None] * length + inner[None, :]
            tl.store(
                outputs[at] + places, values, (lines < size)[:, None] & (inner < length)[None, :]
            )


@triton.jit
def _round_kernel(
    x_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_product_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    of_rows_ptr: tl.tensor,  # The inverses of the new scales, `[matrices, rows]`
    of_columns_ptr: tl.tensor,
    rows_0: tl.tensor,
    rows_1: tl.tensor,
    rows_2: tl.tensor,
    columns_0: tl.tensor,  # Transposed: a float8 matmul reads each operand along its last axis.
    columns_1: tl.tensor,
    columns_2: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    sources, scales = (x_ptr, up_ptr, d_product_ptr, picks_ptr), (row_scales_ptr, column_scales_ptr)
    blocks = _own_blocks(sources, scales, x_ptr.dtype.element_ty, SIZES)
    if SIZES.converts and up_ptr is not None:
        # Triton then rounds two values at a time, and transposes them before they become bytes.
        blocks = [settled(each) for each in blocks]
    _store_rounded((rows_0, rows_1, rows_2), of_rows_ptr, blocks, 0, SIZES)
    _store_rounded((columns_0, columns_1, columns_2), of_columns_ptr, blocks, 1, SIZES)


def rounded(gpu: Gpu, x: jax.Array, wanted: Layouts, picks: jax.Array | None = None) -> Layouts:
    """As `float8.rounded`, for a matrix, or for each matrix of a stack."""
    return _both_passes(gpu, [x], (None, None, picks), [wanted], is_gelu=False)[0]


def rounded_gated(
    gpu: Gpu, gated: Gated, sources: Sequence[Product], wanted: list[Layouts]
) -> list[Layouts]:
    """As `float8.rounded_gated`."""
    sums, of_rows, of_columns = zip(*sources, strict=True)
    scales = jnp.stack(of_rows[::2]), jnp.stack(of_columns)
    return _both_passes(gpu, sums, (*scales, None), wanted, gated.is_gelu)


def _both_passes(
    gpu: Gpu, sources: Sequence[jax.Array], given: Any, wanted: list[Layouts], is_gelu: bool
) -> list[Layouts]:
    (*stack, rows, columns), count = sources[0].shape, len(wanted)
    shape, depth = (rows if given[2] is None else len(given[2]), columns), math.prod(stack)
    converts = gpu.capability >= _FIRST_TO_CONVERT and not gpu.interpreted

    def launch(kernel: Any, tile: Any) -> tuple[Launch, list[int]]:
        block = [interpreter_block(x, 32) for x in shape] if gpu.interpreted else tile[:2]
        grid, sizes = (
            [*map(triton.cdiv, shape, block)],
            Sizes._make((depth, *shape, *block, is_gelu, converts)),
        )
        return Launch(kernel, gpu, depth * grid[0] * grid[1], {"SIZES": sizes}, {}, tile[2]), grid

    inputs = dict.fromkeys(_SOURCES) | dict(zip(_SOURCES, sources, strict=False))
    inputs |= zip(("row_scales_ptr", "column_scales_ptr", "picks_ptr"), given, strict=True)
    first, (down, across) = launch(_largest_kernel, _TILES[len(sources)][0])
    by_rows, by_columns = map(any, zip(*wanted, strict=True))
    shares = {
        "of_rows_ptr": floats(across, count, *stack, shape[0], if_wanted=by_rows),
        "of_columns_ptr": floats(down, count, *stack, shape[1], if_wanted=by_columns),
    }
    # The first pass skips the rounding to the sources' dtype, which keeps the order of its values.
    bits = jnp.finfo(sources[0].dtype)
    narrow = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=bits.nmant)
    scales = {name: scales_for(narrow(each.max(0))) for name, each in first(inputs, shares).items()}
    inputs |= {name: 1 / scales[name] if name in scales else None for name in shares}

    held, outputs = DTYPE if converts else jnp.uint8, {}
    plain, transposed = (jax.ShapeDtypeStruct((*stack, *x), held) for x in (shape, shape[::-1]))
    for at, each in enumerate([*wanted, *[Layouts()] * (len(_SOURCES) - count)]):
        outputs[f"rows_{at}"] = plain if each.rows else None
        outputs[f"columns_{at}"] = transposed if each.columns else None
    found = launch(_round_kernel, _TILES[len(sources)][1])[0](inputs, outputs)

    def result(at: int, layout: str) -> Rounded | None:
        values = found.get(f"{layout}_{at}")
        return (
            None if values is None else Rounded(values.view(DTYPE), scales[f"of_{layout}_ptr"][at])
        )

    return [Layouts(result(at, "rows"), result(at, "columns")) for at in range(count)]
