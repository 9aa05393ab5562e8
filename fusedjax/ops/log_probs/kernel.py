"""Kernels over logits that are already in memory: their statistics, and their gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.log_probs import kernel_tile
from fusedjax.ops.log_probs.kernel_stored import Blocks, StoredLogits, locate, unpack_far_logits
from fusedjax.ops.log_probs.kernel_tile import (
    BANNED,
    gradient_tile,
    load_rows,
    store_logit_sum,
    store_maximum,
    store_sums,
    to_exponents,
    to_logits,
)
from fusedjax.ops.log_probs.softmax import (
    Coefficients,
    Normalizer,
    OptionalStatistics,
    Partials,
    Softmax,
)
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary


@triton.jit
def _logits_statistics_kernel(
    raw_ptr: tl.tensor,  # [rows, columns]
    shift_ptr: tl.tensor,  # [tiles, rows], or None
    labels_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moment_ptr: tl.tensor,
    logit_sum_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    rows, column_block, columns, labels = locate(labels_ptr, BLOCKS)
    in_rows, in_vocab = rows < BLOCKS.rows, columns < BLOCKS.vocab_size
    offsets = rows[:, None] * BLOCKS.columns + columns[None, :]
    raw = tl.load(raw_ptr + offsets, mask=(labels >= 0)[:, None] & in_vocab[None, :], other=0.0)
    raw = unpack_far_logits(raw, BLOCKS.has_far_logits)
    slots = column_block.to(tl.int64) * BLOCKS.rows + rows
    if shift_ptr is not None:
        raw += tl.load(shift_ptr + slots, mask=in_rows, other=0.0)[:, None]
    logits = to_logits(raw, gain_ptr, cap_ptr)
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
    shift_ptr: tl.tensor,  # [tiles, rows], or None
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
    rows, column_block, columns, labels = locate(labels_ptr, BLOCKS)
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


class LogitsKernels(NamedTuple):
    """The kernels, for `transform.logits(logits)`. Rows with a negative label are not read.

    Logits with a shift have been through `transform` already.
    """

    gpu: Gpu
    logits: StoredLogits
    transform: Transform

    def softmax(self, labels: jax.Array, needs: OptionalStatistics, vocab: Vocabulary) -> Softmax:
        return Softmax.of_partials(*self._reduce(vocab.columns(labels), needs), labels, vocab)

    def normalizer(self, labels: jax.Array) -> Normalizer:
        """The same for this shard's logsumexp alone, so a label may lie past its columns."""
        partials, label_logit = self._reduce(labels, OptionalStatistics())
        kept_out = jnp.where(labels < self.logits.vocab_size, label_logit, -jnp.inf)
        return Normalizer.of_partials(partials, kept_out)

    def gradient(self, labels: jax.Array, terms: Coefficients, dtype: DTypeLike) -> jax.Array:
        """Writes the gradient out in `dtype`, with zeros where the label is negative."""
        gpu, logits, _ = self
        launch = Blocks.of(gpu, logits).launch(_logits_gradient_kernel, gpu, num_warps=4)
        inputs = self._inputs(labels) | kernel_tile.as_inputs(terms)
        output = jax.ShapeDtypeStruct(logits.values.shape, dtype)
        return launch(inputs, {"gradient_ptr": output})["gradient_ptr"]

    def _reduce(self, labels: jax.Array, needs: OptionalStatistics) -> tuple[Partials, jax.Array]:
        gpu, logits, transform = self
        blocks = Blocks.of(gpu, logits, skips_padding=True)
        launch = blocks.launch(_logits_statistics_kernel, gpu, num_warps=2)
        outputs = kernel_tile.partial_outputs(blocks.column_blocks, blocks.rows, needs)
        results, at_label = launch(self._inputs(labels), outputs), logits.label_logit
        if at_label is None:
            at_label = jnp.take_along_axis(logits.values, labels[:, None], 1, mode="clip")[:, 0]
        return kernel_tile.read_partials(results), transform.logits(at_label.astype(jnp.float32))

    def _inputs(self, labels: jax.Array) -> dict[str, jax.Array | None]:
        inputs = {"raw_ptr": self.logits.values, "shift_ptr": self.logits.shift}
        return inputs | {"labels_ptr": labels} | kernel_tile.as_inputs(self.transform)
