"""A decoding step in plain JAX. It gathers a few pages at a time, up to the longest row's last.

In einsums, `i` is an entry or a slot, `m` its member, `n` the key head, `g` the query head within
its group, `k` the key and `d` the feature.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.rows import put
from fusedjax.ops.decoding.pages import Extras, Options, Pool, Tables

_TOKENS_A_STEP = 128


def step(
    options: Options, projected: jax.Array, pool: Pool, tables: Tables, extras: Extras
) -> tuple[jax.Array, Pool]:
    """As `decoding_attention`."""
    _, key_heads, head_dim = pool.keys.shape
    slots, ages, wide = len(projected), tables.ages, wide_dtype(projected.dtype)
    heads = projected.reshape(slots, -1, head_dim)
    query, (key, value) = heads[:, : -2 * key_heads], jnp.split(heads[:, -2 * key_heads :], 2, 1)
    if options.is_gated:
        query, gate = query[:, 0::2], query[:, 1::2]
    query = _prepared(query, extras.query_scale, extras.turns, options)
    key = _prepared(key, extras.key_scale, extras.turns, options)
    query = query.reshape(slots, key_heads, -1, head_dim)
    # Stored before anything is read, or XLA would copy the pool for the readers.
    column = ages // options.page % tables.own_pages.shape[1]
    page = jnp.take_along_axis(tables.own_pages, column[:, None], axis=1)[:, 0]
    pool = store(
        pool, jnp.where(ages < 0, -1, page * options.page + ages % options.page), key, value
    )

    own = _attend(options, query[:, None], pool, tables.own_pages, ages, ages.clip(max=0)[:, None])
    itself = _scores(options, jnp.einsum("ingd,ind->ing", query.astype(wide), key.astype(wide)))
    parts = [
        _attend_to_prompts(options, query, pool, tables),
        [each[:, 0] for each in own],
        [jnp.broadcast_to(value[:, :, None].astype(wide), query.shape), itself],
    ]
    if extras.sinks is not None:
        sinks = jnp.broadcast_to(extras.sinks.reshape(key_heads, -1), itself.shape)
        parts.append([jnp.zeros(query.shape, wide), sinks.astype(wide)])
    outputs, logsumexps = (jnp.stack(each) for each in zip(*parts, strict=True))
    output = (outputs * jax.nn.softmax(logsumexps, 0)[..., None]).sum(0).reshape(slots, -1)
    if options.is_gated:
        output *= jax.nn.sigmoid(gate.astype(wide)).reshape(slots, -1)
    output = jnp.where(ages[:, None] >= 0, output, 0).astype(projected.dtype)
    return output, pool


def store(pool: Pool, places: jax.Array, key: jax.Array, value: jax.Array) -> Pool:
    """Writes each token, `[tokens, key_heads, head_dim]`, unless its place is negative."""
    return Pool._make(
        put(stored, places, new) for stored, new in zip(pool, (key, value), strict=True)
    )


def _prepared(x: jax.Array, scale: Any, turns: Any, options: Options) -> jax.Array:
    """Normalises and turns `[slots, heads, head_dim]`, rounding after each as a trainer does."""
    wide = wide_dtype(x.dtype)
    if scale is not None:
        y = x.astype(wide)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + options.epsilon)
        x = (y * (scale.astype(wide) + options.offset)[None, None]).astype(x.dtype)
    if turns is None:
        return x
    cos, sin, pairs = turns[:, :1], turns[:, 1:], turns.shape[2]
    first, second, rest = jnp.split(x.astype(wide), (pairs, 2 * pairs), axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin, rest
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def _scores(options: Options, products: jax.Array) -> jax.Array:
    scores, cap = products * options.scale, options.softcap
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def _attend_to_prompts(
    options: Options, query: jax.Array, pool: Pool, tables: Tables
) -> list[jax.Array]:
    """Returns each slot's output and logsumexp."""
    pages, lengths, members, _, ages = tables
    places = jnp.arange(members.size, dtype=jnp.int32).reshape(members.shape)
    place = put(jnp.zeros_like(ages), members, places)
    if members.size > 2 * len(ages):
        # While rows wait, most members hold no slot. Each slot then reads its prompt by itself.
        entry = place // members.shape[1]
        found = _attend(options, query[:, None], pool, pages[entry], lengths[entry], ages[:, None])
        return [each[:, 0] for each in found]
    since = jnp.where(members >= 0, ages[members], -1)
    found = _attend(options, query[members], pool, pages, lengths, since)
    return [jax.lax.collapse(each, 0, 2)[place] for each in found]


def _attend(
    options: Options,
    query: jax.Array,
    pool: Pool,
    table: jax.Array,
    lengths: jax.Array,
    since: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and logsumexp of `[items, members, key_heads, group, head_dim]` queries.

    `since` counts the tokens that lie between an item's last and each member's new one. It is
    negative for a member that is absent.
    """
    wide, page = wide_dtype(query.dtype), options.page
    lengths = jnp.where((since >= 0).any(1), lengths, 0)[:, None]
    first = jnp.zeros_like(since)
    if options.window is not None:
        first = jnp.maximum(lengths + since - options.window + 1, 0)
    low = jnp.where(since >= 0, first, lengths).min(1, keepdims=True) // page
    count = min(max(_TOKENS_A_STEP // page, 1), table.shape[1])
    pages = Pool._make(each.reshape(-1, page, *each.shape[1:]) for each in pool)
    zeros = jnp.zeros(query.shape, wide)
    # Finite, so that a block in which a query sees nothing gives no NaN, and later decays to 0.
    floor = jnp.finfo(wide).min / 2

    def add_pages(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = carry
        columns = low + index * count + jnp.arange(count)[None]
        ids = jnp.take_along_axis(table, columns % table.shape[1], axis=1)
        keys, values = (jax.lax.collapse(each.at[ids].get(mode="clip"), 1, 3) for each in pages)
        tokens = columns[:, :1] * page + jnp.arange(count * page)[None]
        # A page's tail is what an earlier row left, and a weight of 0 would not cancel a NaN.
        values = jnp.where((tokens < lengths)[..., None, None], values, 0)
        is_seen = (tokens < lengths)[:, None] & (tokens[:, None] >= first[..., None])
        products = jnp.einsum("imngd,iknd->imngk", query, keys, preferred_element_type=wide)
        scores = jnp.where(is_seen[:, :, None, None], _scores(options, products), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights, decay = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
        rounded = weights.astype(values.dtype)
        added = jnp.einsum("imngk,iknd->imngd", rounded, values, preferred_element_type=wide)
        return new_peak, total * decay + weights.sum(-1), weighted * decay[..., None] + added

    empty = varying.along(varying.axes_of(query), (zeros[..., 0] + floor, zeros[..., 0], zeros))
    steps = -((low * page - lengths).min() // (count * page))
    peak, total, weighted = jax.lax.fori_loop(0, steps, add_pages, empty)
    return weighted / jnp.where(total == 0, 1, total)[..., None], peak + jnp.log(total)
