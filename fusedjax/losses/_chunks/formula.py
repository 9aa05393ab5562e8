"""A loss that is a formula of each row's statistics, so that it needs no kernel of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from fusedjax._core import derivatives
from fusedjax._core.softmax import Needs, Statistics
from fusedjax.losses._chunks.backends import Backend
from fusedjax.losses._chunks.one_pass import Extras, Operands, Pullback
from fusedjax.losses._chunks.schedule import chunk_rows


@dataclasses.dataclass(frozen=True)
class FormulaLoss:
    """A `ChunkLoss` whose per-token extras are the labels.

    Attributes:
        formula: Takes the statistics and the shared extras, and returns each row's loss.
        needs: The optional statistics that it reads.
        chunk_size: What the caller asked for.
    """

    formula: Callable[[Statistics, Any], jax.Array]
    needs: Needs
    chunk_size: int | None

    def chunk_rows(self, backend: Backend, operands: Operands) -> int:
        hidden, projection, _ = operands
        bytes_per_row = projection.vocab_size * backend.bytes_per_logit(hidden.dtype, self.needs)
        return chunk_rows(len(hidden), self.chunk_size, bytes_per_row)

    def losses(self, backend: Backend, chunk: Operands) -> jax.Array:
        rows, projection, (labels, shared) = chunk
        softmax = backend.softmax(projection, rows, labels, self.needs)
        return self.formula(softmax.statistics(), shared)

    def pull_back(
        self, backend: Backend, chunk: Operands, weights: jax.Array, wanted: Extras
    ) -> Pullback:
        rows, projection, extras = chunk
        softmax, write = backend.softmax_for_gradient(
            projection, rows, extras.per_token, self.needs
        )

        def weighted_sum(statistics: Statistics, selected: Extras) -> tuple[jax.Array, jax.Array]:
            losses = self.formula(statistics, derivatives.merge(selected, extras, wanted).shared)
            return (losses * weights).sum(), losses

        differentiate = jax.value_and_grad(weighted_sum, argnums=(0, 1), has_aux=True)
        (_, losses), (cotangents, d_extras) = differentiate(
            softmax.statistics(), derivatives.select(extras, wanted)
        )
        terms = softmax.coefficients(cotangents, projection.transform, projection.vocab_size)
        return Pullback(losses, d_extras, terms.bound(), lambda factor: write(terms.times(factor)))
