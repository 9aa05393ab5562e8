"""The arrays and options of a decoding step.

A slot runs one row. The row's prompt lies in an entry, which its whole group shares, and the tokens
that follow lie in the slot's own pages. A table's row is a ring: token `t` lies in the page at
column `t // page % columns`, so with a window the newest page replaces the oldest.
"""

from typing import NamedTuple

import jax


class Pool(NamedTuple):
    """A layer's pages, one after another, each `[pages * page, key_heads, head_dim]`."""

    keys: jax.Array
    values: jax.Array


class Tables(NamedTuple):
    """Where each row's tokens lie. All layers that have one window share these.

    Attributes:
        prompt_pages: `[entries, columns]`.
        prompt_lengths: `[entries]`.
        members: The slot of each row of an entry's group, or -1, `[entries, group]`.
        own_pages: `[slots, columns]`.
        ages: How many tokens of its own each slot holds, or -1 if it is idle.
    """

    prompt_pages: jax.Array
    prompt_lengths: jax.Array
    members: jax.Array
    own_pages: jax.Array
    ages: jax.Array


class Extras(NamedTuple):
    """What the step does to the queries and keys first, and its sinks.

    Attributes:
        query_scale: That of an RMSNorm over each query head, `[head_dim]`.
        key_scale: Likewise.
        turns: RoPE's cosines and sines, `[slots, 2, pairs]`.
        sinks: `[heads]`.
    """

    query_scale: jax.Array | None = None
    key_scale: jax.Array | None = None
    turns: jax.Array | None = None
    sinks: jax.Array | None = None


class Options(NamedTuple):
    """The static options.

    Attributes:
        page: The tokens of a page. A power of two, from 16 up.
        is_gated: Whether each query head is followed by the logits of a gate on its output.
        epsilon: That of the norms.
        offset: What the norms add to their scales.
    """

    page: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    is_gated: bool = False
    epsilon: float = 0.0
    offset: float = 0.0

    def heads(self, projected: jax.Array, pool: Pool) -> int:
        """Returns how many query heads come before the keys and values in `[slots, features]`."""
        _, key_heads, head_dim = pool.keys.shape
        return (projected.shape[1] // head_dim - 2 * key_heads) // (1 + self.is_gated)
