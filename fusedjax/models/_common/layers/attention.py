"""The attention layer of a decoder, with a cache of keys and values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common import cache as caching
from fusedjax.models._common.cache import AttentionState
from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.merged import MergedPart
from fusedjax.models._common.layers.norms import norm_terms
from fusedjax.models._common.paged import Paged
from fusedjax.models._common.sharded_cache_attention import attend_with_cache
from fusedjax.models._common.sharding import ModelMesh, keep_split
from fusedjax.nnx.linear import project
from fusedjax.ops.attention.api import attention
from fusedjax.ops.attention.xla_cached import KeyValues
from fusedjax.ops.decoding.pages import Extras
from fusedjax.ops.rope.api import rotate, turns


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
    ) -> AttentionState:
        # Each device has the key heads of its own queries.
        heads = self.key_heads if mesh is None else math.lcm(self.key_heads, mesh.devices("heads"))
        shape = batch, heads, max_length, self.head_dim
        # Zeros, which a weight of 0 cancels as it could not cancel NaN.
        keys, values = (caching.zeros(shape, dtype, mesh) for _ in range(2))
        return AttentionState(keys, values, self.window)

    def __call__(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        """`state` is `None`, an `AttentionState` or, inside `generate`, a `Paged`."""
        output, state = self._fused_step(x, layout, state) or self._in_parts(x, layout, state)
        return keep_split(self.axes, self.o_proj(output), "batch", "sequence"), state

    def _fused_step(
        self, x: jax.Array, layout: SequenceLayout, state: Any
    ) -> tuple[jax.Array, Paged] | None:
        """Leaves the norms, RoPE and the gate to a decoding step's kernels, if they can do all."""
        if not (isinstance(state, Paged) and state.tables and isinstance(self.q_proj, MergedPart)):
            return None
        query, key = norm_terms(self.q_norm), norm_terms(self.k_norm)
        if query is None or key is None or query[1:] != key[1:]:
            return None
        heads = self.q_proj.whole(x).reshape(len(x), 1, -1, self.head_dim)
        extras = Extras(query.scale, key.scale, turns(layout.positions[:, 0], self.rotary, x.dtype))
        options = {"is_gated": self.is_gated, "epsilon": query.epsilon, "offset": query.offset}
        return self._step(state, [heads], extras, **options)

    def _step(
        self, state: Paged, heads: list[jax.Array], extras: Extras, **options: Any
    ) -> tuple[jax.Array, Paged]:
        options["scale"] = self.head_dim**-0.5
        return state.stepped(self.axes, self.implementation, heads, extras, **options)

    def _in_parts(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        def heads(projected: jax.Array, parts: int = 1) -> jax.Array:
            shape = projected.shape[-1] // (parts * self.head_dim), parts * self.head_dim
            # A float32 adapter widens its projection's output.
            split = projected.astype(x.dtype).reshape(*x.shape[:2], *shape)
            return keep_split(self.axes, split, "batch", "sequence", "heads")

        query, key, value = project(x, self.q_proj, self.k_proj, self.v_proj)
        query, key, value = heads(query, 1 + self.is_gated), heads(key), heads(value)
        if self.is_gated:
            query, gate = jnp.split(query, 2, axis=-1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        rotation = layout.positions, self.rotary, self.sections, self.axes, self.implementation
        query, key = rotate(query, *rotation), rotate(key, *rotation)
        output, state = self._attend(query, key, value, layout, state)
        output = jax.lax.collapse(output, 2)
        if self.is_gated:
            output *= jax.lax.collapse(jax.nn.sigmoid(gate), 2)
        return output, state

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, layout: SequenceLayout, state: Any
    ) -> tuple[jax.Array, Any]:
        if isinstance(state, AttentionState):
            assert layout.slots is not None
            held = KeyValues(state.keys, state.values)
            output, held = attend_with_cache(
                self.axes, query, key, value, held, layout.slots, window=self.window
            )
            return output, AttentionState(*held, self.window)
        if state is not None and state.tables:
            return self._step(state, [query, key, value], Extras())
        options: dict[str, Any] = {"axes": self.axes, "implementation": self.implementation}
        output = attention(query, key, value, window=self.window, **layout.sequences, **options)
        return output, None if state is None else state.filled(self.axes, key, value)
