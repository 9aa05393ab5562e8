"""Cuts tokens into chunks for a scan, and has it sum 16-bit weights' gradients in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import varying


def to_chunks(x: jax.Array, chunk_size: int) -> jax.Array:
    """Returns `[..., features]` as `[chunks, rows, features]`, padded with rows of zeros."""
    tokens, features = math.prod(x.shape[:-1]), x.shape[-1]
    count = -(-tokens // chunk_size)
    # Evened out, so that one token too many does not cost a whole chunk. A round number of rows
    # suits the matmuls, and splits over a mesh.
    multiple = 1 if count == 1 else math.gcd(chunk_size, 128)
    extra = -tokens % (count * multiple)
    rows = x.reshape(tokens, features)
    if extra:
        rows = jnp.pad(rows, ((0, extra), (0, 0)))
    # Chunk i takes every `count`-th token. A run of neighbours would lie on one device of a
    # data-parallel mesh, and the scan would gather them all.
    return rows.reshape(-1, count, features).swapaxes(0, 1)


def from_chunks(chunks: jax.Array, x: jax.Array) -> jax.Array:
    """Undoes `to_chunks(x)`, for any number of features."""
    rows = jax.lax.collapse(chunks.swapaxes(0, 1), 0, 2)
    rows = jax.lax.slice_in_dim(rows, 0, math.prod(x.shape[:-1]))
    return rows.reshape(*x.shape[:-1], rows.shape[-1])


def needs_barrier(chunks: jax.Array) -> bool:
    """XLA unrolls a loop of one step, and could then undo its checkpoint."""
    return len(chunks) == 1


def loop_weights(weights: Any, chunks: jax.Array) -> Callable[[], Any]:
    """Returns a function that gives the pytree `weights`, for the scan's body to call.

    A scan sums a constant's gradient in that constant's dtype, so a 16-bit weight's gradient is
    routed through a float32 twin. Nothing reads the twin's values, so XLA never makes it.
    """

    # Inside `shard_map`, a gradient is then summed over the shards once, and not in every chunk.
    spread = functools.partial(varying.along, varying.axes_of(chunks))

    def prepare(weight: jax.Array) -> Callable[[], jax.Array]:
        values = spread(weight)
        if len(chunks) == 1 or jax.typeof(weight).dtype not in (jnp.bfloat16, jnp.float16):
            return lambda: values
        values, twin = jax.lax.stop_gradient(values), spread(weight.astype(jnp.float32))
        return lambda: _with_gradient_of(values, twin)

    readers = jax.tree.map(prepare, weights)
    return lambda: jax.tree.map(lambda read: read(), readers)


@jax.custom_jvp
def _with_gradient_of(values: jax.Array, twin: jax.Array) -> jax.Array:
    return values


@_with_gradient_of.defjvp
def _twin_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_gradient_of(*primals), tangents[1].astype(primals[0].dtype)
