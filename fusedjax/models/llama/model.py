"""The Llama family in Flax NNX. Modules have the names that they have in transformers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common import cache as caching
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.parts import Layout, Parts
from fusedjax.models._common.sharded_attention import attend, attend_with_cache, stored_key_heads
from fusedjax.models._common.sharding import ModelMesh, keep_split
from fusedjax.models.llama.config import LlamaConfig
from fusedjax.nnx.norms import add_and_normalize
from fusedjax.ops.attention.xla_cached import KeyValues
from fusedjax.ops.rope.api import rotate


class Attention(nnx.Module):
    """Grouped-query self-attention with rotary positions."""

    # Whether `q_proj` gives each head a gate on its output, after its query.
    is_gated = False
    # For multimodal positions, how many pairs of features follow each kind.
    sections: tuple[int, ...] | None = None

    def __init__(self, config: LlamaConfig, parts: Parts) -> None:
        self.head_dim, self.window = config.head_dim, config.sliding_window
        self.key_heads, self.rotary = config.num_key_value_heads, config.rotary
        self.axes = parts.axes
        self.implementation: Implementation = None
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = parts.linear(
            config.hidden_size, query_size * (1 + self.is_gated), config.qkv_bias
        )
        self.k_proj = parts.linear(config.hidden_size, key_size, config.qkv_bias)
        self.v_proj = parts.linear(config.hidden_size, key_size, config.qkv_bias)
        self.o_proj = parts.linear(query_size, config.hidden_size, config.output_bias)
        self.q_norm = parts.norm(config.head_dim) if config.qk_norm else None
        self.k_norm = parts.norm(config.head_dim) if config.qk_norm else None

    def init_state(
        self, batch: int, max_length: int, dtype: np.dtype, mesh: ModelMesh | None
    ) -> KeyValues:
        """Returns this layer's part of an empty cache."""
        shape = batch, stored_key_heads(mesh, self.key_heads), max_length, self.head_dim
        # Zeros, which a weight of 0 cancels as it could not cancel NaN.
        return KeyValues(caching.zeros(shape, dtype, mesh), caching.zeros(shape, dtype, mesh))

    def __call__(
        self, x: jax.Array, layout: Layout, state: KeyValues | None
    ) -> tuple[jax.Array, KeyValues | None]:
        def heads(projected: jax.Array, parts: int = 1) -> jax.Array:
            shape = projected.shape[-1] // (parts * self.head_dim), parts * self.head_dim
            # A float32 adapter widens its projection's output.
            split = projected.astype(x.dtype).reshape(*x.shape[:2], *shape)
            return keep_split(self.axes, split, "batch", "sequence", "heads")

        query, key, value = (
            heads(self.q_proj(x), 1 + self.is_gated),
            heads(self.k_proj(x)),
            heads(self.v_proj(x)),
        )
        if self.is_gated:
            query, gate = jnp.split(query, 2, axis=-1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = (
            rotate(
                each, layout.positions, self.rotary, self.sections, self.axes, self.implementation
            )
            for each in (query, key)
        )
        if state is None:
            output = attend(
                self.axes,
                *(query, key, value),
                starts=layout.starts,
                window=self.window,
                implementation=self.implementation,
            )
        else:
            assert layout.slots is not None
            output, state = attend_with_cache(
                self.axes, query, key, value, state, layout.slots, window=self.window
            )
        if self.is_gated:
            output *= jax.nn.sigmoid(gate)
        output = self.o_proj(jax.lax.collapse(output, 2))
        return keep_split(self.axes, output, "batch", "sequence"), state


class DecoderLayer(nnx.Module):
    """Attention and then the MLP, each normalised before and added to the residual after."""

    def __init__(self, config: LlamaConfig, parts: Parts) -> None:
        self.input_layernorm = parts.norm(config.hidden_size)
        self.self_attn = Attention(config, parts)
        self.post_attention_layernorm = parts.norm(config.hidden_size)
        self.mlp = parts.mlp()

    def init_state(self, *sizes: Any) -> KeyValues:
        """Returns this layer's part of an empty cache."""
        return self.self_attn.init_state(*sizes)

    def __call__(self, x: jax.Array, layout: Layout, state: Any = None) -> tuple[jax.Array, Any]:
        attended, state = self.self_attn(self.input_layernorm(x), layout, state)
        normed, x = add_and_normalize(self.post_attention_layernorm, attended.astype(x.dtype), x)
        return x + self.mlp(normed).astype(x.dtype), state


class Llama(Decoder):
    """A Llama, Mistral, Qwen2 or Qwen3 decoder."""

    def _make_layers(self, parts: Parts) -> None:
        config = parts.config
        self.layers = nnx.List(DecoderLayer(config, parts) for _ in range(config.num_hidden_layers))
        self.norm = parts.norm(config.hidden_size)
