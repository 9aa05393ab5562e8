"""GroupNorm in plain JAX."""

import jax
import jax.numpy as jnp

from fusedjax.ops._normalization import NormArrays, standardize


def group_norm(arrays: NormArrays, epsilon: jax.Array, groups: int, axis: int) -> jax.Array:
    """Returns the result in the dtype of `epsilon`. The channels are on `axis`."""
    shape = arrays.x.shape
    grouped = arrays.x.reshape(*shape[:axis], groups, -1, *shape[axis + 1 :])
    within = tuple(each for each in range(1, grouped.ndim) if each != axis)
    y = standardize(grouped, within, epsilon, is_centred=True).reshape(shape)
    others = [each for each in range(y.ndim) if each != axis]
    if arrays.scale is not None:
        y *= jnp.expand_dims(arrays.scale.astype(y.dtype), others)
    if arrays.bias is not None:
        y += jnp.expand_dims(arrays.bias.astype(y.dtype), others)
    return y
