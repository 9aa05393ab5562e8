"""Runs attention on each device's rows and heads. XLA would split its loops badly, if at all."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import varying
from fusedjax._base.axes import Axes
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.ops.attention.api import AttentionImplementation, causal_attention, choose_attention
from fusedjax.ops.attention.xla_cached import KeyValues, cached_attention
from fusedjax.parallel._ulysses import ulysses, with_dividing_heads


def attend(
    axes: Axes | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    starts: jax.Array | None,
    ends: jax.Array | None = None,
    window: int | None = None,
    implementation: AttentionImplementation = None,
) -> jax.Array:
    """As `causal_attention`."""
    mesh, length = ModelMesh.of(axes, query), query.shape[1]
    is_masked = starts is not None or ends is not None or (window or length) < length
    choice = choose_attention(implementation, axes, query, is_masked=is_masked)
    dims = () if mesh is None else mesh.dims(query.shape, "batch", "sequence", "heads")
    if mesh is None or query.size == 0 or not mesh.placement.opens(dims):
        return causal_attention(query, key, value, choice, starts=starts, ends=ends, window=window)

    def local(query: jax.Array, key: jax.Array, value: jax.Array, *bounds: Any) -> jax.Array:
        def whole_rows(*arrays: jax.Array) -> jax.Array:
            q, k, v, starts, ends = varying.alike((*arrays, *bounds))
            return causal_attention(q, k, v, choice, starts=starts, ends=ends, window=window)

        if mesh.placement.devices(dims[1]) == 1:
            return whole_rows(query, key, value)
        padded = with_dividing_heads((query, key, value), jax.lax.axis_size(dims[1]))
        return ulysses(whole_rows, axis_name=dims[1])(*padded)[:, :, : query.shape[2]]

    key_heads = math.lcm(key.shape[2], mesh.placement.devices(dims[2]))
    key, value = _repeat(key, key_heads), _repeat(value, key_heads)
    # Every device gets the starts of whole rows, so that no layer has to gather them.
    splits = [dims] * 3 + [(dims[0], ())] * 2
    arrays: list[Any] = [query, key, value, starts, ends]
    return mesh.placement.map(local, arrays, splits, mesh.placement.spec(dims))


def attend_with_cache(
    axes: Axes | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    state: KeyValues,
    slots: jax.Array,
    *,
    window: int | None,
) -> tuple[jax.Array, KeyValues]:
    """As `cached_attention`. A cache holds whole rows, so it gathers a sequence that is split."""
    mesh = ModelMesh.of(axes, query)
    dims = () if mesh is None else mesh.dims(query.shape, "batch", None, "heads")
    if mesh is None or query.size == 0 or not mesh.placement.opens(dims):
        return cached_attention(query, key, value, state, slots, window=window)

    def local(*arrays: Any) -> tuple[jax.Array, KeyValues]:
        return cached_attention(*varying.alike(arrays), window=window)

    key, value = (_repeat(each, state.keys.shape[1]) for each in (key, value))
    rows, stored, spec = (dims[0], ()), (dims[0], dims[2], (), ()), mesh.placement.spec
    arrays: list[Any] = [query, key, value, state, slots]
    splits = [dims, dims, dims, stored, rows]
    return mesh.placement.map(local, arrays, splits, (spec(dims), spec(stored)))


def _repeat(array: jax.Array, heads: int) -> jax.Array:
    """Repeats each head of `[batch, length, heads, head_dim]`, next to itself."""
    return array if array.shape[2] == heads else jnp.repeat(array, heads // array.shape[2], axis=2)
