"""Multiplies float8 operands. The matmul's epilogue applies their scales."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.linear.float8 import DTYPE, Rounded
from fusedjax.ops.matmul.kernel import load_matrices, matmul, store_by_pointer
from fusedjax.ops.matmul.tiling import Tiling

_FIRST_WITH_FLOAT8 = 89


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
