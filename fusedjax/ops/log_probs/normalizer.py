"""The logsumexp of rows that have no label."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax.ops.log_probs.softmax import Partials, Softmax
from fusedjax.ops.log_probs.vocabulary import Vocabulary


class Normalizer(NamedTuple):
    """Each row's logsumexp, in two parts so that large logits lose no digits."""

    maximum: jax.Array
    log_total: jax.Array

    @classmethod
    def of_logits(cls, logits: jax.Array, vocab: Vocabulary) -> Self:
        """Reduces whole rows with XLA."""
        maximum = vocab.max(logits.max(axis=1))
        return cls(maximum, jnp.log(vocab.sum(jnp.exp(logits - maximum[:, None]).sum(axis=1))))

    @classmethod
    def of_partials(cls, partials: Partials, kept_out: jax.Array | float = -jnp.inf) -> Self:
        """Joins this shard's tiles, and the logit that was kept out of them, if any."""
        logit = jnp.zeros_like(partials.total[0]) + kept_out
        softmax = Softmax.of_partials(partials, logit, jnp.zeros_like(logit, int), Vocabulary.of(1))
        return cls(softmax.maximum, softmax.log_total)

    def joined(self, vocab: Vocabulary) -> Self:
        """Turns this shard's into that of the whole vocabulary."""
        if not vocab.axes:
            return self
        maximum = vocab.max(self.maximum)
        # A shard of nothing but banned logits has no total.
        log_total = jnp.where(self.maximum == -jnp.inf, 0, self.log_total)
        total = vocab.sum(jnp.exp((self.maximum - maximum) + log_total))
        return type(self)(maximum, jnp.log(total))

    def log_softmax(self, logits: jax.Array) -> jax.Array:
        """Normalises the logits."""
        return (logits - self.maximum[:, None]) - self.log_total[:, None]
