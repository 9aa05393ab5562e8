"""Divergences between a student's softmax `q` and a teacher's `p`, and their gradients.

Each is a sum over the vocabulary of terms that are never negative, and vanish where `q = p`. The
two KLs have `q - p` added for that, which sums to 0. A rounding error in either softmax's total
then enters only squared, so a small divergence keeps its digits.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import tokens
from fusedjax.ops.log_probs.softmax import LOG_FLOOR, Normalizer
from fusedjax.ops.log_probs.vocabulary import Vocabulary


class Comparison(NamedTuple):
    """All that a backward pass keeps of two rows of logits, each `[rows]`.

    With `pull = q * d loss / d q`, the gradient of the student's logits is `pull - q * total_pull`.
    """

    student: Normalizer
    teacher: Normalizer
    loss: jax.Array
    total_pull: jax.Array

    def bound(self) -> jax.Array:
        """Returns, for each row, a size that no entry of the gradient exceeds."""
        return 2 * (1 + jnp.abs(self.total_pull))


@dataclasses.dataclass(frozen=True)
class Divergence:
    """One that the kernels know. `beta` is the teacher's share of `jsd`'s mixture."""

    kind: Literal["jsd", "forward_kl", "reverse_kl", "tvd"]
    beta: float = 0.5

    def compare(self, student: jax.Array, teacher: jax.Array, vocab: Vocabulary) -> Comparison:
        """Reduces two `[rows, vocab]` arrays of logits with XLA."""
        own, target = Normalizer.of_logits(student, vocab), Normalizer.of_logits(teacher, vocab)
        terms, pulls = self._terms(own.log_softmax(student), target.log_softmax(teacher))
        return Comparison(own, target, *vocab.sum((terms.sum(axis=1), pulls.sum(axis=1))))

    def gradient(
        self, student: jax.Array, teacher: jax.Array, comparison: Comparison, weights: jax.Array
    ) -> jax.Array:
        """Returns the gradient, by `student`, of the losses' weighted sum."""
        log_q = comparison.student.log_softmax(student)
        _, pulls = self._terms(log_q, comparison.teacher.log_softmax(teacher))
        gradient = pulls - jnp.exp(log_q) * comparison.total_pull[:, None]
        return tokens.keep(weights != 0, gradient * weights[:, None])

    def _terms(self, log_q: jax.Array, log_p: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each column's share of the loss, and its pull."""
        gap = jnp.where(log_q == log_p, 0, log_q - log_p)  # Both may be -inf.
        if self.kind == "jsd":
            return self._jsd_terms(jnp.exp(jnp.maximum(log_q, log_p)), gap)
        q, p = jnp.exp(log_q), jnp.exp(log_p)
        if self.kind == "tvd":
            return jnp.abs(q - p) / 2, jnp.sign(gap) * q / 2
        if self.kind == "forward_kl":
            return (q - p) - jnp.where(p == 0, 0, p * gap), q - p
        pulls = jnp.where(q == 0, 0, q * gap)
        return pulls - (q - p), pulls

    def _jsd_terms(self, larger: jax.Array, gap: jax.Array) -> tuple[jax.Array, jax.Array]:
        # All is relative to the larger probability, so that nothing underflows before a log.
        distance = jnp.minimum(jnp.abs(gap), -LOG_FLOOR)
        smaller = jnp.exp(-distance)
        share = jnp.where(gap > 0, self.beta, 1 - self.beta).astype(gap.dtype)  # The smaller's.
        excess = share * jnp.expm1(-distance)
        log_mixture = jnp.log1p(excess)
        terms = (1 + excess) * log_mixture + share * smaller * distance
        pulls = jnp.where(gap > 0, log_mixture, smaller * (distance + log_mixture))
        return -larger * terms, (self.beta - 1) * larger * pulls
