"""A matmul for few rows, cut finely enough that every multiprocessor reads weights.

A launch costs about as much as a small projection does, so the adapters' two products, the bias
and a gate's activation all run in it.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import load_wide, silu_and_slope, zero_tile
from fusedjax.ops.linear import few_rows, kernel_nf4, nf4
from fusedjax.ops.linear.few_rows import Parts, SideBySide
from fusedjax.ops.matmul.kernel import load_block
from fusedjax.ops.matmul.tiling import dot_precision

_MOST_RANK = 64
# The shared memory that loads in flight may take
_PIPELINE_KIB = {80: 140, 90: 200, 100: 200}


class Tile(NamedTuple):
    """What one program multiplies at a time. `splits` programs share the inner axis."""

    rows: int
    columns: int
    inner: int
    splits: int
    num_warps: int
    num_stages: int
    has_descriptors: bool = False


class Sizes(NamedTuple):
    """The shapes of a launch.

    Attributes:
        stacked: The rows of the weights. Experts' matrices lie one below another.
        width: The result's columns, which with a gate are half of the weights'.
        share: How much of the inner axis a program takes.
        windows: From each of these columns on, the ranks start this much later.
        lookup: The PTX that unpacks 4-bit weights, if the card and the dtype have any.
    """

    rows: int
    inner: int
    columns: int
    rank: int
    stacked: int
    width: int
    block_rows: int
    block_columns: int
    block_inner: int
    block_rank: int
    share: int
    stages: int
    windows: tuple[tuple[int, int], ...]
    has_descriptors: bool
    precision: str
    lookup: str


@triton.jit
def _add_step(
    total: tl.tensor, left: tl.tensor, source: tl.tuple, corner: tl.tuple, SIZES: tl.constexpr
) -> tl.tensor:
    _, weights, scales_ptr = source
    if scales_ptr is None:
        right = load_block(
            weights, corner[3], corner[1], SIZES.stacked, SIZES.columns,
            SIZES.block_inner, SIZES.block_columns, SIZES.has_descriptors,
        )  # fmt: skip
        total = tl.dot(left, right, total, input_precision=SIZES.precision)
    else:
        total = kernel_nf4.add_block(total, source, corner, SIZES)
    return total


@triton.jit
def _finish(
    total: tl.tensor, low: tl.tensor, source: tl.tuple, corner: tl.tuple, SIZES: tl.constexpr
) -> tl.tensor:
    """Adds the adapter's second product, and in the first split the bias."""
    lora_b_ptr, bias_ptr = source
    first_rank, first_column, split = corner
    if lora_b_ptr is not None:
        factor = load_block(
            lora_b_ptr, first_rank, first_column, SIZES.rank, SIZES.columns,
            SIZES.block_rank, SIZES.block_columns, False,
        )  # fmt: skip
        total = tl.dot(low.to(factor.dtype), factor, total, input_precision=SIZES.precision)
    if bias_ptr is not None:
        columns = first_column + tl.arange(0, SIZES.block_columns)[None, :]
        total += load_wide(bias_ptr + columns, columns < tl.where(split == 0, SIZES.columns, 0))
    return total


