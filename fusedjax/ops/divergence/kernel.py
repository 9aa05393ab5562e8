"""Kernels over a student's and a teacher's logits: their divergence, and its gradient.

The device functions mirror the formulas in `xla.py`, in base 2.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from fusedjax._runtime.hardware import Gpu
from fusedjax.ops._kernel_tile import LOG2_E
from fusedjax.ops.divergence.xla import Comparison, Divergence
from fusedjax.ops.log_probs.kernel import LogitsKernels
from fusedjax.ops.log_probs.kernel_stored import Blocks, StoredLogits, locate, unpack_far_logits
from fusedjax.ops.log_probs.kernel_tile import (
    BANNED,
    LN_2,
    LOG_FLOOR,
    flatten_by_cap,
    gradient_tile,
    load_rows,
    to_logits,
)
from fusedjax.ops.log_probs.softmax import Coefficients, Normalizer
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class _Pair:
    """What the kernels are compiled for, besides the student's blocks."""

    kind: str
    beta: float
    has_fast_log: bool
    shared_columns: int
    teacher_columns: int
    student_tile: int
    teacher_tile: int
    has_far_teacher: bool


@triton.jit
def _load_logits(
    values_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    rows: tl.tensor,
    column_block: tl.tensor,
    counted: tl.tensor,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    HAS_FAR_LOGITS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    first_column = column_block * BLOCKS.block_columns
    columns = first_column + tl.arange(0, BLOCKS.block_columns)[None, :]
    pointers = values_ptr + rows[:, None] * COLUMNS + columns
    logits = tl.load(pointers, mask=counted[:, None] & (columns < COLUMNS), other=BANNED)
    logits = unpack_far_logits(logits, HAS_FAR_LOGITS)
    if shift_ptr is not None:
        # Past a narrower teacher's last tile the logits are banned, so any shift will do.
        tile = tl.minimum(first_column, COLUMNS - 1) // TILE
        logits += load_rows(shift_ptr + tile.to(tl.int64) * BLOCKS.rows, rows, counted)[:, None]
    return logits


@triton.jit
def _log_softmax(
    logits: tl.tensor,
    gain_ptr: tl.tensor,
    normalizer_ptr: tl.tensor,  # [2, rows]: the maximum, and the log of the total
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    SHARED_COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    maximum = load_rows(normalizer_ptr, rows, rows < BLOCKS.rows)[:, None]
    log_total = load_rows(normalizer_ptr + BLOCKS.rows, rows, rows < BLOCKS.rows)[:, None]
    logs = tl.fma(to_logits(logits, gain_ptr, None) - maximum, LOG2_E, log_total * -LOG2_E)
    if SHARED_COLUMNS < COLUMNS:
        logs = tl.where(columns[None, :] < SHARED_COLUMNS, logs, BANNED)
    return logs


@triton.jit
def _log2(x: tl.tensor, IS_FAST: tl.constexpr) -> tl.tensor:
    # Triton's own is a polynomial, which would cost as much as all the rest of the kernel. The
    # hardware's errs by 2e-7, far less than 16-bit logits do.
    if IS_FAST:
        result = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        result = tl.log2(x)
    return result


@triton.jit
def _terms(log_q: tl.tensor, log_p: tl.tensor, PAIR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns each column's share of the loss, its pull, and `q`."""
    gap = tl.where(log_q == log_p, 0.0, log_q - log_p)
    if PAIR.kind == "jsd":
        larger = tl.exp2(tl.maximum(log_q, log_p))
        distance = tl.minimum(tl.abs(gap), -LOG_FLOOR)
        smaller = tl.exp2(-distance)
        share = tl.where(gap > 0, PAIR.beta, 1.0 - PAIR.beta) * smaller
        mixture = tl.where(gap > 0, 1.0 - PAIR.beta, PAIR.beta) + share
        log_mixture = _log2(mixture, PAIR.has_fast_log)
        q = tl.where(gap > 0, larger, larger * smaller)
        if not PAIR.has_fast_log:
            # The two terms nearly cancel, and so must both see the hardware's error in `smaller`.
            distance = tl.where(distance < 1.0, -tl.log2(smaller), distance)
        terms = (mixture * log_mixture + share * distance) * larger * -LN_2
        pulls = (tl.where(gap > 0, 0.0, distance) + log_mixture) * q * (LN_2 * (PAIR.beta - 1.0))
    else:
        q, p = tl.exp2(log_q), tl.exp2(log_p)
        if PAIR.kind == "tvd":
            terms = tl.abs(q - p) * 0.5
            pulls = tl.where(gap > 0, 0.5, tl.where(gap < 0, -0.5, 0.0)) * q
        elif PAIR.kind == "forward_kl":
            pulls = q - p
            terms = pulls - tl.where(p == 0, 0.0, p * gap * LN_2)
        else:
            pulls = tl.where(q == 0, 0.0, q * gap * LN_2)
            terms = pulls - (q - p)
    return terms, pulls, q


@triton.jit
def _compare_block(
    student_ptr: tl.tensor,
    student_shift_ptr: tl.tensor,
    student_gain_ptr: tl.tensor,
    student_normalizer_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    teacher_shift_ptr: tl.tensor,
    teacher_gain_ptr: tl.tensor,
    teacher_normalizer_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    label_logit_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
    PAIR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns what `_terms` does for this program's block, and the student's logits."""
    rows, column_block, columns, labels = locate(labels_ptr, BLOCKS)
    student = _load_logits(
        student_ptr, student_shift_ptr, rows, column_block, labels >= 0,
        BLOCKS.columns, PAIR.student_tile, BLOCKS.has_far_logits, BLOCKS,
    )  # fmt: skip
    teacher = _load_logits(
        teacher_ptr, teacher_shift_ptr, rows, column_block, labels >= 0,
        PAIR.teacher_columns, PAIR.teacher_tile, PAIR.has_far_teacher, BLOCKS,
    )  # fmt: skip
    if label_logit_ptr is not None:
        at_label = load_rows(label_logit_ptr, rows, labels >= 0)[:, None]
        student = tl.where(columns[None, :] == labels[:, None], at_label, student)
    log_q = _log_softmax(
        student, student_gain_ptr, student_normalizer_ptr, rows, columns,
        BLOCKS.columns, PAIR.shared_columns, BLOCKS,
    )  # fmt: skip
    log_p = _log_softmax(
        teacher, teacher_gain_ptr, teacher_normalizer_ptr, rows, columns,
        PAIR.teacher_columns, PAIR.shared_columns, BLOCKS,
    )  # fmt: skip
    terms, pulls, q = _terms(log_q, log_p, PAIR)
    return terms, pulls, q, student


@triton.jit
def _divergence_sums_kernel(
    student_ptr: tl.tensor,
    student_shift_ptr: tl.tensor,
    student_gain_ptr: tl.tensor,
    student_normalizer_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    teacher_shift_ptr: tl.tensor,
    teacher_gain_ptr: tl.tensor,
    teacher_normalizer_ptr: tl.tensor,
    labels_ptr: tl.tensor,  # Rows with a negative one are not read.
    label_logit_ptr: tl.tensor,
    loss_ptr: tl.tensor,  # [column blocks, rows]
    pull_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
    PAIR: tl.constexpr,
) -> None:
    terms, pulls, _, _ = _compare_block(
        student_ptr, student_shift_ptr, student_gain_ptr, student_normalizer_ptr,
        teacher_ptr, teacher_shift_ptr, teacher_gain_ptr, teacher_normalizer_ptr,
        labels_ptr, label_logit_ptr, BLOCKS, PAIR,
    )  # fmt: skip
    rows, column_block, _columns, _labels = locate(labels_ptr, BLOCKS)
    slots = column_block.to(tl.int64) * BLOCKS.rows + rows
    tl.store(loss_ptr + slots, tl.sum(terms, axis=1), mask=rows < BLOCKS.rows)
    tl.store(pull_ptr + slots, tl.sum(pulls, axis=1), mask=rows < BLOCKS.rows)


@triton.jit
def _divergence_gradient_kernel(
    student_ptr: tl.tensor,
    student_shift_ptr: tl.tensor,
    student_gain_ptr: tl.tensor,
    student_normalizer_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    teacher_shift_ptr: tl.tensor,
    teacher_gain_ptr: tl.tensor,
    teacher_normalizer_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    label_logit_ptr: tl.tensor,
    total_pull_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    maximum_ptr: tl.tensor,  # This and the next two are an added cross-entropy's `Coefficients`.
    label_ptr: tl.tensor,
    linear_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
    PAIR: tl.constexpr,
) -> None:
    _, pulls, q, student = _compare_block(
        student_ptr, student_shift_ptr, student_gain_ptr, student_normalizer_ptr,
        teacher_ptr, teacher_shift_ptr, teacher_gain_ptr, teacher_normalizer_ptr,
        labels_ptr, label_logit_ptr, BLOCKS, PAIR,
    )  # fmt: skip
    rows, _column_block, columns, labels = locate(labels_ptr, BLOCKS)
    in_rows = rows < BLOCKS.rows
    weights = load_rows(weights_ptr, rows, in_rows)[:, None]
    gradient = (pulls - q * load_rows(total_pull_ptr, rows, in_rows)[:, None]) * weights
    gradient = tl.where(weights == 0, 0.0, flatten_by_cap(gradient, student, cap_ptr))
    if linear_ptr is not None:
        hard = gradient_tile(
            student, rows, in_rows, cap_ptr, maximum_ptr, linear_ptr, None, None,
            IS_FUSED=False, MAY_BE_BANNED=True,
        )  # fmt: skip
        at_label = load_rows(label_ptr, rows, in_rows)[:, None]
        gradient += tl.where(columns[None, :] == labels[:, None], at_label, hard)
    tl.store(
        gradient_ptr + rows[:, None] * BLOCKS.columns + columns[None, :],
        gradient.to(gradient_ptr.dtype.element_ty),
        mask=in_rows[:, None] & (columns < BLOCKS.columns)[None, :],
    )


class Side(NamedTuple):
    """One model's logits: `stored * gain`, with their normaliser if a matmul found it already."""

    stored: StoredLogits
    gain: jax.Array | None = None
    normalizer: Normalizer | None = None


@dataclasses.dataclass(frozen=True)
class DivergenceKernels:
    """The kernels, for some rows of both models.

    Attributes:
        labels: Negative where a row does not count. Otherwise they matter only if the student's
            logits were stored without their labels'. They count from this shard's first column.
    """

    gpu: Gpu
    divergence: Divergence
    student: Side
    teacher: Side
    labels: jax.Array
    vocab: Vocabulary

    def compare(self) -> Comparison:
        """Reduces the logits. What it gives for rows that do not count is arbitrary."""
        normalizers = [
            self._normalizer(each).joined(self.vocab) for each in (self.student, self.teacher)
        ]
        plane = jax.ShapeDtypeStruct((self._blocks.column_blocks, self._blocks.rows), jnp.float32)
        sums = self._run(_divergence_sums_kernel, normalizers, {}, loss_ptr=plane, pull_ptr=plane)
        # The kernel's maxima and minima pass over NaN.
        is_nan = jnp.isnan(normalizers[0].log_total + normalizers[1].log_total)
        totals = self.vocab.sum([sums[name].sum(axis=0) for name in ("loss_ptr", "pull_ptr")])
        loss, total_pull = (jnp.where(is_nan, jnp.nan, each) for each in totals)
        return Comparison(normalizers[0], normalizers[1], loss, total_pull)

    def gradient(
        self,
        comparison: Comparison,
        weights: jax.Array,
        dtype: DTypeLike,
        cap: jax.Array | None = None,
        hard: Coefficients | None = None,
    ) -> jax.Array:
        """Writes out `weights * d loss / d logits * flattening`, plus the gradient in `hard`."""
        inputs = {"total_pull_ptr": comparison.total_pull, "weights_ptr": weights, "cap_ptr": cap}
        for name in ("maximum", "label", "linear"):
            inputs[f"{name}_ptr"] = None if hard is None else getattr(hard, name)
        output = jax.ShapeDtypeStruct(self.student.stored.values.shape, dtype)
        results = self._run(
            _divergence_gradient_kernel, comparison[:2], inputs, gradient_ptr=output
        )
        return results["gradient_ptr"]

    @property
    def _shared_columns(self) -> int:
        return min(self.student.stored.vocab_size, self.teacher.stored.vocab_size)

    @property
    def _blocks(self) -> Blocks:
        student, teacher = self.student.stored, self.teacher.stored
        tiles = [each.tile_columns for each in (student, teacher) if each.tile_columns]
        narrowest = dataclasses.replace(student, tile_columns=min(tiles, default=None))
        return Blocks.of(self.gpu, narrowest)

    def _normalizer(self, side: Side) -> Normalizer:
        if side.normalizer is not None:
            return side.normalizer
        stored = dataclasses.replace(side.stored, vocab_size=self._shared_columns)
        return LogitsKernels(self.gpu, stored, Transform(side.gain, None)).normalizer(self.labels)

    def _run(
        self, kernel: Any, normalizers: Any, inputs: dict[str, Any], **outputs: Any
    ) -> dict[str, jax.Array]:
        student, teacher, blocks = self.student.stored, self.teacher.stored, self._blocks
        inputs = inputs | {"labels_ptr": self.labels, "label_logit_ptr": student.label_logit}
        sides = zip(("student", "teacher"), (self.student, self.teacher), normalizers, strict=True)
        for name, (stored, gain, _), normalizer in sides:
            inputs |= {f"{name}_ptr": stored.values, f"{name}_shift_ptr": stored.shift}
            inputs |= {f"{name}_gain_ptr": gain, f"{name}_normalizer_ptr": jnp.stack(normalizer)}
        pair = _Pair(
            self.divergence.kind,
            self.divergence.beta,
            student.values.dtype != jnp.float32 and not self.gpu.interpreted,
            self._shared_columns,
            teacher.values.shape[1],
            student.tile_columns or blocks.block_columns,
            teacher.tile_columns or blocks.block_columns,
            teacher.has_far_logits,
        )
        return blocks.launch(kernel, self.gpu, num_warps=4, PAIR=pair)(inputs, outputs)
