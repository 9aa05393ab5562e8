"""A loss that is a formula of the rows' statistics, so that it needs no kernel of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.lm_head import one_pass, recompute
from fusedjax.ops.lm_head.backends import backend_for, bytes_per_logit
from fusedjax.ops.lm_head.one_pass import ChunkInputs, Extras, LossInputs, Outcome, Pullback
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.lm_head.schedule import chunk_rows, holds_span
from fusedjax.ops.log_probs.softmax import OptionalStatistics, Statistics


@dataclasses.dataclass(frozen=True)
class FormulaLoss:
    """A `ChunkLoss` whose per-token extras are a pair: the labels, and what the formula takes.

    Attributes:
        formula: Takes the statistics, its per-token and its shared extras, and which rows count.
        needs: The optional statistics that it reads.
        chunk_size: What the caller asked for.
        span: The formula mixes tokens, but only within each group of this many.
    """

    formula: Callable[[Statistics, Any, Any, jax.Array], Outcome]
    needs: OptionalStatistics
    chunk_size: int | None
    span: int = 1

    def fits_a_chunk(self, choice: Choice, hidden: jax.Array, projection: Projection) -> bool:
        """Returns whether a chunk can hold a group. If not, the loss takes the recompute loop."""
        bytes_per_row = self._bytes_per_row(choice.gpu, hidden, projection)
        return holds_span(self.span, self.chunk_size, bytes_per_row)

    def total(
        self,
        choice: Choice,
        rows: jax.Array,
        projection: Projection,
        extras: Extras,
        counted: jax.Array,
        weights: jax.Array,
    ) -> tuple[jax.Array, Any]:
        """Returns the weighted sum of the formula, in one pass, and each token's report."""
        inputs = one_pass.alike(LossInputs(rows, projection, extras), counted, weights)
        return one_pass.total_loss(one_pass.LoopOptions(self, choice), *inputs)

    def statistics(
        self, choice: Choice, rows: jax.Array, projection: Projection, labels: jax.Array
    ) -> Statistics:
        """Returns what the formula reads, for a caller that must apply it to the whole batch."""
        options = recompute.RecomputeOptions(self.needs, choice, self.chunk_size)
        return recompute.head_statistics(options, rows, projection, labels)

    def chunk_rows(self, gpu: Gpu | None, operands: LossInputs) -> int:
        hidden, projection, _ = operands
        bytes_per_row = self._bytes_per_row(gpu, hidden, projection)
        return chunk_rows(len(hidden), self.chunk_size, bytes_per_row, span=self.span)

    def evaluate(self, chunk: ChunkInputs) -> Outcome:
        gpu, rows, projection, ((labels, per_token), shared), counted = chunk
        softmax = backend_for(gpu, projection, rows).softmax(labels, self.needs)
        return self.formula(softmax.statistics(), per_token, shared, counted)

    def pull_back(self, chunk: ChunkInputs, weights: jax.Array, wanted: Extras) -> Pullback:
        gpu, rows, projection, ((labels, _), _), counted = chunk
        softmax, write = backend_for(gpu, projection, rows).softmax_for_gradient(labels, self.needs)

        def loss(statistics: Statistics, extras: Extras) -> Outcome:
            return self.formula(statistics, extras.per_token[1], extras.shared, counted)

        statistics = softmax.statistics()
        outcome, cotangents, d_extras = chunk.differentiate(loss, statistics, weights, wanted)
        if self.needs.stops_entropy:
            cotangents = cotangents._replace(entropy=None)
        terms = softmax.coefficients(cotangents, projection.transform, projection.vocab.size)
        return Pullback(outcome, d_extras, terms.bound(), lambda factor: write(terms.times(factor)))

    def _bytes_per_row(self, gpu: Gpu | None, hidden: jax.Array, projection: Projection) -> int:
        return projection.vocab.width * bytes_per_logit(gpu, hidden.dtype, self.needs)
