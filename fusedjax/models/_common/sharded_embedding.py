"""Looks tokens up in an embedding table that is split over a mesh, and leaves the table there."""

import functools

import jax
from flax import nnx
from jax.typing import DTypeLike

from fusedjax._base import varying
from fusedjax._base.axes import Axes, Names, among, flat, without
from fusedjax._base.rows import take
from fusedjax.models._common.sharding import ModelMesh


def embed(axes: Axes | None, layer: nnx.Embed, ids: jax.Array) -> jax.Array:
    """Returns `layer(ids)` for `[batch, length]` ids. What an unknown id gives is undefined."""
    # The exact type, because a subclass may scale its rows or do anything else.
    mesh = ModelMesh.of(axes, ids) if type(layer) is nnx.Embed else None
    if mesh is None or ids.size == 0:
        return layer(ids)
    table = layer.embedding[...]
    tokens = mesh.dims(ids.shape, "batch", "sequence")
    vocab, features = mesh.dims(table.shape, "vocab", "features")
    if not mesh.placement.opens(tokens, (vocab, features)):
        return layer(ids)
    # Along an axis that splits both, asking every shard about every token would cost more than
    # the table, which is therefore gathered.
    vocab = without(vocab, flat(tokens))
    local = functools.partial(_local_rows, flat(tokens), vocab, features, layer.dtype)
    return mesh.placement.map(
        local, [table, ids], [(vocab, features), tokens], mesh.placement.spec(tokens)
    )


def _local_rows(
    tokens: Names, vocab: Names, features: Names, dtype: DTypeLike, table: jax.Array, ids: jax.Array
) -> jax.Array:
    """FSDP neighbours swap ids, look up their own features of each, and swap the results back."""
    for name in among(features, tokens):
        ids = jax.lax.all_gather(ids, name, tiled=True)
    if vocab:
        ids -= jax.lax.axis_index(vocab) * len(table)
    # Widened first, so that the gradient is summed in `dtype`, over the devices too.
    table, ids = varying.alike((table.astype(dtype), ids))
    rows = take(table, ids)
    if vocab:
        rows = jax.lax.psum(rows, vocab)
    for name in reversed(features):
        if name in tokens:
            rows = jax.lax.all_to_all(rows, name, 0, 2, tiled=True)
        else:
            rows = jax.lax.all_gather(rows, name, axis=2, tiled=True, to="invarying")
    return rows
