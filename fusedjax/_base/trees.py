"""Rows of sequences that share their prefixes, as the ops that mix tokens read them.

A row holds trees, each laid out depth first, and then its padding. A run is a stretch in which
each token follows its parent. A branch is a run that hangs from an earlier token, its fork.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Trees(NamedTuple):
    """Three int32 arrays of `[rows, length]`, which `Packing` describes."""

    positions: jax.Array
    parents: jax.Array
    ends: jax.Array

    @property
    def indices(self) -> jax.Array:
        """Each token's place in its row."""
        return jnp.zeros_like(self.ends) + jnp.arange(self.ends.shape[1], dtype=jnp.int32)[None]

    @property
    def is_real(self) -> jax.Array:
        """Whether each token is not padding."""
        return self.ends >= 0

    @property
    def starts_branch(self) -> jax.Array:
        """Whether each token has a parent that is not the token before it."""
        return (self.parents >= 0) & (self.parents != self.indices - 1)

    @property
    def is_fork(self) -> jax.Array:
        """Whether each token has several children. The first is the token after it."""
        parents, ends = (jnp.roll(each, -1, axis=1) for each in (self.parents, self.ends))
        return (parents == self.indices) & (ends < self.ends)

    @property
    def run_starts(self) -> jax.Array:
        """The first token of each token's run. A padding token is a run by itself."""
        is_first = (self.parents < 0) | self.starts_branch
        return jax.lax.cummax(jnp.where(is_first, self.indices, 0), axis=1)


def most_cuts(length: int) -> int:
    """Returns how many forks and branches a row may have, together.

    The delta rule ends a chunk at each, and must know how many chunks there can be as it compiles.
    """
    return length // 64 + 16


def most_open_forks(length: int) -> int:
    """Returns how many forks can await a branch at once. Each one's largest branch comes last."""
    return most_cuts(length).bit_length()


def find_marks(is_marked: jax.Array, count: int) -> jax.Array:
    """Returns the places of each row's first `count` marks, and then the row's length."""
    so_far = jnp.cumsum(is_marked, axis=1, dtype=jnp.int32)
    return count_at_most(so_far, count)


def count_at_most(rising: jax.Array, count: int) -> jax.Array:
    """Returns how many entries of each sorted row are at most 0, 1, ..., `count - 1`."""
    levels = jnp.arange(count, dtype=jnp.int32)
    # Unrolled, the search is one fused kernel and not a loop of them.
    search = functools.partial(jnp.searchsorted, v=levels, side="right", method="scan_unrolled")
    return jax.vmap(search)(rising).astype(jnp.int32)


def look_up(table: jax.Array, places: jax.Array) -> jax.Array:
    """Returns entries of each row of an integer table, and -1 for a place outside it."""
    places = jnp.where(places < 0, table.shape[1], places)
    return jnp.take_along_axis(table, places, axis=1, mode="fill", fill_value=-1)
