"""Rounds matrices to float8 in two passes: one finds the scales, and the other applies them.

A matrix is either stored, or worked out in both passes from an MLP's pre-activations. A stored one
may be one of a stack, or be gathered from the rows of another.
"""

import dataclasses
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


class _Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    steps: int = 1  # How many blocks of rows a program takes, in the first pass
    stages: int = 1


# By the number of sources, for each of the two passes
_TILES = {
    1: (_Tile(128, 128, 8), _Tile(128, 128, 8)),
    2: (_Tile(8, 512, 4), _Tile(8, 512, 4)),
    3: (_Tile(8, 256, 4, steps=16, stages=3), _Tile(128, 64, 8)),
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Those of any stack, of each matrix, and of the blocks that a program takes."""

    depth: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    steps: int
    stages: int
    is_gelu: bool
    converts: bool

    @property
    def down(self) -> int:
        return -(-self.rows // (self.block_rows * self.steps))

    @property
    def across(self) -> int:
        return -(-self.columns // self.block_columns)


@triton.jit
def _place(SIZES: tl.constexpr) -> tl.tuple:
    """Returns a program's row and column in the grid, and then which matrix of a stack it takes."""
    line = tl.program_id(0) // SIZES.across
    level = line // SIZES.down if SIZES.depth > 1 else tl.full((), 0, tl.int32)
    return line - level * SIZES.down, tl.program_id(0) % SIZES.across, level


@triton.jit
def _lines(place: tl.tuple, AXIS: tl.constexpr, SIZES: tl.constexpr) -> tl.tensor:
    """Returns a block's rows, or its columns."""
    block: tl.constexpr = SIZES.block_columns if AXIS else SIZES.block_rows
    return place[AXIS] * block + tl.arange(0, block)


@triton.jit
def _load(
    sources: tl.tuple, AT: tl.constexpr, scales: tl.tuple, place: tl.tuple, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns a block of one source, times any scales that its matmul left out."""
    rows, columns = _lines(place, 0, SIZES), _lines(place, 1, SIZES)
    if sources[3] is None:
        block = load_block(
            sources[AT] + place[2].to(tl.int64) * SIZES.rows * SIZES.columns,
            place[0] * SIZES.block_rows, place[1] * SIZES.block_columns,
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
def _blocks(
    sources: tl.tuple, scales: tl.tuple, place: tl.tuple, DTYPE: tl.constexpr, SIZES: tl.constexpr
) -> tl.tuple:
    """Returns a block of each matrix."""
    x = _load(sources, 0, scales, place, SIZES)
    if sources[1] is None:
        blocks = (x,)
    else:
        up = _load(sources, 1, scales, place, SIZES)
        d_product = None if sources[2] is None else _load(sources, 2, scales, place, SIZES)
        blocks = product_and_gradients(x, up, d_product, DTYPE, SIZES.is_gelu)
    return blocks


@triton.jit
def _store_largest(
    shares_ptr: tl.tensor,
    magnitudes: tl.tuple,
    place: tl.tuple,
    AXIS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    if shares_ptr is not None:
        size: tl.constexpr = SIZES.columns if AXIS else SIZES.rows
        lines, share = _lines(place, AXIS, SIZES), place[1 - AXIS].to(tl.int64)
        for at in tl.static_range(len(magnitudes)):
            largest = tl.max(magnitudes[at], 1 - AXIS).to(tl.float32, bitcast=True)
            matrix = (share * len(magnitudes) + at) * SIZES.depth + place[2]
            tl.store(shares_ptr + matrix * size + lines, largest, lines < size)


@triton.jit
def _magnitudes(
    sources: tl.tuple, scales: tl.tuple, rows_ptr: tl.tensor, place: tl.tuple, SIZES: tl.constexpr
) -> tl.tuple:
    """Returns those of a block of each matrix, and stores each row's largest."""
    blocks = _blocks(sources, scales, place, tl.float32, SIZES)
    # As integers, magnitudes keep their order, and a NaN is the largest.
    found = [each.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF for each in blocks]
    _store_largest(rows_ptr, found, place, 0, SIZES)
    return found


@triton.jit
def _larger(firsts: tl.tuple, seconds: tl.tuple) -> tl.tuple:
    found: tl.tuple = ()
    for at in tl.static_range(len(firsts)):
        found += (tl.maximum(firsts[at], seconds[at]),)
    return found


@triton.jit
def _largest_kernel(
    x_ptr: tl.tensor,  # The one matrix, or an MLP's gate
    up_ptr: tl.tensor,
    d_product_ptr: tl.tensor,
    picks_ptr: tl.tensor,  # Which row of `x_ptr` each row is, or -1 for zeros
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    of_rows_ptr: tl.tensor,  # `[programs across, matrices, rows]`
    of_columns_ptr: tl.tensor,  # `[programs down, matrices, columns]`
    SIZES: tl.constexpr,
) -> None:
    """Stores the largest magnitude of each row and each column within a program's blocks."""
    sources, scales = (x_ptr, up_ptr, d_product_ptr, picks_ptr), (row_scales_ptr, column_scales_ptr)
    place = _place(SIZES)
    first = place[0] * SIZES.steps
    largest = _magnitudes(sources, scales, of_rows_ptr, (first, place[1], place[2]), SIZES)
    if SIZES.steps > 1:
        # A column lies across the warps, so it is reduced only once, after the last block.
        end = tl.minimum(first + SIZES.steps, tl.cdiv(SIZES.rows, SIZES.block_rows))
        for down in tl.range(first + 1, end, num_stages=SIZES.stages):
            found = _magnitudes(sources, scales, of_rows_ptr, (down, place[1], place[2]), SIZES)
            largest = _larger(largest, found)
    _store_largest(of_columns_ptr, largest, place, 1, SIZES)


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
    place: tl.tuple,
    AXIS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Stores each block with a scale for each line along `AXIS`, which becomes the first axis."""
    size: tl.constexpr = SIZES.columns if AXIS else SIZES.rows
    length: tl.constexpr = SIZES.rows if AXIS else SIZES.columns
    lines, inner = _lines(place, AXIS, SIZES), _lines(place, 1 - AXIS, SIZES)
    stacked = place[2] * size + lines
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
    place = _place(SIZES)
    blocks = _blocks(sources, scales, place, x_ptr.dtype.element_ty, SIZES)
    if SIZES.converts and up_ptr is not None:
        # Triton then rounds two values at a time, and transposes them before they become bytes.
        blocks = [settled(each) for each in blocks]
    _store_rounded((rows_0, rows_1, rows_2), of_rows_ptr, blocks, place, 0, SIZES)
    _store_rounded((columns_0, columns_1, columns_2), of_columns_ptr, blocks, place, 1, SIZES)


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

    def launch(kernel: Any, tile: _Tile) -> tuple[Launch, Sizes]:
        if gpu.interpreted:
            block_rows, block_columns = (interpreter_block(each, 32) for each in shape)
            tile = _Tile(block_rows, block_columns, tile.warps, min(tile.steps, 2))
        sizes = Sizes(depth, *shape, *tile[:2], tile.steps, tile.stages, is_gelu, converts)
        programs = depth * sizes.down * sizes.across
        return Launch(kernel, gpu, programs, {"SIZES": sizes}, {}, tile.warps), sizes

    inputs = dict.fromkeys(_SOURCES) | dict(zip(_SOURCES, sources, strict=False))
    inputs |= zip(("row_scales_ptr", "column_scales_ptr", "picks_ptr"), given, strict=True)
    first, sizes = launch(_largest_kernel, _TILES[len(sources)][0])
    by_rows, by_columns = map(any, zip(*wanted, strict=True))
    shares = {
        "of_rows_ptr": floats(sizes.across, count, *stack, shape[0], if_wanted=by_rows),
        "of_columns_ptr": floats(sizes.down, count, *stack, shape[1], if_wanted=by_columns),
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
