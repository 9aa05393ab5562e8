"""Kernels over logits that are already in memory: their statistics, and their gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from fusedjax._core.hardware import Gpu
from fusedjax._core.softmax import Coefficients, Needs, Softmax
from fusedjax._core.transform import Transform
from fusedjax._kernels import softmax_tile
from fusedjax._kernels.launch import Launch, interpreter_block
from fusedjax._kernels.softmax_tile import (
    BANNED,
    gradient_tile,
    load_rows,
    store_logit_sum,
    store_maximum,
    store_sums,
    to_exponents,
    to_logits,
)

# Small programs, so that many share a multiprocessor and its loads never pause.
_BLOCK_ELEMENTS = 2048


@dataclasses.dataclass(frozen=True)
class _Blocks:
    rows: int
    columns: int
    vocab_size: int
    block_rows: int
    block_columns: int
    column_blocks: int


@triton.jit
def _locate(labels_ptr: tl.tensor, BLOCKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    # With a 250,000-token vocabulary, an int32 offset wraps before row 8,600.
    first_row = (tl.program_id(0) // BLOCKS.column_blocks).to(tl.int64) * BLOCKS.block_rows
    rows = first_row + tl.arange(0, BLOCKS.block_rows)
    column_block = tl.program_id(0) % BLOCKS.column_blocks
    columns = column_block * BLOCKS.block_columns + tl.arange(0, BLOCKS.block_columns)
    labels = tl.load(labels_ptr + rows, mask=rows < BLOCKS.rows, other=-1)
    return rows, column_block, columns, labels


@triton.jit
def _logits_statistics_kernel(
    raw_ptr: tl.tensor,  # [rows, columns]
    labels_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moment_ptr: tl.tensor,
    logit_sum_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    rows, column_block, columns, labels = _locate(labels_ptr, BLOCKS)
    in_rows, in_vocab = rows < BLOCKS.rows, columns < BLOCKS.vocab_size
    offsets = rows[:, None] * BLOCKS.columns + columns[None, :]
    raw = tl.load(raw_ptr + offsets, mask=(labels >= 0)[:, None] & in_vocab[None, :], other=0.0)
    logits = to_logits(raw.to(tl.float32), gain_ptr, cap_ptr)
    slots = column_block.to(tl.int64) * BLOCKS.rows + rows
    store_logit_sum(logits, in_vocab, logit_sum_ptr, slots, in_rows)
    others = logits
    # Most blocks hold neither a label nor the row's end, and masks would be the bottleneck.
    has_label = tl.max((labels // BLOCKS.block_columns == column_block).to(tl.int32)) > 0
    if has_label | (column_block == BLOCKS.column_blocks - 1):
        others = tl.where(in_vocab[None, :] & (columns[None, :] != labels[:, None]), logits, BANNED)
    shift = store_maximum(tl.max(others, axis=1), maximum_ptr + slots, in_rows)
    exponents = to_exponents(others, shift, IS_FUSED=False)
    store_sums(exponents, total_ptr, moment_ptr, slots, in_rows, MAY_BE_BANNED=True)


@triton.jit
def _logits_gradient_kernel(
    raw_ptr: tl.tensor,  # [rows, columns]
    shift_ptr: tl.tensor,  # [tiles, rows]: what was subtracted from each tile of logits, if any
    labels_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    label_ptr: tl.tensor,
    linear_ptr: tl.tensor,
    entropic_ptr: tl.tensor,
    constant_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    rows, column_block, columns, labels = _locate(labels_ptr, BLOCKS)
    in_rows = rows < BLOCKS.rows
    counted = (labels >= 0)[:, None] & (columns < BLOCKS.vocab_size)[None, :]
    offsets = rows[:, None] * BLOCKS.columns + columns[None, :]
    logits = tl.load(raw_ptr + offsets, mask=counted, other=0.0).to(tl.float32)
    if shift_ptr is None:
        logits = to_logits(logits, gain_ptr, cap_ptr)
    else:
        slots = column_block.to(tl.int64) * BLOCKS.rows + rows
        logits += tl.load(shift_ptr + slots, mask=in_rows, other=0.0)[:, None]
    gradient = gradient_tile(
        logits, rows, in_rows, cap_ptr, maximum_ptr, linear_ptr, entropic_ptr, constant_ptr,
        IS_FUSED=False, MAY_BE_BANNED=True,
    )  # fmt: skip
    at_label = load_rows(label_ptr, rows, in_rows)[:, None]
    gradient = tl.where(columns[None, :] == labels[:, None], at_label, gradient)
    gradient = tl.where(counted, gradient, 0.0).to(gradient_ptr.dtype.element_ty)
    in_bounds = in_rows[:, None] & (columns < BLOCKS.columns)[None, :]
    tl.store(gradient_ptr + offsets, gradient, mask=in_bounds)


def softmax(
    gpu: Gpu, raw: jax.Array, labels: jax.Array, transform: Transform, needs: Needs
) -> Softmax:
    """Reduces each row of raw scores. Rows with a negative label are not read."""
    rows, vocab_size = raw.shape
    launch = _plan(_logits_statistics_kernel, gpu, raw.shape, vocab_size, num_warps=2)
    results = launch(
        {
            "raw_ptr": raw,
            "labels_ptr": labels,
            "gain_ptr": transform.gain,
            "cap_ptr": transform.cap,
        },
        softmax_tile.partial_outputs(launch.constants["BLOCKS"].column_blocks, rows, needs),
    )
    at_label = jnp.take_along_axis(raw, labels[:, None], axis=1, mode="clip")[:, 0]
    label_logit = transform.logits(at_label.astype(jnp.float32))
    return Softmax.of_partials(softmax_tile.read_partials(results), label_logit, labels, vocab_size)


def gradient(
    gpu: Gpu,
    raw: jax.Array,
    labels: jax.Array,
    transform: Transform,
    coefficients: Coefficients,
    dtype: DTypeLike,
) -> jax.Array:
    """Writes the gradient out in `dtype`, with zeros where the label is negative."""
    launch = _plan(_logits_gradient_kernel, gpu, raw.shape, raw.shape[1], num_warps=4)
    return _run_gradient(launch, raw, None, labels, transform, coefficients, dtype)


@dataclasses.dataclass(frozen=True)
class ShiftedLogits:
    """Logits stored less a shift for each tile, which keeps the largest ones exact in float16."""

    values: jax.Array  # [rows, columns]
    shift: jax.Array  # [tiles, rows]
    tile_columns: int
    vocab_size: int

    def gradient(
        self,
        gpu: Gpu,
        labels: jax.Array,
        transform: Transform,
        coefficients: Coefficients,
        dtype: DTypeLike,
    ) -> jax.Array:
        """Writes the gradient out in `dtype`."""
        launch = _plan(
            _logits_gradient_kernel,
            gpu,
            self.values.shape,
            self.vocab_size,
            num_warps=4,
            block_columns=self.tile_columns,
        )
        return _run_gradient(
            launch, self.values, self.shift, labels, transform, coefficients, dtype
        )


def _run_gradient(
    launch: Launch,
    raw: jax.Array,
    shift: jax.Array | None,
    labels: jax.Array,
    transform: Transform,
    coefficients: Coefficients,
    dtype: DTypeLike,
) -> jax.Array:
    inputs = {"raw_ptr": raw, "shift_ptr": shift, "labels_ptr": labels}
    inputs |= {"gain_ptr": transform.gain, "cap_ptr": transform.cap}
    inputs |= softmax_tile.coefficient_inputs(coefficients)
    return launch(inputs, {"gradient_ptr": jax.ShapeDtypeStruct(raw.shape, dtype)})["gradient_ptr"]


def _plan(
    kernel: Any,
    gpu: Gpu,
    shape: tuple[int, ...],
    vocab_size: int,
    num_warps: int,
    block_columns: int | None = None,
) -> Launch:
    (rows, columns), elements = shape, _BLOCK_ELEMENTS
    if block_columns is None:
        widest = interpreter_block(columns, 128) if gpu.interpreted else elements
        block_columns = min(widest, triton.next_power_of_2(columns))
    if gpu.interpreted:
        elements = interpreter_block(rows, 32) * block_columns
    block_rows = min(elements // block_columns, triton.next_power_of_2(rows))
    column_blocks = triton.cdiv(columns, block_columns)
    blocks = _Blocks(rows, columns, vocab_size, block_rows, block_columns, column_blocks)
    programs = triton.cdiv(rows, block_rows) * column_blocks
    return Launch(kernel, gpu, programs, {"BLOCKS": blocks}, num_warps=num_warps)
