"""Where the sequences in a packed row begin and end."""

import jax
import jax.numpy as jnp

from fusedjax._core import sequences


def sequence_starts(segment_ids: jax.Array) -> jax.Array:
    """Returns the index of the first token of each token's sequence, `[batch, length]`.

    A sequence is a run of one id, so an id that comes back later starts a new one. Each padding
    token is a sequence by itself.
    """
    index = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    is_first = sequences.is_start(segment_ids) | (segment_ids == 0)
    return jax.lax.cummax(jnp.where(is_first, index, 0), axis=1)


def sequence_ends(segment_ids: jax.Array) -> jax.Array:
    """As `sequence_starts`, for the last token."""
    return segment_ids.shape[1] - 1 - sequence_starts(segment_ids[:, ::-1])[:, ::-1]
