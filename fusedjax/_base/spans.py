"""Where each token lies among its row's sequences, for the ops that carry a state along a row."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.sequences import sequence_starts
from fusedjax._base.trees import Trees


class Spans(NamedTuple):
    """Two int32 arrays of `[batch, length]`.

    Attributes:
        numbers: How many of the row's sequences came before the token's own. Padding has the
            number of the sequence before it, or 0, so that a state passes through it.
        offsets: How many tokens of its sequence came before it, or -1 for padding.
    """

    numbers: jax.Array
    offsets: jax.Array

    @classmethod
    def of(cls, segment_ids: jax.Array | None, shape: tuple[int, ...]) -> Self:
        """Without `segment_ids`, each row is one sequence."""
        index = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        if segment_ids is None:
            return cls(jnp.zeros_like(index), index)
        return cls._of_offsets(
            jnp.where(segment_ids != 0, index - sequence_starts(segment_ids), -1)
        )

    @classmethod
    def of_trees(cls, trees: Trees) -> Self:
        """A tree counts as one sequence, and a token's offset is its distance from the root."""
        return cls._of_offsets(jnp.where(trees.is_real, trees.positions, -1))

    @classmethod
    def _of_offsets(cls, offsets: jax.Array) -> Self:
        return cls(jnp.maximum(jnp.cumsum(offsets == 0, axis=1, dtype=jnp.int32) - 1, 0), offsets)
