"""Runs cached attention on each device's rows and heads. XLA would split its loops badly."""

from typing import Any

import jax

from fusedjax._base import varying
from fusedjax._base.axes import Axes
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.ops.attention.xla_cached import KeyValues, cached_attention
from fusedjax.parallel._ulysses import repeat_heads


def attend_with_cache(
    axes: Axes | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    state: KeyValues,
    slots: jax.Array,
    sinks: jax.Array | None,
    **options: Any,
) -> tuple[jax.Array, KeyValues]:
    """As `cached_attention`. A cache holds whole rows, so it gathers a sequence that is split."""
    mesh = ModelMesh.of(axes, query)
    dims = () if mesh is None else mesh.dims(query.shape, "batch", None, "heads")
    if mesh is None or query.size == 0 or not mesh.placement.opens(dims):
        return cached_attention(query, key, value, state, slots, sinks, **options)

    def local(*arrays: Any) -> tuple[jax.Array, KeyValues]:
        return cached_attention(*varying.alike(arrays), **options)

    key, value = (repeat_heads(each, state.keys.shape[1], 2) for each in (key, value))
    rows, stored, spec = (dims[0], ()), (dims[0], dims[2], (), ()), mesh.placement.spec
    arrays: list[Any] = [query, key, value, state, slots, sinks]
    splits = [dims, dims, dims, stored, rows, (dims[2],)]
    return mesh.placement.map(local, arrays, splits, (spec(dims), spec(stored)))
