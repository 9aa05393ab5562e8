"""Rounds matrices to float8 in two passes: one finds the scales, and the other applies them.

A matrix is either stored, or worked out in both passes from an MLP's pre-activations.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import floats
from fusedjax.ops.gated.kernel import product_and_gradients
from fusedjax.ops.linear.float8 import DTYPE, Layouts, Rounded, scales_for
from fusedjax.ops.matmul.kernel import load_block

_MOST_MATRICES = 3
# By the number of inputs: a block's rows and columns, and the warps
_TILES = {1: (128, 128, 8), 2: (64, 128, 8), 3: (64, 128, 8)}


class Sizes(NamedTuple):
    """Those of each matrix, and of the block that a program takes."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    is_gelu: bool


@triton.jit
def _load(matrix_ptr: tl.tensor, place: tl.tuple, SIZES: tl.constexpr) -> tl.tensor:
    return load_block(
        matrix_ptr, place[0] * SIZES.block_rows, place[1] * SIZES.block_columns,
        SIZES.rows, SIZES.columns, SIZES.block_rows, SIZES.block_columns, False,
    )  # fmt: skip


@triton.jit
def _own_blocks(sources: tl.tuple, SIZES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a program's block of each matrix, its place in the grid, its rows and columns."""
    x_ptr, up_ptr, d_product_ptr = sources
    across: tl.constexpr = (SIZES.columns + SIZES.block_columns - 1) // SIZES.block_columns
    place = tl.program_id(0) // across, tl.program_id(0) % across
    x = _load(x_ptr, place, SIZES)
    if up_ptr is None:
        blocks = (x,)
    else:
        d_product = None if d_product_ptr is None else _load(d_product_ptr, place, SIZES)
        blocks = product_and_gradients(x, _load(up_ptr, place, SIZES), d_product, SIZES.is_gelu)
    rows = place[0] * SIZES.block_rows + tl.arange(0, SIZES.block_rows)
    return blocks, place, rows, place[1] * SIZES.block_columns + tl.arange(0, SIZES.block_columns)


@triton.jit
def _store_largest(
    shares_ptr: tl.tensor, x: tl.tensor, line: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> None:
    # As integers, magnitudes keep their order, and a NaN is the largest.
    largest = tl.max(x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    places = line.to(tl.int64) * ROWS + rows
    tl.store(shares_ptr + places, largest.to(tl.float32, bitcast=True), rows < ROWS)


@triton.jit
def _largest_kernel(
    x_ptr: tl.tensor,  # The one matrix, or an MLP's gate
    up_ptr: tl.tensor,
    d_product_ptr: tl.tensor,
    of_rows_ptr: tl.tensor,  # `[blocks across, matrices, rows]`
    of_columns_ptr: tl.tensor,  # `[blocks down, matrices, columns]`
    SIZES: tl.constexpr,
) -> None:
    """Stores the largest magnitude of each row and each column within a block."""
    blocks, place, rows, columns = _own_blocks((x_ptr, up_ptr, d_product_ptr), SIZES)
    for at in tl.static_range(len(blocks)):
        if of_rows_ptr is not None:
            _store_largest(of_rows_ptr, blocks[at], place[1] * len(blocks) + at, rows, SIZES.rows)
        if of_columns_ptr is not None:
            line = place[0] * len(blocks) + at
            _store_largest(of_columns_ptr, blocks[at].T, line, columns, SIZES.columns)


@triton.jit
def _store_rounded(
    values_ptr: tl.tensor,
    inverses_ptr: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    inverses = tl.load(inverses_ptr + rows, rows < ROWS, 0.0)[:, None]
    values = (x.to(tl.float32) * inverses).to(tl.float8e4nv)
    places = rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :]
    tl.store(values_ptr + places, values, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :])


@triton.jit
def _round_kernel(
    x_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_product_ptr: tl.tensor,
    of_rows_ptr: tl.tensor,  # The inverses of the scales, `[matrices, rows]`
    of_columns_ptr: tl.tensor,
    values_0: tl.tensor,
    values_1: tl.tensor,
    values_2: tl.tensor,
    transposed_0: tl.tensor,  # A float8 matmul reads both operands along their inner axes.
    transposed_1: tl.tensor,
    transposed_2: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    blocks, _, rows, columns = _own_blocks((x_ptr, up_ptr, d_product_ptr), SIZES)
    values, transposed = (values_0, values_1, values_2), (transposed_0, transposed_1, transposed_2)
    for at in tl.static_range(len(blocks)):
        if values[at] is not None:
            _store_rounded(
                values[at], of_rows_ptr + at * SIZES.rows, blocks[at],
                rows, columns, SIZES.rows, SIZES.columns,
            )  # fmt: skip
        if transposed[at] is not None:
            _store_rounded(
                transposed[at], of_columns_ptr + at * SIZES.columns, blocks[at].T,
                columns, rows, SIZES.columns, SIZES.rows,
            )  # fmt: skip


def rounded(
    gpu: Gpu, sources: Sequence[jax.Array], wanted: Sequence[Layouts], is_gelu: bool = False
) -> list[Layouts]:
    """As `float8.rounded` for one source, and as `float8.rounded_gated` for two or three."""
    (rows, columns), count = sources[0].shape, len(wanted)
    *block, warps = _TILES[len(sources)]
    if gpu.interpreted:
        block = [interpreter_block(rows, 32), interpreter_block(columns, 32)]
    down, across = triton.cdiv(rows, block[0]), triton.cdiv(columns, block[1])
    sizes = Sizes(rows, columns, block[0], block[1], is_gelu)
    options: Any = gpu, down * across, {"SIZES": sizes}, {}, warps
    inputs = dict(zip(("x_ptr", "up_ptr", "d_product_ptr"), (*sources, None, None), strict=False))
    shares = {
        "of_rows_ptr": floats(across, count, rows, if_wanted=any(x.rows for x in wanted)),
        "of_columns_ptr": floats(down, count, columns, if_wanted=any(x.columns for x in wanted)),
    }
    found = Launch(_largest_kernel, *options)(inputs, shares)
    scales = {name: scales_for(each.max(0)) for name, each in found.items()}
    inverses = {name: 1 / scales[name] if name in scales else None for name in shares}
    outputs = {}
    for at, each in enumerate([*wanted, *[Layouts()] * (_MOST_MATRICES - count)]):
        outputs[f"values_{at}"] = _float8s(rows, columns) if each.rows else None
        outputs[f"transposed_{at}"] = _float8s(columns, rows) if each.columns else None
    found = Launch(_round_kernel, *options)(inputs | inverses, outputs)

    def result(values: str, axis: str, at: int) -> Rounded | None:
        name = f"{values}_{at}"
        return Rounded(found[name], scales[axis][at]) if name in found else None

    return [
        Layouts(result("values", "of_rows_ptr", at), result("transposed", "of_columns_ptr", at))
        for at in range(count)
    ]


def _float8s(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, DTYPE)
