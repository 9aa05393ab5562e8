"""The models' attention where cuDNN's cannot serve: packed or padded rows, windows and images."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base.axes import Axes
from fusedjax._base.sequences import sequence_ends
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, Implementation, choose, would_gather
from fusedjax.ops._layer import Layer, apply
from fusedjax.ops.attention.xla import blockwise_attention
from fusedjax.parallel._activations import ActivationSplit, Roles

_WIDEST_HEAD = 256


def choose_attention(implementation: Implementation, axes: Axes | None, query: jax.Array) -> Choice:
    """Returns the implementation. Call it outside the `shard_map` that `axes` leads to."""
    if query.shape[-1] > _WIDEST_HEAD:
        return Choice(None, "so wide a head would not fit the kernels' shared memory")
    if implementation is None:
        split = ActivationSplit.of(axes, [query], Roles(2, heads=2))
        if split.needs_compiler or split.placement.is_blind:
            return would_gather()
    return choose(implementation, query.dtype)


def packed_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    starts: jax.Array,
    ends: jax.Array | None,
    window: int,
    choice: Choice,
) -> jax.Array:
    """As the models' `causal_attention`."""
    layer, arrays = Attention(window), (query, key, value)
    if choice.gpu is None:
        return layer.through_xla(arrays, (starts, ends))
    return apply(layer, choice, arrays, (starts, ends))


@dataclasses.dataclass(frozen=True)
class Attention(Layer):
    """Its arrays are the queries, keys and values, and its constants the starts and any ends."""

    window: int

    def through_xla(self, arrays: Any, constants: Any) -> jax.Array:
        query, key, value = arrays
        return blockwise_attention(query, key, value, *self._keys_seen(*constants))

    def formula(self, arrays: Any, constants: Any) -> jax.Array:
        # A second derivative takes this in forward mode, which only a forward rule's trace allows.
        return jax.vjp(lambda each: self.through_xla(each, constants), arrays)[0]

    def keep(self, arrays: Any, outputs: Any) -> Any:
        return arrays, outputs

    def backward_through_xla(self, kept: Any, constants: Any, cotangent: Any) -> Any:
        return jax.vjp(lambda each: self.through_xla(each, constants), kept[0])[1](cotangent)[0]

    def forward(self, gpu: Gpu, arrays: Any, constants: Any) -> tuple[jax.Array, jax.Array]:
        from fusedjax.ops.attention import kernel as kernels

        return kernels.forward(gpu, arrays, self._keys_seen(*constants))

    def backward(self, gpu: Gpu, kept: Any, constants: Any, statistics: Any, cotangent: Any) -> Any:
        from fusedjax.ops.attention import kernel as kernels

        ranges = self._keys_seen(*constants), self._seen_by(*constants)
        return kernels.backward(gpu, kept[0], ranges, kept[1], statistics, cotangent)

    def _keys_seen(self, starts: jax.Array, ends: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        index = _index(starts)
        return jnp.maximum(starts, index - self.window + 1), index if ends is None else ends

    def _seen_by(self, starts: jax.Array, ends: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Returns the first and last query that sees each key."""
        index = _index(starts)
        if ends is None:
            # Starts name their sequences as ids do, but for 0, which as an id is padding.
            starts, ends = index, sequence_ends(starts + 1)
        return starts, jnp.minimum(ends, index + self.window - 1)


def _index(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like) + jnp.arange(like.shape[1], dtype=like.dtype)[None]
