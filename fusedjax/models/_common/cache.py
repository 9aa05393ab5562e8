"""What a model remembers of the tokens that it has seen, and where new ones go."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks
from fusedjax._base.axes import Dims
from fusedjax.models._common.sharding import ModelMesh, on_host


class TokenSlots(NamedTuple):
    """Where one call's tokens go. Each array is `[batch, length]`.

    Attributes:
        slots: How many tokens of its row came before each token, or -1 for padding.
        positions: Each token's position for RoPE, with a last axis of 3 if it is multimodal.
        is_refused: The tokens that would have raised outside `jit`, and must give NaN.
    """

    slots: jax.Array
    positions: jax.Array
    is_refused: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionState:
    """Keys and values, each `[batch, key_heads, max_length, head_dim]`. `generate` pages them."""

    keys: jax.Array
    values: jax.Array
    window: int | None = dataclasses.field(metadata={"static": True})


def is_attention(state: Any) -> bool:
    return isinstance(state, AttentionState)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """One sequence for each row, without its padding. `model.init_cache` makes one.

    Every leaf has the batch as its first axis, so `jax.tree.map` can repeat or reorder rows. One
    with four axes has heads as its second, which a mesh can split too.

    Attributes:
        layers: A pytree for each layer, which that layer alone makes and reads.
        lengths: How many tokens each row has been given, `[batch]`.
        positions: Each row's next position, `[batch]`. It is `lengths`, unless a call gave its own.
        max_length: How many tokens a row has room for.
    """

    layers: tuple[Any, ...]
    lengths: jax.Array
    positions: jax.Array
    max_length: int = dataclasses.field(metadata={"static": True})


def zeros(shape: tuple[int, ...], dtype: Any, mesh: ModelMesh | None) -> jax.Array:
    """Returns a leaf of an empty cache."""
    if mesh is None:
        return jnp.zeros(shape, dtype)
    return mesh.create(jnp.zeros, shape, dtype, leaf_dims(shape, mesh))


def leaf_dims(shape: tuple[int, ...], mesh: ModelMesh) -> Dims:
    return mesh.dims(shape, "batch", "heads" if len(shape) == 4 else None)


def check_room(cache: Cache, length: int, segment_ids: np.ndarray | None) -> None:
    """Raises what `place` would outside `jit`, for a cache that is on a mesh."""
    added = length if segment_ids is None else (segment_ids != 0).sum(1)
    needed = np.where(added, on_host(cache.lengths) + added, 0).max(initial=0)
    if needed > cache.max_length:
        raise _overflow(cache, needed)
    if segment_ids is not None:
        other_sequences(segment_ids)


def place(
    cache: Cache, length: int, segment_ids: jax.Array | None, positions: jax.Array | None
) -> TokenSlots:
    """Puts each row's next tokens straight after those that the cache holds."""
    shape = len(cache.lengths), length
    is_real = jnp.ones(shape, bool) if segment_ids is None else segment_ids != 0
    before = jnp.cumsum(is_real, axis=1, dtype=jnp.int32) - 1
    slots = jnp.where(is_real, cache.lengths[:, None] + before, -1)
    if positions is None:
        positions = cache.positions[:, None] + before

    is_refused = slots >= cache.max_length
    if segment_ids is None and length > cache.max_length and shape[0]:
        raise _overflow(cache, length)
    if not isinstance(is_refused, jax.core.Tracer) and is_refused.any():
        raise _overflow(cache, int(slots.max()) + 1)
    if segment_ids is not None:
        is_refused |= other_sequences(segment_ids)
    return TokenSlots(slots, positions.astype(jnp.int32), is_refused)


def advance(cache: Cache, placed: TokenSlots, layers: tuple[Any, ...]) -> Cache:
    """Returns the cache after the placed tokens, given the layers' new states."""
    is_real = placed.slots >= 0
    lengths = cache.lengths + is_real.sum(1, dtype=jnp.int32)
    is_last = is_real & (placed.slots == lengths[:, None] - 1)
    # An image's last token lies in its last row and column, and text goes on from the larger.
    latest = placed.positions if placed.positions.ndim == 2 else placed.positions.max(2)
    following = jnp.where(is_last, latest + 1, 0).sum(1, dtype=jnp.int32)
    positions = jnp.where(is_real.any(1), following, cache.positions)
    return Cache(layers, lengths, positions, cache.max_length)


def other_sequences(segment_ids: Any) -> jax.Array:
    """Returns which ids are neither 0 nor 1. Outside `jit`, raises if any is."""
    is_other = (segment_ids != 0) & (segment_ids != 1)
    if not isinstance(is_other, jax.core.Tracer) and is_other.any():
        raise ValueError(
            "A cache holds one sequence in each row, so `segment_ids` must be 1, or 0 for padding. "
            f"Received {np.asarray(segment_ids[is_other])[0]}. Give each sequence its own row."
        )
    return is_other


def check(cache: Any, model: Any, shape: tuple[int, ...]) -> None:
    """Checks that `cache` is one of `model`'s, with a row for each row of tokens of `shape`."""
    if not isinstance(cache, Cache):
        raise TypeError(
            "`cache` must come from `model.init_cache(batch, max_length)`, or from an earlier "
            f"call. Received {checks.describe(cache)}. A call returns `(hidden, cache)`."
        )
    if len(shape) != 2 or cache.lengths.shape != shape[:1]:
        raise ValueError(
            f"With a cache of {cache.lengths.size} rows, `tokens` must be [{cache.lengths.size}, "
            f"length]. Received shape {shape}. For one token a row, pass `tokens[:, None]`."
        )
    wanted = jax.eval_shape(lambda: model.init_cache(shape[0], cache.max_length)).layers
    if _outline(cache.layers) != _outline(wanted):
        raise ValueError(
            f"`cache` must hold this model's state: {_outline(wanted)}. Received "
            f"{_outline(cache.layers)}. Make it with this model's `init_cache`."
        )


def _outline(layers: tuple[Any, ...]) -> str:
    kinds = sorted({checks.describe(leaf) for leaf in jax.tree.leaves(layers)})
    return f"{len(layers)} layers of {' and '.join(kinds)}"


def _overflow(cache: Cache, needed: int) -> ValueError:
    return ValueError(
        f"A row of this cache has room for {cache.max_length} tokens. This call would bring one "
        f"to {needed}. Pass a larger `max_length` to `init_cache`."
    )
