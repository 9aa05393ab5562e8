"""The experts' matmuls. Their loaders gather the tokens, and their epilogues do the activations.

Three of them multiply tiles of rows by an expert's matrix. The fourth sums over an expert's rows.
In float8, both operands lie with the summed axis last, and the epilogues apply their scales.
"""

import triton
import triton.language as tl

from fusedjax.ops._kernel_tile import load_wide
from fusedjax.ops.matmul.kernel import matmul
from fusedjax.ops.moe import kernel_tile as tile


@triton.jit
def _begin_rows(operands: tl.tuple, first_row: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """Finds a tile's expert, and its rows: their tokens if they are gathered."""
    _, _, tokens_ptr, experts_ptr = operands
    rows = first_row
    if tokens_ptr is not None:
        rows = tl.load(tokens_ptr + first_row + tl.arange(0, TILING.block_rows))
    expert, start = tl.load(experts_ptr + first_row // TILING.block_rows), tl.full((), 0, tl.int32)
    return (expert, rows), start, start + TILING.inner


@triton.jit
def _load_rows(
    source: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    first_inner: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    left, weights, tokens_ptr, _ = source[0]
    expert, rows = source[1]
    if tokens_ptr is None:
        block = tile.load(left, 0, rows, first_inner, TILING.left)
    else:
        block = tile.gather(left, rows, first_inner, TILING.left)
    if TILING.is_float8 and TILING.is_paired:
        gate = tile.load(weights, 2 * expert, first_column, first_inner, TILING.right).T
        right = gate, tile.load(weights, 2 * expert + 1, first_column, first_inner, TILING.right).T
    elif TILING.is_float8 or TILING.is_transposed:
        right = tile.load(weights, expert, first_column, first_inner, TILING.right).T
    elif TILING.is_paired:
        gate = tile.load(weights, expert, first_inner, first_column, TILING.right)
        up = tile.load(weights, expert, first_inner, TILING.columns + first_column, TILING.right)
        right = gate, up
    else:
        right = tile.load(weights, expert, first_inner, first_column, TILING.right)
    return block, right


@triton.jit
def _scaled(
    sums: tl.tensor,
    scales: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Applies the scales of float8 operands."""
    rows = first_row + tl.arange(0, sums.shape[0])[:, None]
    columns = first_column + tl.arange(0, sums.shape[1])[None, :]
    of_rows = load_wide(scales[0] + rows, rows < ROWS)
    return sums * (of_rows * load_wide(scales[1] + columns, columns < COLUMNS))


@triton.jit
def _add_term(
    product: tl.tensor,
    term: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Adds any adapter's second product, after applying any scales to the weights' own."""
    low_ptr, factor_ptr, experts_ptr, row_scales_ptr, column_scales_ptr = term
    if TILING.is_float8:
        width: tl.constexpr = TILING.columns * (2 if TILING.is_paired else 1)
        column_scales_ptr += tl.load(experts_ptr + first_row // TILING.block_rows) * width
        scales = row_scales_ptr, column_scales_ptr
        product = _scaled(product, scales, first_row, first_column, TILING.rows, width)
    if low_ptr is not None:
        expert = tl.load(experts_ptr + first_row // TILING.block_rows)
        for rank in tl.range(0, TILING.low.columns, TILING.low.block_columns, num_stages=1):
            low = tile.load(low_ptr, 0, first_row, rank, TILING.low)
            factor = tile.load(factor_ptr, expert, rank, first_column, TILING.factor)
            product = tl.dot(low, factor, product, input_precision=TILING.precision)
    return product


@triton.jit
def _store_rows(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    term, output = arguments
    first_column = column_tile * TILING.block_columns
    product = _add_term(product, term, first_row, first_column, TILING)
    tile.store(output, product, 0, first_row, first_column, TILING.output)


@triton.jit
def _experts_product_kernel(
    left: tl.tensor,
    weights: tl.tensor,
    tokens_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    output: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    tiles = tl.load(used_ptr) * TILING.column_tiles
    term = low_ptr, factor_ptr, experts_ptr, row_scales_ptr, column_scales_ptr
    matmul(
        _load_rows, (left, weights, tokens_ptr, experts_ptr),
        _store_rows, (term, output), tiles, TILING, _begin_rows,
    )  # fmt: skip


@triton.jit
def _activate(
    products: tl.tuple,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    term, bias_ptr, scales_ptr, before, output = arguments
    first_column = column_tile * TILING.block_columns
    gate = _add_term(products[0], term, first_row, first_column, TILING)
    up = _add_term(products[1], term, first_row, TILING.columns + first_column, TILING)
    if bias_ptr is not None:
        columns = first_column + tl.arange(0, TILING.block_columns)[None, :]
        bias_ptr += tl.load(term[2] + first_row // TILING.block_rows) * 2 * TILING.columns
        gate += load_wide(bias_ptr + columns, columns < TILING.columns)
        up += load_wide(bias_ptr + TILING.columns + columns, columns < TILING.columns)
    if before is not None:
        tile.store(before, gate, 0, first_row, first_column, TILING.halves)
        tile.store(before, up, 1, first_row, first_column, TILING.halves)
    scales = tl.load(scales_ptr + first_row + tl.arange(0, TILING.block_rows))[:, None]
    after = tile.gated(gate, up, TILING.activation)[0] * scales
    tile.store(output, after, 0, first_row, first_column, TILING.output)


@triton.jit
def _experts_up_kernel(
    left: tl.tensor,
    weights: tl.tensor,
    tokens_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    before: tl.tensor,
    output: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    tiles = tl.load(used_ptr) * TILING.column_tiles
    term = low_ptr, factor_ptr, experts_ptr, row_scales_ptr, column_scales_ptr
    matmul(
        _load_rows, (left, weights, tokens_ptr, experts_ptr),
        _activate, (term, bias_ptr, scales_ptr, before, output),
        tiles, TILING, _begin_rows,
    )  # fmt: skip


@triton.jit
def _pull_back_half(
    d_after: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns these columns' share of the scales' gradient."""
    scales, before, output = arguments
    gate = tile.load(before, 0, first_row, first_column, TILING.halves).to(tl.float32)
    up = tile.load(before, 1, first_row, first_column, TILING.halves).to(tl.float32)
    after, by_gate, by_up = tile.gated(gate, up, TILING.activation)
    d_scales = tl.sum(d_after * after, 1)
    if output is not None:
        tile.store(output, after * scales, 0, first_row, first_column, TILING.output)
    d_after *= scales
    tl.debug_barrier()  # Several threads may read a place that one of them writes.
    tile.store(before, d_after * by_gate, 0, first_row, first_column, TILING.halves)
    tile.store(before, d_after * by_up, 1, first_row, first_column, TILING.halves)
    return d_scales


@triton.jit
def _pull_back(
    d_after: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    """Takes half of the columns at a time, since five whole tiles would not fit in registers."""
    HALF: tl.constexpr = TILING.block_columns // 2
    term, scales_ptr, before, output, d_scales_ptr = arguments
    rows, first_column = first_row + tl.arange(0, TILING.block_rows), column_tile * 2 * HALF
    scales = tl.load(scales_ptr + rows)[:, None]
    d_after = _add_term(d_after, term, first_row, first_column, TILING)
    first, second = d_after.reshape(TILING.block_rows, 2, HALF).permute(0, 2, 1).split()
    d_scales = _pull_back_half(first, first_row, first_column, (scales, before, output), TILING)
    first_column += HALF
    d_scales += _pull_back_half(second, first_row, first_column, (scales, before, output), TILING)
    tl.store(d_scales_ptr + rows * TILING.column_tiles + column_tile, d_scales)


@triton.jit
def _experts_gate_gradient_kernel(
    left: tl.tensor,
    weights: tl.tensor,
    tokens_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    before: tl.tensor,  # Replaced by its gradient
    output: tl.tensor,  # The activations again
    d_scales_ptr: tl.tensor,  # Each column tile's share
    TILING: tl.constexpr,
) -> None:
    tiles = tl.load(used_ptr) * TILING.column_tiles
    term = low_ptr, factor_ptr, experts_ptr, row_scales_ptr, column_scales_ptr
    matmul(
        _load_rows, (left, weights, tokens_ptr, experts_ptr),
        _pull_back, (term, scales_ptr, before, output, d_scales_ptr),
        tiles, TILING, _begin_rows,
    )  # fmt: skip


@triton.jit
def _begin_outer(operands: tl.tuple, first_row: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """The experts' results lie one below another, each padded to whole tiles."""
    queue_ptr = operands[3] + 3 * (first_row // TILING.expert_rows)
    return first_row % TILING.expert_rows, tl.load(queue_ptr), tl.load(queue_ptr + 1)


@triton.jit
def _load_outer(
    source: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    first_inner: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's padding is 0 in one operand, and finite in the other."""
    operands, own_row = source
    left, right, tokens_ptr, _ = operands
    if tokens_ptr is not None:
        tokens = tl.load(tokens_ptr + first_inner + tl.arange(0, TILING.block_inner))
    if TILING.gathered == "left":
        first = tile.gather(left, tokens, own_row, TILING.left)
    else:
        first = tile.load(left, 0, first_inner, own_row, TILING.left)
    if TILING.gathered == "right":
        second = tile.gather(right, tokens, first_column, TILING.right)
    else:
        second = tile.load(right, 0, first_inner, first_column, TILING.right)
    return first.T, second


@triton.jit
def _load_outer_float8(
    source: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    first_inner: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rounding has gathered the operands, and made their padding 0."""
    operands, own_row = source
    first = tile.load(operands[0], 0, own_row, first_inner, TILING.left)
    return first, tile.load(operands[1], 0, first_column, first_inner, TILING.right).T


@triton.jit
def _store_outer(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    output, queue_ptr, scales = arguments
    expert = tl.load(queue_ptr + 3 * (first_row // TILING.expert_rows) + 2)
    own_row, first_column = first_row % TILING.expert_rows, column_tile * TILING.block_columns
    if TILING.is_float8:
        product = _scaled(
            product, scales, own_row, first_column, TILING.output.rows, TILING.columns
        )
    tile.store(output, product, expert, own_row, first_column, TILING.output)


@triton.jit
def _experts_outer_kernel(
    left: tl.tensor,
    right: tl.tensor,
    tokens_ptr: tl.tensor,
    queue_ptr: tl.tensor,  # Each expert's first row, its end and its id
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    output: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    matmul(
        _load_outer_float8 if TILING.is_float8 else _load_outer,
        (left, right, tokens_ptr, queue_ptr),
        _store_outer, (output, queue_ptr, (row_scales_ptr, column_scales_ptr)),
        TILING.tiles, TILING, _begin_outer,
    )  # fmt: skip