@triton.jit
def _few_rows_kernel(
    x: tl.tensor,
    weights: tl.tensor,  # Or their codes
    scales_ptr: tl.tensor,
    lora_a_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    experts_ptr: tl.tensor,  # Each tile of rows' matrix, or -1
    output_ptr: tl.tensor,  # [splits, rows, width]
    SIZES: tl.constexpr,
) -> None:
    IS_GATED: tl.constexpr = SIZES.width != SIZES.columns
    ROW_TILES: tl.constexpr = (SIZES.rows - 1) // SIZES.block_rows + 1
    COLUMN_TILES: tl.constexpr = (SIZES.width - 1) // SIZES.block_columns + 1
    row_tile, rest = tl.program_id(0) % ROW_TILES, tl.program_id(0) // ROW_TILES
    split, first_column = rest // COLUMN_TILES, rest % COLUMN_TILES * SIZES.block_columns
    first_row, matrix, first_rank = row_tile * SIZES.block_rows, 0 * split, 0 * split
    end = tl.minimum((split + 1) * SIZES.share, SIZES.inner)
    if experts_ptr is not None:
        matrix = tl.load(experts_ptr + row_tile)
        end, matrix = tl.where(matrix < 0, 0, end), tl.maximum(matrix, 0)
    for index in tl.static_range(len(SIZES.windows)):
        first_rank += tl.where(first_column >= SIZES.windows[index][0], SIZES.windows[index][1], 0)

    total = zero_tile(SIZES.block_rows, SIZES.block_columns)
    up, low = total, zero_tile(SIZES.block_rows, SIZES.block_rank)
    source = x, weights, scales_ptr
    first_step, steps = split * SIZES.share // SIZES.block_inner, tl.cdiv(end, SIZES.block_inner)
    # Named here, the stages hold the scales too, and not only what a dot reads.
    for step in tl.range(first_step, steps, num_stages=SIZES.stages):
        first_inner = step * SIZES.block_inner
        below = matrix * SIZES.inner + first_inner
        left = load_block(
            x, first_row, first_inner, SIZES.rows, SIZES.inner,
            SIZES.block_rows, SIZES.block_inner, SIZES.has_descriptors,
        )  # fmt: skip
        total = _add_step(total, left, source, (first_row, first_column, first_inner, below), SIZES)
        if IS_GATED:
            corner = first_row, SIZES.width + first_column, first_inner, below
            up = _add_step(up, left, source, corner, SIZES)
        if lora_a_ptr is not None:
            factor = load_block(
                lora_a_ptr, first_inner, first_rank, SIZES.inner, SIZES.rank,
                SIZES.block_inner, SIZES.block_rank, False,
            )  # fmt: skip
            low = tl.dot(left, factor, low, input_precision=SIZES.precision)

    total = _finish(total, low, (lora_b_ptr, bias_ptr), (first_rank, first_column, split), SIZES)
    if IS_GATED:
        at = first_rank, SIZES.width + first_column, split
        total = silu_and_slope(total)[0] * _finish(up, low, (lora_b_ptr, bias_ptr), at, SIZES)
    rows = first_row + tl.arange(0, SIZES.block_rows)[:, None]
    columns = first_column + tl.arange(0, SIZES.block_columns)[None, :]
    pointers = output_ptr + (split * SIZES.rows + rows).to(tl.int64) * SIZES.width + columns
    is_inside = (rows < SIZES.rows) & (columns < SIZES.width)
    tl.store(pointers, total.to(output_ptr.dtype.element_ty), mask=is_inside)


