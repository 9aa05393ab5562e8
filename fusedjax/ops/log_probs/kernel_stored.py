"""Logits in memory, and how a kernel's programs share them out and read them."""

import dataclasses
from typing import Any

import jax
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block

# Small programs, so that many share a multiprocessor and its loads never pause.
_BLOCK_ELEMENTS = 2048
# Shifted logits below this are far. The offset takes their fourth roots to float16's normal range.
_FAR = tl.constexpr(-(2.0**15))
_FAR_OFFSET = tl.constexpr(283 << 22)


@dataclasses.dataclass(frozen=True)
class StoredLogits:
    """Logits as a user gave them, or as a matmul kernel left them.

    Attributes:
        values: `[rows, columns]`.
        vocab_size: The columns from here on are padding.
        shift: `[tiles, rows]`: what was subtracted from each tile, if anything. That keeps the
            largest logits exact in float16.
        tile_columns: The width of those tiles.
        label_logit: `[rows]`, if the labels' columns hold `-inf` in their place.
        has_far_logits: Whether `values` went through `pack_far_logits`.
    """

    values: jax.Array
    vocab_size: int
    shift: jax.Array | None = None
    tile_columns: int | None = None
    label_logit: jax.Array | None = None
    has_far_logits: bool = False


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The sizes that a kernel is compiled for."""

    rows: int
    columns: int
    vocab_size: int
    block_rows: int
    block_columns: int
    column_blocks: int
    has_far_logits: bool

    @classmethod
    def of(cls, gpu: Gpu, logits: StoredLogits, *, skips_padding: bool = False) -> "Blocks":
        """Cuts the logits into blocks, none of which spans two tiles."""
        (rows, columns), elements = logits.values.shape, _BLOCK_ELEMENTS
        widest = interpreter_block(columns, 128) if gpu.interpreted else elements
        block_columns = logits.tile_columns or min(widest, triton.next_power_of_2(columns))
        if gpu.interpreted:
            elements = interpreter_block(rows, 32) * block_columns
        block_rows = min(elements // block_columns, triton.next_power_of_2(rows))
        column_blocks = triton.cdiv(logits.vocab_size if skips_padding else columns, block_columns)
        sizes = rows, columns, logits.vocab_size, block_rows, block_columns, column_blocks
        return cls(*sizes, logits.has_far_logits)

    def launch(self, kernel: Any, gpu: Gpu, num_warps: int, **constants: Any) -> Launch:
        """Returns the launch of one program a block."""
        programs = triton.cdiv(self.rows, self.block_rows) * self.column_blocks
        return Launch(kernel, gpu, programs, {"BLOCKS": self, **constants}, num_warps=num_warps)


@triton.jit
def pack_far_logits(shifted: tl.tensor, IS_ON: tl.constexpr) -> tl.tensor:
    """Readies logits of at most 0 for float16, in which one below -65,504 would become `-inf`.

    A KL needs their true size. The positive numbers are free, so a far logit is kept as one: its
    bits over four, which is roughly a fourth root, and comes back within 0.2%.
    """
    if IS_ON:
        root = (shifted.to(tl.int32, bitcast=True) >> 2) + _FAR_OFFSET
        # Rounding can leave a tile's largest logit just above 0.
        shifted = tl.where(shifted < _FAR, root.to(tl.float32, bitcast=True), -tl.abs(shifted))
    return shifted


@triton.jit
def unpack_far_logits(stored: tl.tensor, IS_ON: tl.constexpr) -> tl.tensor:
    """Undoes `pack_far_logits`, and widens to float32."""
    stored = stored.to(tl.float32)
    if IS_ON:
        far = (stored.to(tl.int32, bitcast=True) - _FAR_OFFSET) << 2
        stored = tl.where(stored > 0, far.to(tl.float32, bitcast=True), stored)
    return stored


@triton.jit
def locate(labels_ptr: tl.tensor, BLOCKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's rows, its block's number along them, its columns and its labels."""
    # With a 250,000-token vocabulary, an int32 offset wraps before row 8,600.
    first_row = (tl.program_id(0) // BLOCKS.column_blocks).to(tl.int64) * BLOCKS.block_rows
    rows = first_row + tl.arange(0, BLOCKS.block_rows)
    column_block = tl.program_id(0) % BLOCKS.column_blocks
    columns = column_block * BLOCKS.block_columns + tl.arange(0, BLOCKS.block_columns)
    labels = tl.load(labels_ptr + rows, mask=rows < BLOCKS.rows, other=-1)
    return rows, column_block, columns, labels
