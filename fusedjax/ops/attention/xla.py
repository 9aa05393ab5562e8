"""Attention in plain JAX that holds one block of scores at a time, in both passes.

Each query sees one range of keys, its `bounds`, with itself among them. That expresses causality,
packed sequences, sliding windows and images, and tells the loops which blocks to skip.

In einsums, `b` is the batch, `n` the key head, `g` the query head within its group, `q` and `k`
the query and key within their blocks, and `d` the feature.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_Residuals = tuple[jax.Array, ...]


@functools.partial(jax.jit, static_argnames="max_block")  # So that all layers share one trace.
def blockwise_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    first_key: jax.Array,
    last_key: jax.Array,
    max_block: int = 512,
) -> jax.Array:
    """Returns the attention output, shaped like `query`.

    Args:
        query: `[batch, length, heads, head_dim]`.
        key: `[batch, length, key_heads, head_dim]`.
        value: Like `key`.
        first_key: `[batch, length]`, from 0 to the token's own index.
        last_key: Likewise, from the token's own index to the end of the row.
        max_block: The most queries, and keys, in a block.
    """
    batch, length, heads, head_dim = query.shape
    key_heads = key.shape[2]
    blocks = -(-length // max_block)
    block = -(-length // blocks)
    if blocks > 1:
        block = min(-(-block // 8) * 8, max_block)  # Tensor cores want multiples of 8.
    padded = blocks * block

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, padded - length)] + [(0, 0)] * (x.ndim - 2), mode="edge")
        return x.reshape(batch, blocks, block, *x.shape[2:])

    grouped = query.reshape(batch, length, key_heads, heads // key_heads, head_dim)
    output = _attend(
        jnp.einsum("biqngd->ibngqd", split(grouped)),
        jnp.einsum("biknd->ibnkd", split(key)),
        jnp.einsum("biknd->ibnkd", split(value)),
        jnp.einsum("biqe->iebq", split(jnp.stack([first_key, last_key], axis=-1))),
    )
    output = jnp.einsum("ibngqd->biqngd", output)
    return output.reshape(batch, padded, heads, head_dim)[:, :length]


@jax.custom_vjp
def _attend(query: jax.Array, key: jax.Array, value: jax.Array, bounds: jax.Array) -> jax.Array:
    return _forward(query, key, value, bounds)[0]


def _forward(
    query: jax.Array, key: jax.Array, value: jax.Array, bounds: jax.Array
) -> tuple[jax.Array, _Residuals]:
    def attend_block(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        def add_keys(column: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = carry
            scores = _scores(query, key, bounds, row, column)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            values = wide_dot("bngqk,bnkd->bngqd", weights.astype(value.dtype), value[column])
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_peak, total, weighted * decay + values

        zeros = _accumulator(query[row])
        empty = zeros[..., :1] - jnp.inf, zeros[..., :1], zeros
        peak, total, weighted = _over_visible_blocks(add_keys, empty, bounds, row)
        return (weighted / total).astype(query.dtype), peak + jnp.log(total)

    output, logsumexp = jax.lax.map(attend_block, jnp.arange(len(query), dtype=jnp.int32))
    return output, (query, key, value, bounds, output, logsumexp)


def _backward(residuals: _Residuals, d_output: jax.Array) -> tuple[jax.Array | None, ...]:
    query, key, value, bounds, output, logsumexp = residuals
    wide = logsumexp.dtype
    # The softmax's gradient subtracts sum(weights * d_weights), which equals this.
    mean_d_weight = (output.astype(wide) * d_output.astype(wide)).sum(-1, keepdims=True)

    def differentiate_block(d_key_value: Any, row: jax.Array) -> tuple[Any, jax.Array]:
        def add_keys(column: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            d_query, d_key, d_value = carry
            weights = jnp.exp(_scores(query, key, bounds, row, column) - logsumexp[row])
            d_weights = wide_dot("bngqd,bnkd->bngqk", d_output[row], value[column])
            d_scores = (weights * (d_weights - mean_d_weight[row])).astype(query.dtype)
            weights = weights.astype(query.dtype)
            return (
                d_query + wide_dot("bngqk,bnkd->bngqd", d_scores, key[column]),
                _add_at(d_key, column, wide_dot("bngqk,bngqd->bnkd", d_scores, query[row])),
                _add_at(d_value, column, wide_dot("bngqk,bngqd->bnkd", weights, d_output[row])),
            )

        carry = _accumulator(query[row]), *d_key_value
        d_query, d_key, d_value = _over_visible_blocks(add_keys, carry, bounds, row)
        return (d_key, d_value), (d_query * _scale(query)).astype(query.dtype)

    (d_key, d_value), d_query = jax.lax.scan(
        differentiate_block,
        (_accumulator(key), _accumulator(value)),
        jnp.arange(len(query), dtype=jnp.int32),
    )
    return d_query, (d_key * _scale(query)).astype(key.dtype), d_value.astype(value.dtype), None


_attend.defvjp(_forward, _backward)


def _over_visible_blocks(
    body: Callable[[jax.Array, Any], Any], carry: Any, bounds: jax.Array, row: jax.Array
) -> Any:
    """Folds `body` over the blocks of keys that a query in block `row` can see.

    The diagonal comes first: every query sees itself there, so no running maximum stays -inf.
    """
    blocks, block = len(bounds), bounds.shape[-1]
    if blocks == 1:
        return body(row, carry)
    first = bounds[row, 0].min() // block
    count = bounds[row, 1].max() // block + 1 - first

    def step(back: jax.Array, carry: Any) -> Any:
        return body(first + (row - first - back) % count, carry)

    return jax.lax.fori_loop(jnp.int32(0), count, step, carry)


def _scores(
    query: jax.Array, key: jax.Array, bounds: jax.Array, row: jax.Array, column: jax.Array
) -> jax.Array:
    block = bounds.shape[-1]
    first, last = bounds[row][:, :, None, None, :, None]
    key_index = column * block + jnp.arange(block)
    visible = (first <= key_index) & (key_index <= last)
    scores = wide_dot("bngqd,bnkd->bngqk", query[row], key[column]) * _scale(query)
    return jnp.where(visible, scores, -jnp.inf)


def _scale(query: jax.Array) -> float:
    return query.shape[-1] ** -0.5


def wide_dot(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum whose result is at least float32."""
    wide = jnp.promote_types(left.dtype, jnp.float32)
    return jnp.einsum(subscripts, left, right, preferred_element_type=wide)


def _accumulator(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, jnp.promote_types(like.dtype, jnp.float32))


def _add_at(blocks: jax.Array, index: jax.Array, update: jax.Array) -> jax.Array:
    # `.at[index].add` would be a scatter, which uses atomics on a GPU.
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + update, index, axis=0)
