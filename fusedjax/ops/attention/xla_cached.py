"""Attention from new tokens to the keys and values that a cache holds, a block at a time.

In einsums, `b` is the batch, `n` the key head, `g` the query head within its group, `q` and `k`
the query and key within their blocks, and `d` the feature.
"""

import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from fusedjax._base import varying
from fusedjax.ops.attention.xla import wide_dot


class KeyValues(NamedTuple):
    """An attention layer's state, each `[batch, key_heads, max_length, head_dim]`."""

    keys: jax.Array
    values: jax.Array


# One trace for all layers.
@functools.partial(jax.jit, static_argnames=("window", "scale", "softcap", "max_block"))
def cached_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    state: KeyValues,
    slots: jax.Array,
    sinks: jax.Array | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    max_block: int = 512,
) -> tuple[jax.Array, KeyValues]:
    """Stores the new keys and values, and attends from each token to its slot and those before.

    Args:
        query: `[batch, length, heads, head_dim]`.
        key: `[batch, length, key_heads, head_dim]`.
        value: Like `key`.
        state: The keys and values of earlier calls.
        slots: `[batch, length]`. A token whose slot is outside the cache is not stored, and its
            output means nothing.
        sinks: As in `attention`.
        window: The most tokens to attend to, the token itself included.
        scale: As in `attention`.
        softcap: Likewise.
        max_block: A head holds scores for this many queries by this many keys.
    """
    if query.size == 0:
        return query, state
    state = KeyValues(_store(state.keys, key, slots), _store(state.values, value, slots))
    batch, length, heads, head_dim = query.shape
    key_heads, room = state.keys.shape[1:3]
    blocks = -(-length // max_block)
    block = -(-length // blocks)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, blocks * block - length)] + [(0, 0)] * (x.ndim - 2), "edge")
        return x.reshape(batch, blocks, block, *x.shape[2:])

    grouped = query.reshape(batch, length, key_heads, heads // key_heads, head_dim)
    # Few queries take many keys at once, so that a decoding step has no inner loop.
    key_block = min(max_block**2 // block, room)
    options = min(window or room, room), key_block, scale or head_dim**-0.5, softcap
    output = jax.lax.map(
        lambda each: _attend(options, *each, state, sinks),
        (jnp.einsum("biqngd->ibngqd", split(grouped)), jnp.einsum("biq->ibq", split(slots))),
    )
    output = jnp.einsum("ibngqd->biqngd", output).reshape(batch, blocks * block, heads, head_dim)
    return output[:, :length], state


@jax.vmap
def _store(stored: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    return stored.at[:, slots].set(new.swapaxes(0, 1), mode="drop", wrap_negative_indices=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(
    options: Any, query: jax.Array, slots: jax.Array, state: KeyValues, sinks: jax.Array | None
) -> jax.Array:
    """Returns the output of one block of queries, `[batch, key_heads, group, block, head_dim]`."""
    (window, key_block, scale, softcap), room = options, state.keys.shape[2]
    last = slots[:, None, None, :, None]
    zeros = jnp.zeros_like(query, jnp.promote_types(query.dtype, jnp.float32))
    # Finite, so that a block in which a query sees nothing gives no NaN, and later decays to 0.
    floor = jnp.finfo(zeros.dtype).min / 2

    def add_keys(column: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = carry
        # The last block overlaps the one before it, since padding would copy the whole cache.
        start = jnp.minimum(column * key_block, room - key_block)
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, key_block, axis=2) for x in state)
        index = start + jnp.arange(key_block)
        visible = (index >= column * key_block) & (last - window < index) & (index <= last)
        scores = wide_dot("bngqd,bnkd->bngqk", query, keys) * scale
        scores = scores if softcap is None else softcap * jnp.tanh(scores / softcap)
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = wide_dot("bngqk,bnkd->bngqd", weights.astype(values.dtype), values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), weighted * decay + added

    empty: tuple[jax.Array, ...] = zeros[..., :1] + floor, zeros[..., :1], zeros
    if sinks is not None:  # A sink is a first key, whose value is 0.
        peak = jnp.maximum(empty[1] + sinks.reshape(1, *query.shape[1:3], 1, 1), floor)
        empty = peak.astype(zeros.dtype), empty[1] + 1, zeros
    if key_block == room:
        _, total, weighted = add_keys(0, empty)
    else:
        first_key = jnp.maximum(jnp.where(slots < 0, room, slots).min() - window + 1, 0)
        last_key = jnp.minimum(slots.max(), room - 1)
        empty = varying.along(varying.axes_of((slots, state)), empty)
        _, total, weighted = jax.lax.fori_loop(
            first_key // key_block, last_key // key_block + 1, add_keys, empty
        )
    # The total is 0 for padding, and at least 1 for a query that saw a key.
    return (weighted / jnp.maximum(total, 1)).astype(query.dtype)


@_attend.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "A model cannot be differentiated while it uses a cache. To train on sampled tokens, call "
        "it again on the whole rows, without `cache`."
    )
