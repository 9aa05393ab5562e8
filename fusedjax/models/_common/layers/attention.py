"""The attention layer of a decoder, with a cache of keys and values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common import cache as caching
from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.sharded_cache_attention import attend_with_cache
from fusedjax.models._common.sharding import ModelMesh, keep_split
from fusedjax.ops.attention.api import attention
from fusedjax.ops.attention.xla_cached import KeyValues
from fusedjax.ops.rope.api import rotate


class Attention(nnx.Module):
    """Grouped-query self-attention with rotary positions.

    Args:
        window: How many tokens a query sees, its own included. By default all the earlier ones.
        is_gated: Whether `q_proj` gives each head a gate on its output, after its query.
        sections: For multimodal positions, how many pairs of features follow each kind.
    """

    def __init__(
        self,
        factory: LayerFactory,
        window: int | None = None,
        is_gated: bool = False,
        sections: tuple[int, ...] | None = None,
    ) -> None:
        config, self.axes = factory.config, factory.axes
        self.window, self.is_gated, self.sections = window, is_gated, sections
        self.key_heads, self.head_dim = config.num_key_value_heads, config.head_dim
        self.rotary = config.rotary
        self.implementation: Implementation = None
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        gate_size = query_size if is_gated else 0
        self.q_proj = factory.linear(config.hidden_size, query_size + gate_size, config.qkv_bias)
        self.k_proj = factory.linear(config.hidden_size, key_size, config.qkv_bias)
        self.v_proj = factory.linear(config.hidden_size, key_size, config.qkv_bias)
        self.o_proj = factory.linear(query_size, config.hidden_size, config.output_bias)
        self.q_norm = factory.norm(config.head_dim) if config.qk_norm else None
        self.k_norm = factory.norm(config.head_dim) if config.qk_norm else None

    def init_state(
        self, batch: int, max_length: int, dtype: np.dtype, mesh: ModelMesh | None
    ) -> KeyValues:
        # Each device has the key heads of its own queries.
        heads = self.key_heads if mesh is None else math.lcm(self.key_heads, mesh.devices("heads"))
        shape = batch, heads, max_length, self.head_dim
        # Zeros, which a weight of 0 cancels as it could not cancel NaN.
        return KeyValues(caching.zeros(shape, dtype, mesh), caching.zeros(shape, dtype, mesh))

    def __call__(
        self, x: jax.Array, layout: SequenceLayout, state: KeyValues | None
    ) -> tuple[jax.Array, KeyValues | None]:
        def heads(projected: jax.Array, parts: int = 1) -> jax.Array:
            shape = projected.shape[-1] // (parts * self.head_dim), parts * self.head_dim
            # A float32 adapter widens its projection's output.
            split = projected.astype(x.dtype).reshape(*x.shape[:2], *shape)
            return keep_split(self.axes, split, "batch", "sequence", "heads")

        query = heads(self.q_proj(x), 1 + self.is_gated)
        key, value = heads(self.k_proj(x)), heads(self.v_proj(x))
        if self.is_gated:
            query, gate = jnp.split(query, 2, axis=-1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        rotation = layout.positions, self.rotary, self.sections, self.axes, self.implementation
        query, key = rotate(query, *rotation), rotate(key, *rotation)
        window = self.window
        if state is None:
            options: dict[str, Any] = {"axes": self.axes, "implementation": self.implementation}
            output = attention(query, key, value, window=window, **layout.sequences, **options)
        else:
            assert layout.slots is not None
            output, state = attend_with_cache(
                self.axes, query, key, value, state, layout.slots, window=window
            )
        if self.is_gated:
            output *= jax.nn.sigmoid(gate)
        output = self.o_proj(jax.lax.collapse(output, 2))
        return keep_split(self.axes, output, "batch", "sequence"), state
