"""Packs the counted tokens into chunks, and visits only the chunks that hold any."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from fusedjax._base import tokens, varying
from fusedjax._base.varying import Tree
from fusedjax._runtime import hardware

Carry = TypeVar("Carry")

# What a default chunk may spend on logits.
_LOGITS_BYTES = 2**30
# Past this, matmuls gain little and masked tokens are skipped more coarsely.
_MOST_ROWS = 4096
_MOST_ROWS_ON_CPU = 512
_TILE_ROWS = 128


def chunk_rows(
    count: int, requested: int | None, bytes_per_row: int, most: int = _MOST_ROWS, span: int = 1
) -> int:
    """Returns how many of `count` tokens go in each chunk, if groups of `span` stay together."""
    if requested is not None:
        return min(requested, count)
    is_cpu = hardware.find_gpu() is None and jax.default_backend() == "cpu"
    most = _MOST_ROWS_ON_CPU if is_cpu else most
    while most > _TILE_ROWS and most * bytes_per_row > _LOGITS_BYTES:
        most //= 2
    # Equal chunks, so that a few tokens over a multiple do not cost a whole chunk more.
    groups = count // span
    rows = span * ceil_div(groups, ceil_div(groups, max(1, most // span)))
    return rows if rows <= _TILE_ROWS else ceil_div(rows, _TILE_ROWS) * _TILE_ROWS


def holds_span(span: int, requested: int | None, bytes_per_row: int) -> bool:
    """Returns whether a chunk can hold `span` tokens. A default one grows to, within limits."""
    if requested is not None:
        return span <= requested
    return span == 1 or (span <= _MOST_ROWS and span * bytes_per_row <= 2 * _LOGITS_BYTES)


def ceil_div(top: int, bottom: int) -> int:
    return -(-top // bottom)


class Chunk(NamedTuple):
    """One chunk's tokens.

    A short chunk is filled out with copies of a counted token, which get no weight. Zeros or an
    uncounted token could give NaN, and a weight of 0 would not remove that.
    """

    start: jax.Array  # How many counted tokens come before it.
    positions: jax.Array
    counted: jax.Array

    def take(self, tree: Tree) -> Tree:
        """Returns this chunk's rows of each array in `tree`."""
        return jax.tree.map(lambda array: _rows(array, self.positions), tree)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The counted tokens, in their order, cut into chunks."""

    counted: jax.Array  # [tokens]
    chunks: Chunk  # Stacked.
    is_active: jax.Array  # [chunks]

    @classmethod
    def of(
        cls,
        counted: jax.Array,
        rows: int,
        lockstep: varying.AxisNames = frozenset(),
        span: int = 1,
    ) -> Self:
        """Makes chunks of `rows` tokens.

        Args:
            counted: `[tokens]`.
            rows: At least `span`.
            lockstep: Shards along these axes skip the same chunks.
            span: The counted ones among each `span` tokens go in one chunk.
        """
        count = ceil_div(counted.size // span, rows // span)
        places = jnp.arange(count * rows, dtype=jnp.int32)
        slots = _slots(counted)
        positions = jnp.full_like(places, jnp.argmax(counted))
        positions = positions.at[jnp.where(counted, slots, places.size)].set(
            places[: counted.size], mode="drop"
        )
        starts, positions = places[::rows], positions.reshape(count, rows)
        is_filled = (places <= slots[-1]).reshape(count, rows)
        if span > 1:
            starts, stops = _whole_groups(slots[span - 1 :: span] + 1, rows, count)
            taken = starts[:, None] + places[None, :rows]
            is_filled = taken < stops[:, None]
            positions = _rows(positions.ravel(), jnp.where(is_filled, taken, 0))
        is_active = is_filled[:, 0]
        if lockstep:
            is_active = jax.lax.pmax(is_active.astype(jnp.int32), varying.in_order(lockstep)) > 0
        return cls(counted, Chunk(starts, positions, is_filled), is_active)

    def scan(
        self,
        step: Callable[[Carry, Chunk], tuple[Carry, Any]],
        make_carry: Callable[[], Carry],
        *,
        peel: bool = False,
    ) -> tuple[Carry, Any]:
        """Runs `step` on each chunk that holds a counted token.

        Args:
            step: Returns the next carry, and a pytree of per-row outputs.
            make_carry: Returns the first carry.
            peel: Whether to compile the first chunk apart. XLA then sees that it adds to zeros,
                and never writes them.

        Returns:
            The last carry, and the outputs, each `[tokens, ...]` with the counted tokens first.
        """
        traced_step = jax.jit(step)  # Traced once, however often it is used below.
        first = jax.tree.map(lambda stacked: stacked[0], self.chunks)
        _, shapes = jax.eval_shape(traced_step, make_carry(), first)

        def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
            array = jnp.zeros((self.chunks.positions.size, *like.shape[1:]), like.dtype)
            own = like.manual_axis_type.varying if like.manual_axis_type else frozenset()
            return varying.along(own | varying.axes_of(self.counted), array)

        def blank() -> tuple[Carry, Any]:
            return make_carry(), jax.tree.map(zeros, shapes)

        def visit(state: tuple[Carry, Any], chunk: Chunk) -> tuple[Carry, Any]:
            carry, outputs = traced_step(state[0], chunk)
            # The next chunk overwrites whatever filled this one out.
            store = functools.partial(
                jax.lax.dynamic_update_slice_in_dim, start_index=chunk.start, axis=0
            )
            return carry, jax.tree.map(store, state[1], outputs)

        def visit_or_skip(state: Any, item: tuple[jax.Array, Chunk]) -> tuple[Any, None]:
            return jax.lax.cond(item[0], visit, lambda state, _: state, state, item[1]), None

        items = (self.is_active, self.chunks)
        if peel:
            state = jax.lax.cond(self.is_active[0], lambda: visit(blank(), first), blank)
            items = jax.tree.map(lambda stacked: stacked[1:], items)
        else:
            state = blank()
        (carry, outputs), _ = jax.lax.scan(visit_or_skip, state, items)
        return carry, jax.tree.map(lambda array: array[: self.counted.size], outputs)

    def map(self, function: Callable[[Chunk], Tree]) -> Tree:
        """Returns `function`'s rows in the tokens' order, and zeros where they do not count."""
        _, outputs = self.scan(lambda _, chunk: (None, function(chunk)), lambda: None)
        return restore(self.counted, outputs)

    def flatten(self, tree: Tree) -> Tree:
        """Turns each `[chunks, rows, ...]` array into `[tokens, ...]`, counted tokens first."""
        return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2)[: self.counted.size], tree)


def restore(counted: jax.Array, tree: Tree) -> Tree:
    """Puts rows that have the counted tokens first back in order, with zeros for the others."""
    slots = jnp.maximum(_slots(counted), 0)
    return jax.tree.map(lambda array: tokens.keep(counted, _rows(array, slots)), tree)


def _whole_groups(ends: jax.Array, rows: int, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns where chunks start and stop, if each takes as many of the next groups as fit."""

    def cut(start: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        stop = jnp.where(ends <= start + rows, ends, 0).max()
        return stop, (start, stop)

    return jax.lax.scan(cut, jnp.zeros_like(ends[0]), length=count, unroll=min(count, 8))[1]


def _slots(counted: jax.Array) -> jax.Array:
    return jnp.cumsum(counted, dtype=jnp.int32) - 1


def _rows(array: jax.Array, positions: jax.Array) -> jax.Array:
    return array.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