def project(
    gpu: Gpu, parts: Parts, x: jax.Array, arrays: SideBySide, experts: jax.Array | None = None
) -> jax.Array:
    """As `few_rows.project`. Given `experts`, each share of the rows has a matrix of a stack."""
    kernel, lora_a, lora_b, bias = arrays
    is_packed, (inner, columns) = isinstance(kernel, nf4.NF4), kernel.shape[-2:]
    width = columns // (1 + parts.is_gated)
    tile = _tile(gpu, x.dtype, (len(x), inner, width), parts.is_gated, is_packed)
    if experts is not None:
        tile = tile._replace(rows=len(x) // len(experts), splits=1)
    windows, block_rank = _windows(parts, tile.columns)
    # Beside 4-bit weights, an adapter as wide as the tile would make ptxas serialise the matmuls.
    is_too_wide = block_rank > _MOST_RANK // (1 + is_packed)
    if parts.is_gated and (width % tile.columns or tile.splits > 1 or is_too_wide):
        return few_rows.gated(project(gpu, parts._replace(is_gated=False), x, arrays, experts))
    if is_too_wide:
        plain = Parts(parts.columns, (0,) * len(parts.ranks))
        return project(gpu, plain, x, SideBySide(kernel, bias=bias)) + x @ lora_a @ lora_b
    if lora_a is not None and (spare := -lora_a.shape[-1] % block_rank):
        lora_a = jnp.pad(lora_a, ((0, 0), (0, spare)))
        lora_b = jnp.pad(lora_b, ((0, spare), (0, 0)))

    read = (1 + parts.is_gated) * tile.columns // (4 if is_packed else 1) + tile.rows
    tile = _fitted(gpu, tile, x.dtype.itemsize * (read + block_rank * (lora_a is not None)))
    share = triton.cdiv(inner, tile.splits * tile.inner) * tile.inner
    splits, matrices = triton.cdiv(inner, share), 1 if experts is None else kernel.shape[0]
    has_lookup = is_packed and not gpu.interpreted and x.dtype.itemsize == 2
    has_descriptors = tile.has_descriptors and gpu.has_descriptors and not inner % 8 + columns % 8
    sizes = Sizes(
        *(len(x), inner, columns, 0 if lora_a is None else lora_a.shape[-1]),
        *(matrices * inner, width, tile.rows, tile.columns, tile.inner),
        *(block_rank, share, tile.num_stages, windows),
        *(has_descriptors, dot_precision(gpu, x.dtype)),
        kernel_nf4.lookup_program(x.dtype) if has_lookup else "",
    )
    blocks = {"x": (tile.rows, tile.inner), "weights": (tile.inner, tile.columns)}
    programs = triton.cdiv(len(x), tile.rows) * triton.cdiv(width, tile.columns) * splits
    options = blocks if has_descriptors else {}, tile.num_warps, tile.num_stages
    weights, scales = (kernel.codes, kernel.scales) if is_packed else (kernel, None)
    inputs: dict[str, Any] = {"x": x, "weights": weights, "scales_ptr": scales, "bias_ptr": bias}
    inputs |= {"lora_a_ptr": lora_a, "lora_b_ptr": lora_b, "experts_ptr": experts}
    output = jax.ShapeDtypeStruct((splits, len(x), width), x.dtype if splits == 1 else jnp.float32)
    launch = Launch(_few_rows_kernel, gpu, programs, {"SIZES": sizes}, *options)
    first, *rest = launch(inputs, {"output_ptr": output})["output_ptr"]
    # Slices, since XLA fuses their sum into what reads it, as it does not a reduction.
    return sum(rest, first).astype(x.dtype)


def _fitted(gpu: Gpu, tile: Tile, bytes_a_line: int) -> Tile:
    """Returns the tile with as many stages as fit, and shorter steps if those would be few."""
    lines = 1024 * _PIPELINE_KIB.get(gpu.capability, 80) // bytes_a_line
    inner = tile.inner if lines // tile.inner >= 3 else min(tile.inner, nf4.BLOCK)
    return tile._replace(inner=inner, num_stages=max(1, min(tile.num_stages, lines // inner)))


def _windows(parts: Parts, block_columns: int) -> tuple[tuple[tuple[int, int], ...], int]:
    """Returns where a tile's ranks start, and how many it takes: only its own part's, if it can."""
    ranks = [end - start for start, end in itertools.pairwise(parts.ranks)]
    is_even = len(set(ranks)) == 1 and ranks[0].bit_count() == 1
    if parts.is_gated or not is_even or any(each % block_columns for each in parts.columns[:-1]):
        return (), max(few_rows.RANK_STEP, triton.next_power_of_2(parts.ranks[-1]))
    return tuple(zip(parts.columns[1:-1], ranks, strict=False)), ranks[0]


def _tile(
    gpu: Gpu, dtype: Any, shape: tuple[int, int, int], is_gated: bool, is_packed: bool
) -> Tile:
    rows, inner, width = shape
    height = min(128, max(16, triton.next_power_of_2(rows)))
    if gpu.interpreted:
        return Tile(height, 64, 64, 1 if is_gated else 2, 4, 1, not is_packed)
    if dtype == jnp.float32 or gpu.capability < 80:
        return Tile(16, 32, 64, 1, 4, 1)
    programs = gpu.multiprocessors
    if is_packed:  # Unpacking bounds the time, and many small programs hide its waits.
        warps, stages, at_once = {16: (1, 3, 14), 32: (2, 4, 8)}.get(height, (4, 4, 3))
        tile = Tile(min(height, 64), 64, nf4.BLOCK, 1, warps, stages)
        programs *= at_once
    elif height < 64:
        tile = (
            Tile(height, 128, 64, 1, 4, 4)
            if width >= 96 * programs
            else Tile(height, 64, 128, 1, 4, 4)
        )
    else:
        tile = Tile(64, 64, 128 if gpu.capability == 90 else 64, 1, 4, 5, True)
        if gpu.capability == 90 and triton.cdiv(width, 64) * triton.cdiv(rows, 64) > programs:
            tile = tile._replace(rows=height, num_warps=height // 16)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(width, tile.columns)
    most = 1 if is_gated and not is_packed else min(16, max(1, inner // 256))
    return tile._replace(splits=min(most, max(1, programs // tiles)))
