"""What the layers remember of the rows that `generate` is running."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.rows import put
from fusedjax.models._common.cache import AttentionState, is_attention
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.paged import Paged
from fusedjax.models._common.sharding import keep_split
from fusedjax.models._generation.capacity import Capacity
from fusedjax.ops.decoding.pages import Pool


class Storage(NamedTuple):
    """Each layer's state. The first axis of every leaf has one shard after another.

    Attributes:
        layers: With `Paged` in place of each attention's state, and the others for each slot.
        prompts: Those others at the end of each entry's prompt.
    """

    layers: tuple[Any, ...]
    prompts: tuple[Any, ...]

    @classmethod
    def empty(cls, model: Decoder, plan: Capacity) -> Self:
        def paged(state: Any) -> Any:
            if not isinstance(state, AttentionState):
                return state
            _, key_heads, _, head_dim = state.keys.shape
            shape = plan.shards * plan.pool_pages(state.window) * plan.page, key_heads, head_dim
            zeros = keep_split(model.axes, jnp.zeros(shape, state.keys.dtype), "batch", "heads")
            return Paged(Pool(zeros, zeros), plan.page, state.window)

        slots, entries = (
            jax.tree.map(paged, fresh_states(model, plan, count), is_leaf=is_attention)
            for count in (plan.slots, plan.entries)
        )
        return cls(slots, unpaged(entries))

    def forked(self, plan: Capacity, entries: jax.Array, is_new: jax.Array) -> Self:
        """Starts each new slot from its prompt's states. Both arrays are `[shards, slots]`."""
        if not jax.tree.leaves(self.prompts):
            return self
        # One at a time, since most rounds start few rows, and the states are large.
        order = jnp.argsort(~is_new, axis=1, stable=True)

        def fork(turn: jax.Array, states: Any) -> Any:
            slot, is_due = order[:, turn], turn < is_new.sum(1)
            entry = jnp.take_along_axis(entries, slot[:, None], axis=1)[:, 0]

            def copy(own: jax.Array, stored: jax.Array) -> jax.Array:
                rows = jax.vmap(lambda each, at: each[at])(by_shard(plan, stored), entry)
                return put_by_shard(plan, own, jnp.where(is_due, slot, -1)[:, None], rows)

            return jax.tree.map(copy, states, self.prompts)

        states = jax.lax.fori_loop(0, is_new.sum(1).max(), fork, unpaged(self.layers))
        return self._replace(layers=with_pages(states, self.layers, lambda each: each))


def fresh_states(model: Decoder, plan: Capacity, rows: int) -> tuple[Any, ...]:
    """Returns the states of that many rows a shard. XLA never makes those that go unread."""
    return model.init_cache(plan.shards * rows, plan.length + plan.steps).layers


def unpaged(layers: Any) -> Any:
    """Returns the states that are not attention's."""
    return jax.tree.map(lambda each: None if _is_paged(each) else each, layers, is_leaf=_is_paged)


def with_pages(states: Any, layers: Any, change: Callable[[Paged], Paged]) -> Any:
    """Returns `states`, with the changed pages of `layers` in the places of attention's."""
    return jax.tree.map(
        lambda own, other: change(own) if _is_paged(own) else other,
        layers,
        states,
        is_leaf=_is_paged,
    )


def using(plan: Capacity, **by_window: list[Any]) -> Callable[[Paged], Paged]:
    """Returns what gives a layer the places or the tables of its window."""
    ((name, each),) = by_window.items()
    return lambda paged: dataclasses.replace(
        paged, **{name: each[plan.windows.index(paged.window)]}
    )


def by_shard(plan: Capacity, array: jax.Array) -> jax.Array:
    return array.reshape(plan.shards, len(array) // plan.shards, *array.shape[1:])


def put_by_shard(plan: Capacity, array: jax.Array, places: jax.Array, rows: jax.Array) -> jax.Array:
    """Sets each shard's `places`, `[shards, count]`, to its part of `rows`."""
    return jax.vmap(put)(by_shard(plan, array), places, by_shard(plan, rows)).reshape(array.shape)


def _is_paged(node: Any) -> bool:
    return isinstance(node, Paged)
