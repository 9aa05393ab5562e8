"""The norms over the last axis in plain JAX."""

import jax

from fusedjax.ops._normalization import NormArrays, RowOptions, standardize


def row_norm(arrays: NormArrays, epsilon: jax.Array, options: RowOptions) -> jax.Array:
    """Computes in the dtype of `epsilon`, and rounds once."""
    y = standardize(arrays.x, (-1,), epsilon, options.is_centred)
    if arrays.scale is not None:
        y *= jax.lax.broadcast_to_rank(arrays.scale.astype(y.dtype) + options.offset, y.ndim)
    if arrays.bias is not None:
        y += jax.lax.broadcast_to_rank(arrays.bias.astype(y.dtype), y.ndim)
    if arrays.gate is not None:
        y *= jax.nn.silu(arrays.gate.astype(y.dtype))
    return y.astype(options.dtype)
