"""One chunk of a distillation from a teacher's hidden states."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, choose
from fusedjax.losses._reduction import Metrics
from fusedjax.losses.distillation import objective as formulas
from fusedjax.losses.distillation.objective import DistillationObjective
from fusedjax.ops.divergence.xla import Divergence
from fusedjax.ops.lm_head import traced
from fusedjax.ops.lm_head.gradients import ScoreGradient
from fusedjax.ops.lm_head.one_pass import ChunkInputs, Extras, LossInputs, Outcome, Pullback
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.lm_head.schedule import chunk_rows
from fusedjax.ops.log_probs.softmax import OptionalStatistics, Softmax, Statistics
from fusedjax.ops.log_probs.vocabulary import Vocabulary


class Shared(NamedTuple):
    """What each chunk sees whole. Its per-token extras are the labels, and the teacher's rows.

    Attributes:
        objective: With arrays for its numbers.
        teacher: The teacher's prepared head, at the temperature. A `TopKTeacher` has none.
        gain: With a hard term the student's head is at temperature 1, and this does the rest.
    """

    objective: DistillationObjective
    teacher: Projection | None
    gain: jax.Array | None


def of_logits(choice: Choice, vocab: Vocabulary, logits: jax.Array, extras: Extras) -> Outcome:
    """Returns the losses of a chunk of the student's logits, in a form that JAX differentiates."""
    (labels, teacher), (objective, teacher_head, gain) = extras
    terms = {}
    if objective.hard_weight is not None:
        terms["hard_loss"] = formulas.hard_losses(choice, vocab, logits, labels)
    if teacher_head is not None:
        scores = teacher_head.scores(teacher)[:, : teacher_head.vocab.width]
        teacher, vocab = teacher_head.transform.logits(scores), vocab.first(teacher_head.vocab.size)
    student = logits if gain is None else logits * gain
    counted = jnp.ones_like(labels, bool)
    terms["soft_loss"] = formulas.soft_losses(
        objective.divergence, choice, vocab, student, teacher, counted, None
    )
    return formulas.combine(objective, terms)


@dataclasses.dataclass(frozen=True)
class DivergenceLoss:
    """A `ChunkLoss` for the divergences that have a kernel.

    With Triton, each model's matmul stores its logits in 16 bits and finds their totals. One pass
    over both gives the loss, and a second writes the gradient.
    """

    divergence: Divergence
    chunk_size: int | None
    span: int = 1

    def chunk_rows(self, gpu: Gpu | None, operands: LossInputs) -> int:
        hidden, projection, extras = operands
        dtypes = (hidden.dtype, hidden.dtype, extras.per_token[1].dtype)
        size = sum((each if gpu else wide_dtype(each)).itemsize for each in dtypes)
        # Two models get twice the usual room.
        return chunk_rows(len(hidden), self.chunk_size, size * projection.vocab.width // 2)

    def evaluate(self, chunk: ChunkInputs) -> Outcome:
        if chunk.gpu is None:
            return traced.evaluate(_through_xla(chunk), chunk)
        kernels, softmax = self._multiply(chunk.gpu, chunk)
        return formulas.combine(chunk.extras.shared.objective, _terms(kernels.compare(), softmax))

    def pull_back(self, chunk: ChunkInputs, weights: jax.Array, wanted: Extras) -> Pullback:
        if chunk.gpu is None:
            return traced.pull_back(_through_xla(chunk), chunk, weights, wanted)
        _, rows, projection, extras, _ = chunk
        kernels, softmax = self._multiply(chunk.gpu, chunk)
        comparison = kernels.compare()

        def loss(terms: Metrics, extras: Extras) -> Outcome:
            return formulas.combine(extras.shared.objective, terms)

        terms = _terms(comparison, softmax)
        outcome, d_terms, d_extras = chunk.differentiate(loss, terms, weights, wanted)
        soft, cap, hard = d_terms["soft_loss"], projection.transform.cap, None
        for factor in (extras.shared.gain, cap):
            soft = soft if factor is None else soft * factor
        bounds = jnp.where(soft == 0, 0, jnp.abs(soft) * comparison.bound())
        if softmax is not None:
            cotangents = Statistics(-d_terms["hard_loss"], jnp.zeros_like(soft), None, None)
            hard = softmax.coefficients(cotangents, projection.transform, projection.vocab.size)
            bounds += hard.bound()

        def write(factor: jax.Array | None) -> ScoreGradient:
            scaled = soft if factor is None else soft * factor
            added = None if hard is None else hard.times(factor)
            return ScoreGradient(kernels.gradient(comparison, scaled, rows.dtype, cap, added))

        return Pullback(outcome, d_extras, bounds, write)

    def _multiply(self, gpu: Gpu, chunk: ChunkInputs) -> tuple[Any, Softmax | None]:
        """Runs both matmuls. Returns the kernels over their logits, and the hard term's softmax."""
        from fusedjax.ops.divergence.kernel import DivergenceKernels, Side
        from fusedjax.ops.lm_head.kernel_launches import HeadKernels

        _, rows, projection, ((labels, teacher_rows), (objective, teacher_head, gain)), _ = chunk
        vocab = projection.vocab.first(teacher_head.vocab.size)

        def side(head: Projection, hidden: jax.Array, keeps_far_logits: bool) -> Side:
            cut = dataclasses.replace(head, vocab=vocab)
            kernels = HeadKernels(gpu, cut, hidden, keeps_far_logits=keeps_far_logits)
            normalizer, stored = kernels.normalizer_and_logits()
            return Side(stored, None, normalizer)

        # A KL weighs one model's log-probabilities by the other's probabilities.
        far_student, far_teacher = (
            self.divergence.kind == kind for kind in ("forward_kl", "reverse_kl")
        )
        teacher, softmax = side(teacher_head, teacher_rows, far_teacher), None
        if objective.hard_weight is None:
            student = side(projection, rows, far_student)
        else:
            kernels = HeadKernels(gpu, projection, rows, keeps_far_logits=far_student)
            softmax, stored = kernels.softmax_and_logits(labels, OptionalStatistics())
            student = Side(stored, gain)
        columns = projection.vocab.columns(labels)
        return DivergenceKernels(gpu, self.divergence, student, teacher, columns, vocab), softmax


def _through_xla(chunk: ChunkInputs) -> traced.OfLogits:
    return functools.partial(of_logits, choose("xla", chunk.hidden.dtype), chunk.projection.vocab)


def _terms(comparison: Any, softmax: Softmax | None) -> Metrics:
    hard = {} if softmax is None else {"hard_loss": -softmax.statistics().log_prob}
    return {**hard, "soft_loss": comparison.loss}
