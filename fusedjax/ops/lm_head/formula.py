"""A loss that is a formula of the rows' statistics, so that it needs no kernel of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from fusedjax._base import derivatives
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.lm_head import one_pass, recompute
from fusedjax.ops.lm_head.backends import Backend, backend_for
from fusedjax.ops.lm_head.one_pass import Extras, LossInputs, Outcome, Pullback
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
        bytes_per_row = self._bytes_per_row(backend_for(choice.gpu), hidden, projection)
        return holds_span(self.span, self.chunk_size, bytes_per_row)

    def total(
        self,
        choice: Choice,
        rows: jax.Array,
        projection: Projection,
        labels: jax.Array,
        weights: jax.Array,
        *,
        counted: jax.Array,
        per_token: Any = None,
        shared: Any,
    ) -> tuple[jax.Array, Any]:
        """Returns the weighted sum of the formula, in one pass, and each token's report."""
        inputs = LossInputs(rows, projection, Extras((labels, per_token), shared))
        options = one_pass.LoopOptions(self, choice)
        return one_pass.total_loss(options, *one_pass.alike(inputs, counted, weights))

    def statistics(
        self, choice: Choice, rows: jax.Array, projection: Projection, labels: jax.Array
    ) -> Statistics:
        """Returns what the formula reads, for a caller that must apply it to the whole batch."""
        options = recompute.RecomputeOptions(self.needs, choice, self.chunk_size)
        return recompute.head_statistics(options, rows, projection, labels)

    def chunk_rows(self, backend: Backend, operands: LossInputs) -> int:
        hidden, projection, _ = operands
        bytes_per_row = self._bytes_per_row(backend, hidden, projection)
        return chunk_rows(len(hidden), self.chunk_size, bytes_per_row, span=self.span)

    def evaluate(self, backend: Backend, chunk: LossInputs, counted: jax.Array) -> Outcome:
        rows, projection, ((labels, per_token), shared) = chunk
        softmax = backend.softmax(projection, rows, labels, self.needs)
        return self.formula(softmax.statistics(), per_token, shared, counted)

    def pull_back(
        self,
        backend: Backend,
        chunk: LossInputs,
        counted: jax.Array,
        weights: jax.Array,
        wanted: Extras,
    ) -> Pullback:
        rows, projection, extras = chunk
        labels = extras.per_token[0]
        softmax, write = backend.softmax_for_gradient(projection, rows, labels, self.needs)

        def weighted_sum(statistics: Statistics, selected: Extras) -> tuple[jax.Array, Outcome]:
            (_, per_token), shared = derivatives.merge(selected, extras, wanted)
            outcome = self.formula(statistics, per_token, shared, counted)
            return (outcome.losses * weights).sum(), outcome

        differentiate = jax.value_and_grad(weighted_sum, argnums=(0, 1), has_aux=True)
        (_, outcome), (cotangents, d_extras) = differentiate(
            softmax.statistics(), derivatives.select(extras, wanted)
        )
        if self.needs.stops_entropy:
            cotangents = cotangents._replace(entropy=None)
        terms = softmax.coefficients(cotangents, projection.transform, projection.vocab.size)
        return Pullback(outcome, d_extras, terms.bound(), lambda factor: write(terms.times(factor)))

    def _bytes_per_row(self, backend: Backend, hidden: jax.Array, projection: Projection) -> int:
        return projection.vocab.width * backend.bytes_per_logit(hidden.dtype, self.needs)
