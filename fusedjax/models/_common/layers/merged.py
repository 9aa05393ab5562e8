"""Projections of one input as a single matmul, which a decoding step has few rows for."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax.models._common.adapters import base_and_adapters

# The adapters' columns are padded to a multiple of this, so that every row starts aligned.
_ALIGNMENT = 16


class MergedProjections(nnx.Module):
    """Holds a copy of the weights side by side, and after them the adapters' first factors.

    An adapter is not added to its weights, since 16 bits would round a small update away.
    """

    def __init__(self, layers: list[nnx.Module], dtype: np.dtype) -> None:
        bases, adapters = zip(*map(base_and_adapters, layers), strict=True)
        self.edges = (0, *itertools.accumulate(each.kernel.shape[1] for each in bases))
        kernels, seconds, width = [each.kernel[...] for each in bases], [], self.edges[-1]
        for (start, end), own in zip(itertools.pairwise(self.edges), adapters, strict=True):
            kernels += [each.lora_a[...] for each in own]
            seconds += [jnp.pad(each.lora_b[...], ((0, 0), (start, width - end))) for each in own]
        if seconds:
            spare = -sum(map(len, seconds)) % _ALIGNMENT
            kernels.append(jnp.zeros((len(kernels[0]), spare)))
            seconds.append(jnp.zeros((spare, width)))

        def joined(arrays: list[jax.Array], axis: int) -> nnx.Param:
            return nnx.Param(jnp.concatenate([each.astype(dtype) for each in arrays], axis))

        biases = [jnp.zeros(x.kernel.shape[1]) if x.bias is None else x.bias[...] for x in bases]
        self.kernel = joined(kernels, 1)
        self.second_factors = joined(seconds, 0) if seconds else None
        self.bias = joined(biases, 0) if any(each.bias is not None for each in bases) else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(self.kernel.dtype) @ self.kernel[...]
        if self.second_factors is not None:
            y, low = jnp.split(y, (self.edges[-1],), axis=-1)
            y += low @ self.second_factors[...]
        return y if self.bias is None else y + jax.lax.broadcast_to_rank(self.bias[...], y.ndim)


class MergedPart(nnx.Module):
    """Stands in for one of the projections. XLA computes the product once for all the parts."""

    def __init__(self, whole: MergedProjections, index: int) -> None:
        self.whole, self.index = whole, index

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.whole(x)[..., self.whole.edges[self.index] : self.whole.edges[self.index + 1]]
