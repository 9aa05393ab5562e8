"""The one tiled matmul. A kernel gives it a way to load the operands, and an epilogue."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    LOAD: tl.constexpr,
    operands: tl.tuple,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    tiles: tl.tensor,
    TILING: tl.constexpr,
    BEGIN: tl.constexpr = None,
) -> None:
    """Works out this program's share of the first `tiles` tiles.

    `LOAD(operands, first_row, first_column, first_inner, TILING)` returns a block of each operand.
    `EPILOGUE(product, first_row, column_tile, arguments, TILING)` gets each tile in float32.
    With `TILING.is_paired`, the right operand is a pair of blocks, and the product a pair of tiles.

    `BEGIN(operands, first_row, TILING)` returns what a tile's loads share, and then the range of
    its inner axis. `LOAD` then gets that first result too, as `(operands, shared)`.
    """
    for tile in tl.range(tl.program_id(0), tiles, TILING.programs, flatten=TILING.is_flattened):
        row_tile, column_tile = _locate(tile, TILING)
        first_row, first_column = row_tile * TILING.block_rows, column_tile * TILING.block_columns
        product = tl.full((TILING.block_rows, TILING.block_columns), 0.0, tl.float32)
        second, shared, start, end = product, 0, 0, TILING.inner
        if BEGIN is not None:
            shared, start, end = BEGIN(operands, first_row, TILING)
        for first_inner in range(start, end, TILING.block_inner):
            if BEGIN is None:
                left, right = LOAD(operands, first_row, first_column, first_inner, TILING)
            else:
                left, right = LOAD((operands, shared), first_row, first_column, first_inner, TILING)
            if TILING.is_paired:
                product = _add_product(product, left, right[0], TILING)
                second = _add_product(second, left, right[1], TILING)
            else:
                product = _add_product(product, left, right, TILING)
        if TILING.is_paired:
            EPILOGUE((product, second), first_row, column_tile, arguments, TILING)
        else:
            EPILOGUE(product, first_row, column_tile, arguments, TILING)


@triton.jit
def _add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """A sum of float8 products keeps only about 14 bits, so each block's is added in float32."""
    if not left.dtype.is_fp8():
        total = tl.dot(left, right, total, input_precision=TILING.precision)
    elif TILING.is_persistent and TILING.block_inner == 128 and TILING.inner % 16 == 0:
        total = tl.dot(left, right, total, max_num_imprecise_acc=TILING.block_inner)
    else:
        # Only Hopper heeds that option, and ptxas may serialise the form above at other sizes.
        # Here the option keeps Triton from merging the two steps.
        total += tl.dot(left, right, max_num_imprecise_acc=TILING.block_inner)
    return total


@triton.jit
def _locate(tile: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's row and column in the grid of tiles."""
    group = tile // (TILING.group_rows * TILING.column_tiles)
    within = tile % (TILING.group_rows * TILING.column_tiles)
    height = tl.minimum(TILING.row_tiles - group * TILING.group_rows, TILING.group_rows)
    # Loads are prefetched for the tile after the last too. Dividing by 0 for it would leave their
    # masks undefined.
    height = tl.maximum(height, 1)
    return group * TILING.group_rows + within % height, within // height


@triton.jit
def load_block(
    matrix: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    IS_DESCRIPTOR: tl.constexpr,
) -> tl.tensor:
    """Returns a block of a matrix, with zeros past its edges."""
    if IS_DESCRIPTOR:
        block = matrix.load([first_row, first_column])
    else:
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        pointers = matrix + rows.to(tl.int64) * COLUMNS + columns
        if ROWS % BLOCK_ROWS == 0 and COLUMNS % BLOCK_COLUMNS == 0:
            block = tl.load(pointers)
        else:
            block = tl.load(pointers, mask=(rows < ROWS) & (columns < COLUMNS), other=0.0)
    return block


@triton.jit
def load_matrices(
    operands: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    first_inner: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The loader for two plain matrices."""
    left = load_block(
        operands[0], first_row, first_inner, TILING.rows, TILING.inner,
        TILING.block_rows, TILING.block_inner, TILING.has_descriptors,
    )  # fmt: skip
    if TILING.is_transposed:
        right = load_block(
            operands[1], first_column, first_inner, TILING.columns, TILING.inner,
            TILING.block_columns, TILING.block_inner, TILING.has_descriptors,
        ).T  # fmt: skip
    else:
        right = load_block(
            operands[1], first_inner, first_column, TILING.inner, TILING.columns,
            TILING.block_inner, TILING.block_columns, TILING.has_descriptors,
        )  # fmt: skip
    return left, right


@triton.jit
def store(
    output: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Writes one tile of a `[rows, columns]` matrix."""
    if TILING.has_descriptors:
        output.store([first_row, first_column], values.to(output.dtype))
    else:
        store_by_pointer(output, values, first_row, first_column, TILING)


@triton.jit
def store_by_pointer(
    output_ptr: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """As `store`, on any card, and for a part of a tile too."""
    rows = first_row + tl.arange(0, values.shape[0])[:, None]
    columns = first_column + tl.arange(0, values.shape[1])[None, :]
    tl.store(
        output_ptr + rows.to(tl.int64) * TILING.columns + columns,
        values.to(output_ptr.dtype.element_ty),
        mask=(rows < TILING.rows) & (columns < TILING.columns),
    )
