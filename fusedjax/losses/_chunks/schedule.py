"""Packs the counted tokens into chunks, and visits only the chunks that hold any."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from fusedjax._core import hardware, tokens, varying

Carry = TypeVar("Carry")
Tree = TypeVar("Tree")

# What a default chunk may spend on logits.
_LOGITS_BYTES = 2**30
# Past this, matmuls gain little and masked tokens are skipped more coarsely.
_MOST_ROWS = 4096
_MOST_ROWS_ON_CPU = 512
_TILE_ROWS = 128


def chunk_rows(
    count: int, requested: int | None, bytes_per_row: int, most: int = _MOST_ROWS
) -> int:
    """Returns how many of `count` tokens go in each chunk."""
    if requested is not None:
        return min(requested, count)
    is_cpu = hardware.find_gpu() is None and jax.default_backend() == "cpu"
    most = _MOST_ROWS_ON_CPU if is_cpu else most
    while most > _TILE_ROWS and most * bytes_per_row > _LOGITS_BYTES:
        most //= 2
    # Equal chunks, so that a few tokens over a multiple do not cost a whole chunk more.
    rows = ceil_div(count, ceil_div(count, most))
    return rows if rows <= _TILE_ROWS else ceil_div(rows, _TILE_ROWS) * _TILE_ROWS


def ceil_div(top: int, bottom: int) -> int:
    """Divides, rounding up."""
    return -(-top // bottom)


class Chunk(NamedTuple):
    """One chunk's tokens.

    The last chunk is filled out with copies of a counted token, which get no weight. Zeros or an
    uncounted token could give NaN, and a weight of 0 would not remove that.
    """

    positions: jax.Array
    counted: jax.Array

    def take(self, tree: Tree) -> Tree:
        """Returns this chunk's rows of each array in `tree`."""
        return jax.tree.map(lambda array: _rows(array, self.positions), tree)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The counted tokens, in their order, cut into chunks."""

    counted: jax.Array  # [tokens]
    slots: jax.Array  # [tokens]: where each counted token went
    chunks: Chunk  # Stacked.
    is_active: jax.Array  # [chunks]

    @classmethod
    def of(cls, counted: jax.Array, rows: int, lockstep: varying.AxisNames = frozenset()) -> Self:
        """Makes chunks of `rows` tokens. Shards along the `lockstep` axes skip the same ones."""
        count = ceil_div(counted.size, rows)
        places = jnp.arange(count * rows, dtype=jnp.int32)
        slots = jnp.cumsum(counted, dtype=jnp.int32) - 1
        positions = jnp.full_like(places, jnp.argmax(counted))
        positions = positions.at[jnp.where(counted, slots, places.size)].set(
            places[: counted.size], mode="drop"
        )
        is_filled = (places <= slots[-1]).reshape(count, rows)
        is_active = is_filled[:, 0]
        if lockstep:
            is_active = jax.lax.pmax(is_active.astype(jnp.int32), varying.in_order(lockstep)) > 0
        chunks = Chunk(positions.reshape(count, rows), is_filled)
        return cls(counted, jnp.maximum(slots, 0), chunks, is_active)

    def scan(
        self, step: Callable[[Carry, Chunk], tuple[Carry, Any]], carry: Carry
    ) -> tuple[Carry, Any]:
        """Runs `step` on each chunk that holds a counted token.

        Returns:
            The last carry, and the steps' per-row outputs back in the tokens' order, with zeros
            for the tokens that do not count.
        """
        axes = varying.axes_of(self.counted)

        @jax.jit  # Traced once, for both its shapes and its work.
        def visit(carry: Carry, chunk: Chunk) -> tuple[Carry, Any]:
            carry, outputs = step(carry, chunk)
            return carry, varying.along(axes, outputs)

        first = jax.tree.map(lambda stacked: stacked[0], self.chunks)
        _, shapes = jax.eval_shape(visit, carry, first)

        def skip(carry: Carry, chunk: Chunk) -> tuple[Carry, Any]:
            zeros = jax.tree.map(lambda out: jnp.zeros(out.shape, out.dtype), shapes)
            return carry, varying.along(axes, zeros)

        def visit_or_skip(carry: Carry, item: tuple[jax.Array, Chunk]) -> tuple[Carry, Any]:
            return jax.lax.cond(item[0], visit, skip, carry, item[1])

        carry, outputs = jax.lax.scan(visit_or_skip, carry, (self.is_active, self.chunks))
        return carry, self.restore(outputs)

    def restore(self, tree: Tree) -> Tree:
        """Turns each `[chunks, rows, ...]` array into `[tokens, ...]`."""

        def restore_one(stacked: jax.Array) -> jax.Array:
            return tokens.keep(self.counted, _rows(jax.lax.collapse(stacked, 0, 2), self.slots))

        return jax.tree.map(restore_one, tree)


def _rows(array: jax.Array, positions: jax.Array) -> jax.Array:
    return array.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
