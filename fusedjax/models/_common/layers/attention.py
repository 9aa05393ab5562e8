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
from fusedjax.ops.rope.rotary import Rotary


class Attention(nnx.Module):
    """Grouped-query self-attention with rotary positions.

    Args:
        window: How many tokens a query sees, its own included. By default all the earlier ones.
        is_gated: Whether `q_proj` gives each head a gate on its output, after its query.
        sections: For multimodal positions, how many pairs of features follow each kind.
        has_sinks: Whether each head learns the logit of attending to nothing.
    """

    # Each group has one input, so `generate` multiplies by it at once.
    PROJECTIONS: tuple[tuple[str, ...], ...] = ("q_proj", "k_proj", "v_proj"), ("o_proj",)

    def __init__(
        self,
        factory: LayerFactory,
        window: int | None = None,
        is_gated: bool = False,
        sections: tuple[int, ...] | None = None,
        has_sinks: bool = False,
    ) -> None:
        config, self.axes = factory.config, factory.axes
        self.window, self.is_gated, self.sections = window, is_gated, sections
        self.key_heads, self.head_dim = config.num_key_value_heads, config.head_dim
        self.rotary = config.rotary
        self.scale = config.attention_scale or config.head_dim**-0.5
        self.softcap = config.attn_logit_softcapping
        self.implementation: Implementation = None
        self._make_projections(factory)
        if has_sinks:
            self.sinks = nnx.Param(jnp.zeros(config.num_attention_heads, factory.param_dtype))

    def _make_projections(self, factory: LayerFactory) -> None:
        """Sets them, and the norms of the queries and keys."""
        config = factory.config
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        gate_size = query_size if self.is_gated else 0
        self.q_proj = factory.linear(config.hidden_size, query_size + gate_size, config.qkv_bias)
        self.k_proj = factory.linear(config.hidden_size, key_size, config.qkv_bias)
        self.v_proj = factory.linear(config.hidden_size, key_size, config.qkv_bias)
        self.o_proj = factory.linear(query_size, config.hidden_size, config.output_bias)
        self.q_norm: Any = factory.norm(config.head_dim) if config.qk_norm else None
        self.k_norm: Any = factory.norm(config.head_dim) if config.qk_norm else None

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
        first = getattr(self, self.PROJECTIONS[0][0])
        if not (isinstance(state, Paged) and state.tables and isinstance(first, MergedPart)):
            return None
        query, key = map(norm_terms, self._head_norms())
        if query is None or key is None or query[1:] != key[1:]:
            return None
        heads = first.whole(x).reshape(len(x), 1, -1, self.head_dim)
        extras = Extras(query.scale, key.scale)
        if self.rotary.frequencies:
            rotary = self._rotary_for(layout)
            extras = extras._replace(turns=turns(layout.positions[:, 0], rotary, x.dtype))
        options = {"is_gated": self.is_gated, "epsilon": query.epsilon, "offset": query.offset}
        return self._step(state, [heads], extras, **options)

    def _step(
        self, state: Paged, heads: list[jax.Array], extras: Extras, **options: Any
    ) -> tuple[jax.Array, Paged]:
        options |= {"scale": self.scale, "softcap": self.softcap}
        extras = extras._replace(sinks=self._sinks())
        return state.stepped(self.axes, self.implementation, heads, extras, **options)

    def _in_parts(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        query, key, value = self._project(x)
        query, key, value = (
            self._heads(each, x.dtype, parts)
            for each, parts in ((query, 1 + self.is_gated), (key, 1), (value, 1))
        )
        if self.is_gated:
            query, gate = jnp.split(query, 2, axis=-1)
        query_norm, key_norm = self._head_norms()
        if query_norm is not None and key_norm is not None:
            query, key = query_norm(query), key_norm(key)
        query, key = self._rotated(query, layout), self._rotated(key, layout)
        output, state = self._attend(query, key, value, layout, state)
        output = jax.lax.collapse(output, 2)
        if self.is_gated:
            output *= jax.lax.collapse(jax.nn.sigmoid(gate), 2)
        return output, state

    def _project(self, x: jax.Array) -> list[jax.Array]:
        return project(x, self.q_proj, self.k_proj, self.v_proj)

    def _head_norms(self) -> tuple[Any, Any]:
        return self.q_norm, self.k_norm

    def _heads(self, projected: jax.Array, dtype: np.dtype, parts: int = 1) -> jax.Array:
        shape = projected.shape[-1] // (parts * self.head_dim), parts * self.head_dim
        # A float32 adapter widens its projection's output.
        split = projected.astype(dtype).reshape(*projected.shape[:2], *shape)
        return keep_split(self.axes, split, "batch", "sequence", "heads")

    def _rotary_for(self, layout: SequenceLayout) -> Rotary:
        return self.rotary

    def _rotated(self, x: jax.Array, layout: SequenceLayout) -> jax.Array:
        if not self.rotary.frequencies:
            return x
        rotary = self._rotary_for(layout)
        return rotate(x, layout.positions, rotary, self.sections, self.axes, self.implementation)

    def _sinks(self) -> jax.Array | None:
        return self.sinks[...] if hasattr(self, "sinks") else None

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, layout: SequenceLayout, state: Any
    ) -> tuple[jax.Array, Any]:
        if isinstance(state, Paged) and state.tables:
            return self._step(state, [query, key, value], Extras())
        options: dict[str, Any] = {"window": self.window, "scale": self.scale}
        options |= {"softcap": self.softcap, "sinks": self._sinks()}
        if isinstance(state, AttentionState):
            assert layout.slots is not None
            held = KeyValues(state.keys, state.values)
            output, held = attend_with_cache(
                self.axes, query, key, value, held, layout.slots, **options
            )
            return output, AttentionState(*held, self.window)
        options |= {"axes": self.axes, "implementation": self.implementation}
        output = attention(query, key, value, **layout.sequences, **options)
        return output, None if state is None else state.filled(self.axes, key, value)
