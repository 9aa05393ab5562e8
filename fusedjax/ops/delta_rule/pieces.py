"""Cuts rows of trees into pieces, along each of which one state walks.

A piece ends at a fork, where the walk pushes its state onto a stack, or before a branch, which
starts from the top of that stack. A fork's last branch pops it. No chunk spans two pieces.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base.trees import Trees, count_at_most, find_marks, look_up, most_cuts


class Pieces(NamedTuple):
    """int32 arrays of `[batch, pieces]`. The pieces that a row does not need are empty.

    Attributes:
        start: The first token.
        stop: The token after the last.
        first_chunk: How many chunks the pieces before it have.
        reads: The entry of the stack that it starts from, or -1 to go on from the piece before.
        pops: Whether no later piece starts from that entry.
        writes: The entry that keeps its last state, or -1.
        used: How many of the row's pieces are not empty.
    """

    start: jax.Array
    stop: jax.Array
    first_chunk: jax.Array
    reads: jax.Array
    pops: jax.Array
    writes: jax.Array
    used: jax.Array


class Chunks(NamedTuple):
    """As `Pieces`, for `[batch, chunks]`."""

    start: jax.Array
    stop: jax.Array
    reads: jax.Array
    writes: jax.Array


def most_chunks(length: int, chunk: int) -> int:
    """Returns how many chunks a row can have. Each cut adds at most one."""
    return min(-(-length // chunk) + most_cuts(length), length)


def find_pieces(trees: Trees, chunk: int) -> Pieces:
    """Returns the pieces, given the most tokens in a chunk."""
    length = trees.ends.shape[1]
    is_start = (trees.indices == 0) | trees.starts_branch | jnp.roll(trees.is_fork, 1, axis=1)
    edges = find_marks(is_start, most_cuts(length) + 2)
    start, stop = edges[:, :-1], edges[:, 1:]
    is_used = start < stop
    is_branch = look_up(trees.starts_branch.astype(jnp.int32), start) > 0
    fork = look_up(trees.parents, start)
    pops = (is_branch & (look_up(trees.ends, start) == look_up(trees.ends, fork))).astype(jnp.int32)
    pushes = is_used & (look_up(trees.is_fork.astype(jnp.int32), stop - 1) > 0)
    height, chunks = _before(pushes - pops), -(-(stop - start) // chunk)
    reads, writes = jnp.where(is_branch, height - 1, -1), jnp.where(pushes, height - pops, -1)
    count = jnp.broadcast_to(is_used.sum(1, jnp.int32, keepdims=True), start.shape)
    return Pieces(start, stop, _before(chunks), reads, pops, writes, count)


def find_chunks(pieces: Pieces, chunk: int, count: int) -> Chunks:
    """Returns the first `count` chunks of each row."""
    own = Pieces._make(
        look_up(each, count_at_most(pieces.first_chunk, count) - 1) for each in pieces
    )
    within = jnp.arange(count, dtype=jnp.int32)[None] - own.first_chunk
    start = jnp.minimum(own.start + within * chunk, own.stop)
    stop = jnp.minimum(start + chunk, own.stop)
    writes = jnp.where((start < stop) & (stop == own.stop), own.writes, -1)
    return Chunks(start, stop, jnp.where(within == 0, own.reads, -1), writes)


def _before(counts: jax.Array) -> jax.Array:
    return jnp.cumsum(counts, axis=1, dtype=jnp.int32) - counts
