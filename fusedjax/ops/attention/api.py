"""The models' attention: cuDNN's, our kernels or blockwise XLA, in that order."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fusedjax._base.axes import Axes
from fusedjax._base.sequences import sequence_ends
from fusedjax._runtime import implementation as choosing
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Candidate, Choice, Implementation, Objection
from fusedjax.ops._layer import Layer, apply
from fusedjax.ops.attention import cudnn
from fusedjax.ops.attention.xla import blockwise_attention
from fusedjax.parallel._activations import ActivationSplit, Roles

AttentionImplementation = Implementation | Literal["cudnn"]

_WIDEST_HEAD = 256


def choose_attention(
    implementation: AttentionImplementation, axes: Axes | None, query: jax.Array, *, is_masked: bool
) -> Choice:
    """Returns the implementation. Call it outside the `shard_map` that `axes` leads to.

    `is_masked` says whether starts, ends or a window change the keys that a causal row would see.
    """
    objections = []
    if query.shape[-1] > _WIDEST_HEAD:
        reason = f"the kernels' shared memory fits a `head_dim` of at most {_WIDEST_HEAD}"
        objections.append(Objection(reason, ValueError, query.shape[-1]))
    split = ActivationSplit.of(axes, [query], Roles(2, heads=2))
    if split.needs_compiler or split.placement.is_blind:
        objections.append(choosing.would_gather())
    return choosing.choose_among(
        implementation,
        Candidate("cudnn", cudnn.objections(query, is_masked)),
        choosing.triton(query.dtype, *objections, matmul=True),
        choosing.XLA,
    )


def causal_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    choice: Choice,
    *,
    starts: jax.Array | None = None,
    ends: jax.Array | None = None,
    window: int | None = None,
) -> jax.Array:
    """Attends from each token to itself and the earlier tokens of its sequence.

    Args:
        query: `[batch, length, heads, head_dim]`.
        key: `[batch, length, key_heads, head_dim]`. Neighbouring heads share a key head.
        value: Like `key`.
        choice: What `choose_attention` gave for this call.
        starts: The index at which each token's sequence begins, `[batch, length]`. `None` means
            that each row is one sequence.
        ends: The index of that sequence's last token, to attend to later tokens too.
        window: The most tokens to attend to, the token itself included.
    """
    if query.size == 0:
        return query
    if choice.name == "cudnn":
        return cudnn.causal_attention(query, key, value)
    batch, length = query.shape[:2]
    starts = jnp.zeros((batch, length), jnp.int32) if starts is None else starts
    layer, arrays = Attention(min(window or length, length)), (query, key, value)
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
