"""Attention in plain JAX that holds one block of scores at a time, in both passes.

Each key is seen by one range of queries. That expresses causality, sequences, trees and windows,
and tells the loops which blocks to skip. Only a window in a tree also needs the positions.

In einsums, `b` is the batch, `n` the key head, `g` the query head within its group, `q` and `k`
the query and key within their blocks, and `d` the feature.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import tokens, varying
from fusedjax.ops.attention.ranges import Layout, Options, seen_by

_Residuals = tuple[Any, ...]


class _Blocks(NamedTuple):
    """Each starts with the block. Arrays of the tokens go on `[batch, block]`."""

    first: jax.Array
    last: jax.Array
    positions: jax.Array | None


@functools.partial(jax.jit, static_argnames=("options", "max_block"))  # One trace for all layers.
def blockwise_attention(
    arrays: tuple[Any, ...], layout: Layout, options: Options, max_block: int = 512
) -> jax.Array:
    """Takes queries, keys and values of `[batch, length, heads, head_dim]`, and any sinks."""
    query, key, value, sinks = arrays
    batch, length, heads, head_dim = query.shape
    key_heads = key.shape[2]
    blocks = -(-length // max_block)
    block = -(-length // blocks)
    if blocks > 1:
        block = min(-(-block // 8) * 8, max_block)  # Tensor cores want multiples of 8.
    padded = blocks * block

    def split(x: jax.Array, fill: int = 0) -> jax.Array:
        widths = [(0, 0), (0, padded - length)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, widths, constant_values=fill)
        return x.reshape(batch, blocks, block, *x.shape[2:]).swapaxes(0, 1)

    first, last, _, descendants, positions = seen_by(layout, (batch, length), options)
    if layout is not None:
        query, key, value = (tokens.keep(last >= 0, each) for each in (query, key, value))
    ranges = _Blocks(
        split(first, length),
        split(last if descendants is None else descendants, -1),
        None if positions is None else split(positions),
    )
    grouped = query.reshape(batch, length, key_heads, heads // key_heads, head_dim)
    operands = (
        jnp.einsum("ibqngd->ibngqd", split(grouped)),
        *(jnp.einsum("ibknd->ibnkd", split(each)) for each in (key, value)),
        None if sinks is None else sinks.reshape(1, key_heads, -1, 1, 1),
    )
    output = jnp.einsum("ibngqd->biqngd", _attend(options, *varying.alike((*operands, ranges))))
    output = output.reshape(batch, padded, heads, head_dim)[:, :length]
    return output if layout is None else tokens.keep(last >= 0, output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, *operands: Any) -> jax.Array:
    return _forward(options, *operands)[0]


def _forward(
    options: Options,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    sinks: Any,
    ranges: _Blocks,
) -> tuple[jax.Array, _Residuals]:
    def attend_block(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = query[row]

        def add_keys(column: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = carry
            scores, _ = _scores(options, queries, key, ranges, row, column)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            values = wide_dot("bngqk,bnkd->bngqd", weights.astype(value.dtype), value[column])
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_peak, total, weighted * decay + values

        zeros = _accumulator(queries)
        # Finite, so that a block in which a query sees nothing gives no NaN, and later decays to 0.
        total = zeros[..., :1]
        peak = total + jnp.finfo(zeros.dtype).min / 2
        if sinks is not None:
            peak = jnp.maximum(peak, sinks)
            total = jnp.exp(sinks - peak)
        empty = peak, total, zeros
        peak, total, weighted = _over_visible_blocks(add_keys, empty, options, ranges, row)
        total = jnp.where(total == 0, 1, total)  # Padding sees nothing.
        return (weighted / total).astype(query.dtype), peak + jnp.log(total)

    output, logsumexp = jax.lax.map(attend_block, jnp.arange(len(query), dtype=jnp.int32))
    return output, (query, key, value, sinks, ranges, output, logsumexp)


def _backward(options: Options, residuals: _Residuals, d_output: jax.Array) -> tuple[Any, ...]:
    query, key, value, sinks, ranges, output, logsumexp = residuals
    wide = logsumexp.dtype
    # The softmax's gradient subtracts sum(weights * d_weights), which equals this.
    mean_d_weight = (output.astype(wide) * d_output.astype(wide)).sum(-1, keepdims=True)

    def differentiate_block(d_key_value: Any, row: jax.Array) -> tuple[Any, jax.Array]:
        # XLA would copy these again at each step of the inner loop.
        queries, d_outputs = query[row], d_output[row]
        row_logsumexp, row_mean = logsumexp[row], mean_d_weight[row]

        def add_keys(column: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            d_query, d_key, d_value = carry
            scores, slope = _scores(options, queries, key, ranges, row, column)
            weights = jnp.exp(scores - row_logsumexp)
            d_weights = wide_dot("bngqd,bnkd->bngqk", d_outputs, value[column])
            d_scores = (weights * (d_weights - row_mean) * slope).astype(query.dtype)
            weights = weights.astype(query.dtype)
            return (
                d_query + wide_dot("bngqk,bnkd->bngqd", d_scores, key[column]),
                _add_at(d_key, column, wide_dot("bngqk,bngqd->bnkd", d_scores, queries)),
                _add_at(d_value, column, wide_dot("bngqk,bngqd->bnkd", weights, d_outputs)),
            )

        carry = _accumulator(queries), *d_key_value
        d_query, d_key, d_value = _over_visible_blocks(add_keys, carry, options, ranges, row)
        return (d_key, d_value), (d_query * options.scale).astype(query.dtype)

    (d_key, d_value), d_query = jax.lax.scan(
        differentiate_block,
        (_accumulator(key), _accumulator(value)),
        jnp.arange(len(query), dtype=jnp.int32),
    )
    d_sinks = None
    if sinks is not None:
        d_sinks = -(jnp.exp(sinks[None] - logsumexp) * mean_d_weight).sum((0, 1, 4))
        d_sinks = d_sinks.reshape(sinks.shape)
    d_key, d_value = (d_key * options.scale).astype(key.dtype), d_value.astype(value.dtype)
    return d_query, d_key, d_value, d_sinks, None


_attend.defvjp(_forward, _backward)


def _over_visible_blocks(
    body: Callable[..., Any], carry: Any, options: Options, ranges: _Blocks, row: jax.Array
) -> Any:
    """Folds `body` over the blocks of keys that a query in block `row` may see."""
    blocks, _, block = ranges.first.shape
    if blocks == 1:
        return body(row, carry)
    is_seen = (ranges.first.min(-1) < (row + 1) * block) & (ranges.last.max(-1) >= row * block)
    if ranges.positions is not None and options.window:
        queries = jnp.where(ranges.last[row] >= 0, ranges.positions[row], blocks * block)
        is_seen &= queries.min(-1)[None] - ranges.positions.max(-1) < options.window
    columns = jnp.where(is_seen.any(1), jnp.arange(blocks, dtype=jnp.int32), blocks)

    def step(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        return jnp.where(columns > state[0], columns, blocks).min(), body(*state)

    return jax.lax.while_loop(lambda state: state[0] < blocks, step, (columns.min(), carry))[1]


def _scores(
    options: Options, queries: jax.Array, key: jax.Array, ranges: _Blocks, row: Any, column: Any
) -> tuple[jax.Array, Any]:
    """Returns a block's scores, with -inf for those not seen, and the slope of the cap at each."""
    block = ranges.first.shape[-1]
    index = (row * block + jnp.arange(block))[None, :, None]
    is_seen = (ranges.first[column][:, None] <= index) & (index <= ranges.last[column][:, None])
    if ranges.positions is not None and options.window:
        distances = ranges.positions[row][:, :, None] - ranges.positions[column][:, None]
        is_seen &= distances < options.window
    scores = wide_dot("bngqd,bnkd->bngqk", queries, key[column]) * options.scale
    slope: Any = 1
    if options.softcap is not None:
        bent = jnp.tanh(scores / options.softcap)
        scores, slope = options.softcap * bent, 1 - bent * bent
    return jnp.where(is_seen[:, None, None], scores, -jnp.inf), slope


def wide_dot(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum whose result is at least float32."""
    wide = jnp.promote_types(left.dtype, jnp.float32)
    return jnp.einsum(subscripts, left, right, preferred_element_type=wide)


def _accumulator(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, jnp.promote_types(like.dtype, jnp.float32))


def _add_at(blocks: jax.Array, index: jax.Array, update: jax.Array) -> jax.Array:
    # `.at[index].add` would be a scatter, which uses atomics on a GPU.
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + update, index, axis=0)
