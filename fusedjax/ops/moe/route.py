"""Lays the choices out as rows, in tiles that each belong to one expert."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base import rows


class Route(NamedTuple):
    """An expert's last tile is padded. There are as many tiles as any routing could need.

    Attributes:
        slots: Each choice's row, or -1 if it has no expert, `[tokens, k]`.
        choices: Each row's choice, or -1.
        experts: Each tile's expert.
        used: How many of the first tiles hold rows, `[1]`. Nothing reads or writes the others.
        bounds: Each expert's first row, and the one after its last, `[experts, 2]`.
    """

    slots: jax.Array
    choices: jax.Array
    experts: jax.Array
    used: jax.Array
    bounds: jax.Array

    @classmethod
    def sorted(cls, ids: jax.Array, count: int, height: int) -> Self:
        """Returns the route of `[tokens, k]` ids, among that many experts."""
        flat = ids.ravel()
        order, firsts, ranks = rows.by_key(flat, count)
        sizes = jnp.diff(firsts)
        tiles = -(-sizes // height)
        ends = jnp.cumsum(tiles, dtype=jnp.int32)
        starts = (ends - tiles) * height
        busiest = min(count, ids.size)
        every_tile = jnp.arange(busiest + (ids.size - busiest) // height, dtype=jnp.int32)
        experts = (every_tile[:, None] >= ends[None, :-1]).sum(1, dtype=jnp.int32)
        within = (every_tile * height - starts[experts])[:, None]
        within += jnp.arange(height, dtype=jnp.int32)[None]
        places = jnp.where(within < sizes[experts, None], firsts[experts, None] + within, -1)
        slots = jnp.where((flat >= 0) & (flat < count), starts[flat] + ranks, -1)
        choices = rows.take(order, places.ravel(), -1)
        bounds = jnp.stack([starts, starts + sizes], 1)
        return cls(slots.reshape(ids.shape), choices, experts, ends[-1:], bounds)

    @classmethod
    def unsorted(cls, ids: jax.Array, count: int, height: int) -> Self:
        """Gives each choice a tile. One token then needs no sort, but has no weights' gradient."""
        flat, index = ids.ravel(), jnp.arange(ids.size, dtype=jnp.int32)
        has_expert = (flat >= 0) & (flat < count)
        ends = jnp.cumsum(has_expert, dtype=jnp.int32)
        slots = jnp.where(has_expert, (ends - 1) * height, -1).reshape(ids.shape)
        choices = rows.take(index, (ends[None] <= index[:, None]).sum(1, jnp.int32), -1)
        experts, bounds = flat[choices].clip(0, count - 1), jnp.zeros((count, 2), jnp.int32)
        choices = jnp.pad(choices[:, None], ((0, 0), (0, height - 1)), constant_values=-1)
        return cls(slots, choices.ravel(), experts, ends[-1:], bounds)

    @property
    def height(self) -> int:
        return len(self.choices) // len(self.experts)

    @property
    def tokens(self) -> jax.Array:
        """Each row's token, or -1."""
        return self.choices // self.slots.shape[1]
