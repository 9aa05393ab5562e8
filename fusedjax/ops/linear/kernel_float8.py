"""Rounds operands to float8, and multiplies them. The matmul's epilogue applies their scales."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import floats
from fusedjax.ops.linear.float8 import DTYPE, Rounded, scales_for
from fusedjax.ops.matmul.kernel import load_block, load_matrices, matmul, store_by_pointer
from fusedjax.ops.matmul.tiling import Tiling

_FIRST_WITH_FLOAT8 = 89
_BLOCK, _WARPS = 128, 8


class Sizes(NamedTuple):
    """Those of a matrix, and of the square block that a program takes."""

    rows: int
    columns: int
    block: int


@triton.jit
def _own_block(x_ptr: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a program's block in float32, its place among the blocks, its rows and columns."""
    across: tl.constexpr = (SIZES.columns + SIZES.block - 1) // SIZES.block
    down, along = tl.program_id(0) // across, tl.program_id(0) % across
    first_row, first_column = down * SIZES.block, along * SIZES.block
    x = load_block(
        x_ptr, first_row, first_column, SIZES.rows, SIZES.columns, SIZES.block, SIZES.block, False
    )
    lines = tl.arange(0, SIZES.block)
    return x.to(tl.float32), down, along, first_row + lines, first_column + lines


@triton.jit
def _largest_kernel(
    x_ptr: tl.tensor, of_rows_ptr: tl.tensor, of_columns_ptr: tl.tensor, SIZES: tl.constexpr
) -> None:
    """Stores the largest magnitude of each row and each column within a block."""
    x, down, along, rows, columns = _own_block(x_ptr, SIZES)
    # As integers, magnitudes keep their order, and a NaN is the largest.
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if of_rows_ptr is not None:
        largest = tl.max(magnitudes, 1).to(tl.float32, bitcast=True)
        tl.store(of_rows_ptr + along.to(tl.int64) * SIZES.rows + rows, largest, rows < SIZES.rows)
    if of_columns_ptr is not None:
        largest = tl.max(magnitudes, 0).to(tl.float32, bitcast=True)
        places = down.to(tl.int64) * SIZES.columns + columns
        tl.store(of_columns_ptr + places, largest, columns < SIZES.columns)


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
    values = (x * tl.load(inverses_ptr + rows, rows < ROWS, 0.0)[:, None]).to(tl.float8e4nv)
    places = rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :]
    tl.store(values_ptr + places, values, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :])


@triton.jit
def _round_kernel(
    x_ptr: tl.tensor,
    row_inverses_ptr: tl.tensor,  # Of the scales
    column_inverses_ptr: tl.tensor,
    values_ptr: tl.tensor,
    transposed_ptr: tl.tensor,  # A float8 matmul reads both operands along their inner axes.
    SIZES: tl.constexpr,
) -> None:
    x, _, _, rows, columns = _own_block(x_ptr, SIZES)
    if values_ptr is not None:
        _store_rounded(values_ptr, row_inverses_ptr, x, rows, columns, SIZES.rows, SIZES.columns)
    if transposed_ptr is not None:
        _store_rounded(
            transposed_ptr, column_inverses_ptr, x.T, columns, rows, SIZES.columns, SIZES.rows
        )


@triton.jit
def _store_scaled(
    sums: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    row_scales_ptr, column_scales_ptr, output_ptr = arguments
    first_column = column_tile * TILING.block_columns
    rows = first_row + tl.arange(0, TILING.block_rows)
    columns = first_column + tl.arange(0, TILING.block_columns)
    row_scales = tl.load(row_scales_ptr + rows, rows < TILING.rows)[:, None]
    scales = row_scales * tl.load(column_scales_ptr + columns, columns < TILING.columns)[None, :]
    store_by_pointer(output_ptr, sums * scales, first_row, first_column, TILING)


@triton.jit
def _float8_product_kernel(
    left: tl.tensor,
    right: tl.tensor,
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    output_ptr: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    matmul(
        load_matrices, (left, right),
        _store_scaled, (row_scales_ptr, column_scales_ptr, output_ptr), TILING.tiles, TILING,
    )  # fmt: skip


def rounded(gpu: Gpu, x: jax.Array, by_rows: bool, by_columns: bool) -> Any:
    """As `float8.rounded`, for a matrix. Both results share each of the two passes over it."""
    block = interpreter_block(max(x.shape), 32) if gpu.interpreted else _BLOCK
    (rows, columns), (down, across) = x.shape, (triton.cdiv(each, block) for each in x.shape)
    options: Any = gpu, down * across, {"SIZES": Sizes(rows, columns, block)}, {}, _WARPS
    shares = {
        "of_rows_ptr": floats(across, rows, if_wanted=by_rows),
        "of_columns_ptr": floats(down, columns, if_wanted=by_columns),
    }
    found = Launch(_largest_kernel, *options)({"x_ptr": x}, shares)
    scales = [scales_for(found[name].max(0)) if name in found else None for name in shares]
    inverses = [None if each is None else 1 / each for each in scales]
    outputs = {
        "values_ptr": jax.ShapeDtypeStruct(x.shape, DTYPE) if by_rows else None,
        "transposed_ptr": jax.ShapeDtypeStruct(x.shape[::-1], DTYPE) if by_columns else None,
    }
    found = Launch(_round_kernel, *options)(
        {"x_ptr": x, "row_inverses_ptr": inverses[0], "column_inverses_ptr": inverses[1]}, outputs
    )
    return [
        None if each is None else Rounded(found[name], each)
        for name, each in zip(outputs, scales, strict=True)
    ]


def product(gpu: Gpu, left: Rounded, right: Rounded, dtype: DTypeLike) -> jax.Array:
    """As `float8.product`, for matrices."""
    # float16 holds every value of float8.
    held = DTYPE if gpu.capability >= _FIRST_WITH_FLOAT8 else jnp.dtype(jnp.float16)
    # Rows that do not start on multiples of 16 bytes would be loaded a byte at a time.
    spare = (0, 0), (0, -left.values.shape[1] % 16)
    first, second = (jnp.pad(each.values.astype(held), spare) for each in (left, right))
    (rows, inner), columns = first.shape, len(second)
    tiling = Tiling.of(gpu, held, (rows, inner, columns), is_transposed=True)
    inputs = {"left": first, "right": second}
    inputs |= {"row_scales_ptr": left.scales, "column_scales_ptr": right.scales}
    output = jax.ShapeDtypeStruct((rows, columns), dtype)
    launch = tiling.launch(_float8_product_kernel, gpu, "left", "right")
    return launch(inputs, {"output_ptr": output})["output_ptr"]
