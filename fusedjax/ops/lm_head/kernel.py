"""Matmul kernels that turn each tile of logits into what a loss needs while it is in registers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs import kernel_tile
from fusedjax.ops.log_probs.kernel_stored import StoredLogits, pack_far_logits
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
from fusedjax.ops.log_probs.normalizer import Normalizer
from fusedjax.ops.log_probs.softmax import Coefficients, Needs, Softmax, row_maximum
from fusedjax.ops.matmul.kernel import Tiling, locate, scores, store

# How far a row's maximum may lie from its shift before exponentials, or the row scales that
# undo them, come near the ends of float32's range.
_LOWEST_GAP, _HIGHEST_GAP = -20.0, 50.0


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
    PACKS_FAR: tl.constexpr,
) -> None:
    vocab_size = TILING.vocab_size
    if limit_ptr is not None:
        vocab_size = tl.load(limit_ptr)
    tiles = TILING.tiles
    if enabled_ptr is not None:
        tiles *= tl.load(enabled_ptr)
    for tile in tl.range(tl.program_id(0), tiles, TILING.programs, flatten=TILING.is_persistent):
        row_tile, column_tile = locate(tile, TILING)
        first_row, first_column = row_tile * TILING.block_rows, column_tile * TILING.block_columns
        raw = scores(hidden, weight, bias_ptr, first_row, first_column, TILING)
        logits = to_logits(raw, gain_ptr, cap_ptr)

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
                shifted = pack_far_logits(exponents * LN_2, PACKS_FAR)
                store(kept, shifted, first_row, first_column, TILING)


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
    PACKS_FAR: tl.constexpr,
) -> None:
    vocab_size = TILING.vocab_size
    if limit_ptr is not None:
        vocab_size = tl.load(limit_ptr)
    for tile in tl.range(
        tl.program_id(0), TILING.tiles, TILING.programs, flatten=TILING.is_persistent
    ):
        row_tile, column_tile = locate(tile, TILING)
        first_row, first_column = row_tile * TILING.block_rows, column_tile * TILING.block_columns
        raw = scores(hidden, weight, bias_ptr, first_row, first_column, TILING)
        logits = to_logits(raw, gain_ptr, cap_ptr)
        if limit_ptr is not None or TILING.vocab_size < TILING.column_tiles * TILING.block_columns:
            in_vocab = tl.arange(0, TILING.block_columns) < vocab_size - first_column
            logits = tl.where(in_vocab[None, :], logits, BANNED)
        rows = first_row + tl.arange(0, TILING.block_rows)
        in_rows, slots = rows < TILING.rows, column_tile.to(tl.int64) * TILING.rows + rows
        shift = store_maximum(tl.max(logits, axis=1), maximum_ptr + slots, in_rows)
        exponents = to_exponents(logits, shift, TILING.fuses_shift)
        store_sums(exponents, total_ptr, None, slots, in_rows, MAY_BE_BANNED=True)
        store(kept, pack_far_logits(exponents * LN_2, PACKS_FAR), first_row, first_column, TILING)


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
    for tile in tl.range(
        tl.program_id(0), TILING.tiles, TILING.programs, flatten=TILING.is_persistent
    ):
        row_tile, column_tile = locate(tile, TILING)
        first_row, first_column = row_tile * TILING.block_rows, column_tile * TILING.block_columns
        raw = scores(hidden, weight, bias_ptr, first_row, first_column, TILING)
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
def _head_scores_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias_ptr: tl.tensor, raw: tl.tensor, TILING: tl.constexpr
) -> None:
    for tile in tl.range(
        tl.program_id(0), TILING.tiles, TILING.programs, flatten=TILING.is_persistent
    ):
        row_tile, column_tile = locate(tile, TILING)
        first_row, first_column = row_tile * TILING.block_rows, column_tile * TILING.block_columns
        values = scores(hidden, weight, bias_ptr, first_row, first_column, TILING)
        store(raw, values, first_row, first_column, TILING)


class HeadKernels:
    """The kernels, for one chunk of rows.

    With `keeps_far_logits`, stored logits keep their size however improbable they are.
    """

    def __init__(
        self, gpu: Gpu, projection: Projection, rows: jax.Array, *, keeps_far_logits: bool = False
    ) -> None:
        self._gpu, self._vocab = gpu, projection.vocab
        self._tiling = Tiling.of(gpu, projection, rows)
        self._dtype = rows.dtype
        self._packs_far = keeps_far_logits and rows.dtype != jnp.float32
        self._operands = {"hidden": rows, "weight": projection.weight, "bias_ptr": projection.bias}
        self._transform = {
            "gain_ptr": projection.transform.gain,
            "cap_ptr": projection.transform.cap,
        }

    def scores(self) -> jax.Array:
        """Returns the raw scores in float32."""
        # A float32 tile passes through shared memory on its way out, at twice the usual size.
        tiling = dataclasses.replace(self._tiling, block_columns=self._tiling.block_columns // 2)
        launch = tiling.launch(_head_scores_kernel, self._gpu, "raw")
        return launch(self._operands, {"raw": self._matrix(jnp.float32)})["raw"]

    def softmax(self, labels: jax.Array, needs: Needs) -> Softmax:
        """Reduces the logits, and keeps none of them."""
        return self._softmax(self._reduce(labels, self._outputs(needs, None)), labels)

    def softmax_and_logits(self, labels: jax.Array, needs: Needs) -> tuple[Softmax, StoredLogits]:
        """Reduces the logits, and keeps them in as many bits as the activations have."""
        results = self._reduce(labels, self._outputs(needs, self._logits_matrix()))
        return self._softmax(results, labels), self._stored(results)

    def normalizer_and_logits(self) -> tuple[Normalizer, StoredLogits]:
        """The same without labels, for this shard alone. Padding is kept as `-inf`."""
        tiling = self._tiling
        plane = jax.ShapeDtypeStruct((tiling.column_tiles, tiling.rows), jnp.float32)
        results = tiling.launch(_head_logits_kernel, self._gpu, "kept", PACKS_FAR=self._packs_far)(
            self._operands | self._transform | {"limit_ptr": self._vocab.limit()},
            {"kept": self._logits_matrix(), "maximum_ptr": plane, "total_ptr": plane},
        )
        return Normalizer.of_partials(kernel_tile.read_partials(results)), self._stored(results)

    def softmax_and_exponentials(
        self, labels: jax.Array, needs: Needs, guess: jax.Array
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Reduces the logits, and keeps `exp(logits - shift) * flattening`, with 0 at the label.

        Args:
            labels: `[rows]`.
            needs: The optional statistics.
            guess: A rough maximum of each row. If one is too far out, the kernel runs again.

        Returns:
            The softmax, the exponentials and each row's shift.
        """
        outputs = self._outputs(needs, self._matrix(self._dtype))
        results = self._reduce(labels, outputs, guess, jnp.ones((), jnp.int32))
        maximum = row_maximum(
            results["maximum_ptr"], results["label_logit_ptr"], labels, self._vocab
        )
        gap = maximum - guess
        is_far = (gap < _LOWEST_GAP) | (gap > _HIGHEST_GAP)
        shift = jnp.where(is_far, maximum, guess)
        # The kernel reads the flag itself, so the usual cost is one empty launch of 3 microseconds.
        results = self._reduce(labels, outputs | results, shift, is_far.any().astype(jnp.int32))
        return self._softmax(results, labels, shift), results["kept"], shift

    def gradient(
        self, labels: jax.Array, coefficients: Coefficients, window: jax.Array
    ) -> jax.Array:
        """Recomputes the logits, and returns their gradient in the activations' dtype."""
        launch = self._tiling.launch(_head_gradient_kernel, self._gpu, "gradient")
        inputs = self._operands | self._transform | {"labels_ptr": labels, "window_ptr": window}
        inputs |= kernel_tile.coefficient_inputs(coefficients)
        return launch(inputs, {"gradient": self._matrix(self._dtype)})["gradient"]

    def _matrix(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._tiling.rows, self._tiling.columns), dtype)

    def _logits_matrix(self) -> jax.ShapeDtypeStruct:
        return self._matrix(jnp.float32 if self._dtype == jnp.float32 else jnp.float16)

    def _stored(self, results: dict[str, jax.Array]) -> StoredLogits:
        return StoredLogits(
            results["kept"],
            self._tiling.vocab_size,
            kernel_tile.read_partials(results).shift,
            self._tiling.block_columns,
            results.get("label_logit_ptr"),
            self._packs_far,
        )

    def _outputs(self, needs: Needs, kept: jax.ShapeDtypeStruct | None) -> dict[str, Any]:
        tiling = self._tiling
        label_logit = jax.ShapeDtypeStruct((tiling.rows,), jnp.float32)
        partials = kernel_tile.partial_outputs(tiling.column_tiles, tiling.rows, needs)
        return partials | {"label_logit_ptr": label_logit, "kept": kept}

    def _reduce(
        self,
        labels: jax.Array,
        outputs: dict[str, Any],
        shift: jax.Array | None = None,
        enabled: jax.Array | None = None,
    ) -> dict[str, jax.Array]:
        matrix = None if outputs["kept"] is None else "kept"
        launch = self._tiling.launch(
            _head_statistics_kernel, self._gpu, matrix, PACKS_FAR=self._packs_far
        )
        inputs = {"limit_ptr": self._vocab.limit(), "labels_ptr": self._vocab.columns(labels)}
        inputs |= {"shift_ptr": shift, "enabled_ptr": enabled}
        return launch(self._operands | self._transform | inputs, outputs)

    def _softmax(
        self, results: dict[str, jax.Array], labels: jax.Array, shift: jax.Array | None = None
    ) -> Softmax:
        partials = kernel_tile.read_partials(results, shift)
        label_logit = results["label_logit_ptr"]
        return Softmax.of_partials(partials, label_logit, labels, self._vocab)
