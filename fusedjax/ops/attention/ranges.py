"""Which keys each query sees, and which queries see each key, as ranges of a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base.sequences import sequence_ends, sequence_starts
from fusedjax._base.trees import Trees, look_up

# Whole rows, segment ids, or a packing's trees
Layout = jax.Array | Trees | None


class Options(NamedTuple):
    """A call's static options. `window` is `None` if it would hide nothing."""

    scale: float
    causal: bool
    window: int | None
    softcap: float | None


class Ranges(NamedTuple):
    """What each token meets, as int32 arrays of `[batch, length]`.

    A token meets the tokens from `first` to `last`. For padding, `last` is -1. In a tree that is
    only what lies in its own run, if the other arrays are there to lead on to more runs.

    Attributes:
        bounds: The start of a query's run, or the end of a key's.
        links: The fork that a query's run hangs from, or the last query that descends from a key.
        positions: The distance from the root.
    """

    first: jax.Array
    last: jax.Array
    bounds: jax.Array | None = None
    links: jax.Array | None = None
    positions: jax.Array | None = None


def keys_seen(layout: Layout, shape: tuple[int, ...], options: Options) -> Ranges:
    """Returns the ranges of the queries, given `[batch, length]`."""
    index, starts, ends, is_real = _sequences(layout, shape)
    own = _within(index, starts, index if options.causal else ends, is_real, options)
    if not isinstance(layout, Trees):
        return Ranges(*own)
    return Ranges(*own, starts, look_up(layout.parents, starts), layout.positions)


def seen_by(layout: Layout, shape: tuple[int, ...], options: Options) -> Ranges:
    """Returns the ranges of the keys."""
    index, starts, ends, is_real = _sequences(layout, shape)
    if not isinstance(layout, Trees):
        return Ranges(*_within(index, index if options.causal else starts, ends, is_real, options))
    if options.window is None:  # Laid out depth first, a key's descendants are one range.
        return Ranges(*_within(index, index, layout.ends, is_real, options))
    return Ranges(
        *_within(index, index, ends, is_real, options), ends, layout.ends, layout.positions
    )


def _sequences(layout: Layout, shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Returns each token's index, the first and last token of its run, and whether it is real."""
    index = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
    if layout is None:
        return index, 0 * index, jnp.full_like(index, shape[1] - 1), index >= 0
    if isinstance(layout, Trees):
        # Starts name their runs as ids do, but for 0, which as an id is padding.
        return index, layout.run_starts, sequence_ends(layout.run_starts + 1), layout.is_real
    return index, sequence_starts(layout), sequence_ends(layout), layout != 0


def _within(
    index: jax.Array, first: jax.Array, last: jax.Array, is_real: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array]:
    if options.window is not None:
        first = jnp.maximum(first, index - options.window + 1)
        last = jnp.minimum(last, index + options.window - 1)
    return jnp.where(is_real, first, index.shape[1]), jnp.where(is_real, last, -1)
