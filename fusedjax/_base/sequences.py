"""The bounds and sums of a batch's sequences, each a run of one id along the last axis."""

import jax
import jax.numpy as jnp

from fusedjax._base import varying

# Up to here, which covers any default chunk, comparing all tokens with each other is one small
# fused kernel. A scan is dozens.
MOST_COMPARISONS = 2**25


def is_start(ids: jax.Array) -> jax.Array:
    """Returns whether each token is the first of its run."""
    return (ids != jnp.roll(ids, 1, axis=-1)) | (_positions(ids) == 0)


def sequence_starts(segment_ids: jax.Array) -> jax.Array:
    """Returns the index of the first token of each token's sequence, `[batch, length]`.

    A sequence is a run of one id, so an id that comes back later starts a new one. Each padding
    token is a sequence by itself.
    """
    is_first = is_start(segment_ids) | (segment_ids == 0)
    return jax.lax.cummax(jnp.where(is_first, _positions(segment_ids), 0), axis=1)


def sequence_ends(segment_ids: jax.Array) -> jax.Array:
    """As `sequence_starts`, for the last token."""
    return segment_ids.shape[1] - 1 - sequence_starts(segment_ids[:, ::-1])[:, ::-1]


def totals(values: jax.Array, ids: jax.Array | None) -> jax.Array:
    """Gives each token the sum of its sequence's values. Without `ids`, a row is one sequence."""
    if ids is None or values.size == 0:
        return jnp.broadcast_to(values.sum(axis=-1, keepdims=True), values.shape)
    if values.size * values.shape[-1] <= MOST_COMPARISONS:
        return jnp.where(_same_run(ids), values[..., None, :], 0).sum(axis=-1)
    return _run_totals(*varying.alike((values, ids)))


def _same_run(ids: jax.Array) -> jax.Array:
    runs = jnp.cumsum(is_start(ids), axis=-1, dtype=jnp.int32)
    return runs[..., :, None] == runs[..., None, :]


# `segment_sum` and the gradient of a gather add with atomics, so their bits vary between calls.
# Differences of a cumulative sum would lose digits, and spread one sequence's NaN to the rest.
@jax.custom_vjp
@jax.jit
def _run_totals(values: jax.Array, ids: jax.Array) -> jax.Array:
    def join(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1] + right[1])

    starts, axis = is_start(ids), ids.ndim - 1
    _, so_far = jax.lax.associative_scan(join, (starts, values), axis=axis)
    ends = jnp.where(jnp.roll(starts, -1, axis=axis), _positions(ids), ids.shape[-1])
    return jnp.take_along_axis(so_far, jax.lax.cummin(ends, axis, reverse=True), axis, mode="clip")


# The map is linear, and is its own transpose.
_run_totals.defvjp(
    lambda values, ids: (_run_totals(values, ids), ids),
    lambda ids, cotangent: (_run_totals(cotangent, ids), None),
)


def _positions(ids: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
