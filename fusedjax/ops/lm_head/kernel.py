"""Matmul kernels that turn each tile of logits into what a loss needs while it is in registers."""

import triton
import triton.language as tl

from fusedjax.ops.log_probs.kernel_stored import pack_far_logits
from fusedjax.ops.log_probs.kernel_tile import (
    BANNED,
    LN_2,
    flatten_by_cap,
    gradient_tile,
    load_rows,
    store_logit_sum,
    store_maximum,
    store_sums,
    to_exponents,
    to_logits,
)
from fusedjax.ops.matmul.kernel import load_matrices, matmul, store


@triton.jit
def _with_bias(
    product: tl.tensor, bias_ptr: tl.tensor, first_column: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    if bias_ptr is not None:
        columns = first_column + tl.arange(0, TILING.block_columns)
        product += tl.load(bias_ptr + columns, mask=columns < TILING.columns, other=0.0)[None, :]
    return product


@triton.jit
def _has_label(label_columns: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return (label_columns >= 0) & (label_columns < TILING.block_columns)


@triton.jit
def _needs_masks(label_columns: tl.tensor, is_edge: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Most tiles hold no label and no padding, and masks cost as much as all their other work."""
    return is_edge | (tl.max(_has_label(label_columns, TILING).to(tl.int32)) > 0)


@triton.jit
def _store_label_logit(
    logits: tl.tensor, label_columns: tl.tensor, pointers: tl.tensor, TILING: tl.constexpr
) -> None:
    is_label = tl.arange(0, TILING.block_columns)[None, :] == label_columns[:, None]
    label_logit = tl.sum(tl.where(is_label, logits, 0.0), axis=1)
    tl.store(pointers, label_logit, mask=_has_label(label_columns, TILING))


@triton.jit
def _ban(
    values: tl.tensor,
    label_columns: tl.tensor,
    in_vocab: tl.tensor,
    limit_ptr: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Bans the labels' columns and any padding."""
    is_label = tl.arange(0, TILING.block_columns)[None, :] == label_columns[:, None]
    values = tl.where(is_label, BANNED, values)
    if limit_ptr is not None or TILING.vocab_size % TILING.block_columns != 0:
        values = tl.where(in_vocab[None, :], values, BANNED)
    return values


@triton.jit
def _reduce_tile(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    bias_ptr, gain_ptr, cap_ptr, limit_ptr, vocab_size, labels_ptr, shift_ptr = arguments[:7]
    kept, label_logit_ptr, maximum_ptr, total_ptr, moment_ptr, logit_sum_ptr = arguments[7:]
    first_column = column_tile * TILING.block_columns
    logits = to_logits(_with_bias(product, bias_ptr, first_column, TILING), gain_ptr, cap_ptr)

    rows = first_row + tl.arange(0, TILING.block_rows)
    offsets = tl.arange(0, TILING.block_columns)
    in_rows, in_vocab = rows < TILING.rows, offsets < vocab_size - first_column
    slots = column_tile.to(tl.int64) * TILING.rows + rows
    label_columns = tl.load(labels_ptr + rows, mask=in_rows, other=-1) - first_column
    is_edge = first_column + TILING.block_columns > vocab_size
    needs_masks = _needs_masks(label_columns, is_edge, TILING)

    store_logit_sum(logits, in_vocab, logit_sum_ptr, slots, in_rows)
    if shift_ptr is not None:
        shift = load_rows(shift_ptr, rows, in_rows)
        if needs_masks:
            _store_label_logit(logits, label_columns, label_logit_ptr + rows, TILING)
        # Banning `logits` instead would write to the matmul's accumulator in a branch, and
        # ptxas would then stop overlapping the matmul's steps.
        exponents = to_exponents(logits, shift, TILING.fuses_shift)
        if needs_masks:
            exponents = _ban(exponents, label_columns, in_vocab, limit_ptr, TILING)
        terms = store_sums(exponents, total_ptr, moment_ptr, slots, in_rows, MAY_BE_BANNED=True)
        tl.store(maximum_ptr + slots, tl.max(exponents, axis=1) * LN_2 + shift, mask=in_rows)
        terms = flatten_by_cap(terms, exponents * LN_2 + shift[:, None], cap_ptr)
        store(kept, terms, first_row, first_column, TILING)
    elif kept is None and not needs_masks:
        shift = store_maximum(tl.max(logits, axis=1), maximum_ptr + slots, in_rows)
        exponents = to_exponents(logits, shift, TILING.fuses_shift)
        store_sums(exponents, total_ptr, moment_ptr, slots, in_rows, bias_ptr is not None)
    else:
        _store_label_logit(logits, label_columns, label_logit_ptr + rows, TILING)
        others = _ban(logits, label_columns, in_vocab, limit_ptr, TILING)
        shift = store_maximum(tl.max(others, axis=1), maximum_ptr + slots, in_rows)
        exponents = to_exponents(others, shift, TILING.fuses_shift)
        store_sums(exponents, total_ptr, moment_ptr, slots, in_rows, MAY_BE_BANNED=True)
        if kept is not None:
            shifted = pack_far_logits(exponents * LN_2, TILING.packs_far)
            store(kept, shifted, first_row, first_column, TILING)


@triton.jit
def _head_statistics_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    limit_ptr: tl.tensor,  # How many columns are real, if that differs between shards.
    labels_ptr: tl.tensor,
    shift_ptr: tl.tensor,  # [rows]. With it `kept` gets exponentials, and without it their logs.
    enabled_ptr: tl.tensor,  # If this holds 0, the kernel leaves its outputs as they are.
    kept: tl.tensor,  # [rows, columns], or None when no gradient is to follow.
    label_logit_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moment_ptr: tl.tensor,
    logit_sum_ptr: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    vocab_size = TILING.vocab_size
    if limit_ptr is not None:
        vocab_size = tl.load(limit_ptr)
    tiles = TILING.tiles
    if enabled_ptr is not None:
        tiles *= tl.load(enabled_ptr)
    arguments = (
        bias_ptr, gain_ptr, cap_ptr, limit_ptr, vocab_size, labels_ptr, shift_ptr,
        kept, label_logit_ptr, maximum_ptr, total_ptr, moment_ptr, logit_sum_ptr,
    )  # fmt: skip
    matmul(load_matrices, (hidden, weight), _reduce_tile, arguments, tiles, TILING)


@triton.jit
def _keep_tile(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    bias_ptr, gain_ptr, cap_ptr, limit_ptr, vocab_size, kept, maximum_ptr, total_ptr = arguments
    first_column = column_tile * TILING.block_columns
    logits = to_logits(_with_bias(product, bias_ptr, first_column, TILING), gain_ptr, cap_ptr)
    if limit_ptr is not None or TILING.vocab_size < TILING.column_tiles * TILING.block_columns:
        in_vocab = tl.arange(0, TILING.block_columns) < vocab_size - first_column
        logits = tl.where(in_vocab[None, :], logits, BANNED)
    rows = first_row + tl.arange(0, TILING.block_rows)
    in_rows, slots = rows < TILING.rows, column_tile.to(tl.int64) * TILING.rows + rows
    shift = store_maximum(tl.max(logits, axis=1), maximum_ptr + slots, in_rows)
    exponents = to_exponents(logits, shift, TILING.fuses_shift)
    store_sums(exponents, total_ptr, None, slots, in_rows, MAY_BE_BANNED=True)
    store(
        kept, pack_far_logits(exponents * LN_2, TILING.packs_far), first_row, first_column, TILING
    )


@triton.jit
def _head_logits_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    limit_ptr: tl.tensor,
    kept: tl.tensor,  # [rows, columns]: the logits, less their tile's maximum.
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    vocab_size = TILING.vocab_size
    if limit_ptr is not None:
        vocab_size = tl.load(limit_ptr)
    arguments = bias_ptr, gain_ptr, cap_ptr, limit_ptr, vocab_size, kept, maximum_ptr, total_ptr
    matmul(load_matrices, (hidden, weight), _keep_tile, arguments, TILING.tiles, TILING)


@triton.jit
def _write_gradient_tile(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    bias_ptr, gain_ptr, cap_ptr, labels_ptr, start, stop, gradient = arguments[:7]
    maximum_ptr, label_ptr, linear_ptr, entropic_ptr, constant_ptr = arguments[7:]
    first_column = column_tile * TILING.block_columns
    raw = _with_bias(product, bias_ptr, first_column, TILING)
    rows = first_row + tl.arange(0, TILING.block_rows)
    in_rows = rows < TILING.rows
    label_columns = tl.load(labels_ptr + rows, mask=in_rows, other=-1) - first_column
    is_edge = (first_column < start) | (first_column + TILING.block_columns > stop)
    needs_masks = _needs_masks(label_columns, is_edge, TILING)
    values = gradient_tile(
        to_logits(raw, gain_ptr, cap_ptr), rows, in_rows,
        cap_ptr, maximum_ptr, linear_ptr, entropic_ptr, constant_ptr,
        IS_FUSED=TILING.fuses_shift, MAY_BE_BANNED=bias_ptr is not None,
    )  # fmt: skip
    if needs_masks:
        offsets = tl.arange(0, TILING.block_columns)[None, :]
        at_label = load_rows(label_ptr, rows, in_rows)[:, None]
        values = tl.where(offsets == label_columns[:, None], at_label, values)
        in_window = (offsets >= start - first_column) & (offsets < stop - first_column)
        values = tl.where(in_window, values, 0.0)
    store(gradient, values, first_row, first_column, TILING)


@triton.jit
def _head_gradient_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    window_ptr: tl.tensor,  # [2]: columns outside this range get gradient 0.
    maximum_ptr: tl.tensor,
    label_ptr: tl.tensor,
    linear_ptr: tl.tensor,
    entropic_ptr: tl.tensor,
    constant_ptr: tl.tensor,
    gradient: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    start, stop = tl.load(window_ptr), tl.load(window_ptr + 1)
    arguments = (
        bias_ptr, gain_ptr, cap_ptr, labels_ptr, start, stop, gradient,
        maximum_ptr, label_ptr, linear_ptr, entropic_ptr, constant_ptr,
    )  # fmt: skip
    matmul(load_matrices, (hidden, weight), _write_gradient_tile, arguments, TILING.tiles, TILING)


@triton.jit
def _write_scores_tile(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    bias_ptr, raw = arguments
    first_column = column_tile * TILING.block_columns
    store(raw, _with_bias(product, bias_ptr, first_column, TILING), first_row, first_column, TILING)


@triton.jit
def _head_scores_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias_ptr: tl.tensor, raw: tl.tensor, TILING: tl.constexpr
) -> None:
    matmul(
        load_matrices, (hidden, weight), _write_scores_tile, (bias_ptr, raw), TILING.tiles, TILING
    )
