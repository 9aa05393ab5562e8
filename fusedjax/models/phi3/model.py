"""Phi-3's layers, which hold projections of one input side by side."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from fusedjax._base import concrete
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common import parameter_roles
from fusedjax.models._common.cache import is_attention
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.attention import Attention
from fusedjax.models._common.layers.decoder_layer import DecoderLayer
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.sharding import keep_split
from fusedjax.models.phi3.config import Phi3Config
from fusedjax.ops.gated.api import swiglu
from fusedjax.ops.rope.rotary import Rotary

_ONE_ROTATION = (
    "To give every position the long rotation, copy `long_factor` over `short_factor` in a copy of "
    "the config."
)
_RULES = {
    **parameter_roles.SHARED,
    **parameter_roles.widening("qkv_proj", "gate_up_proj"),
}


class Phi3Attention(Attention):
    PROJECTIONS = ("qkv_proj",), ("o_proj",)

    def __call__(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        room = state.keys.shape[2] if is_attention(state) else 0
        if self.long_rotary is not None and room > self.short_context:
            raise ValueError(
                f"This model's cache can have room for at most {self.short_context} tokens, past "
                f"which LongRoPE rotates every key anew. Received {room}. {_ONE_ROTATION}"
            )
        return super().__call__(x, layout, state)

    def frequencies(self, is_long: jax.Array) -> Any:
        long, short = (jnp.array(x.frequencies, self.wide) for x in (self.long_rotary, self.rotary))
        return jnp.where(is_long, long, short)

    def _make_projections(self, factory: LayerFactory) -> None:
        config: Any = factory.config
        self.long_rotary, self.short_context = config.long_rotary, config.short_context
        self.wide = wide_dtype(factory.dtype)
        query_size = config.num_attention_heads * self.head_dim
        key_size = self.key_heads * self.head_dim
        self.cuts = query_size, query_size + key_size
        self.qkv_proj = factory.linear(config.hidden_size, query_size + 2 * key_size)
        self.o_proj = factory.linear(query_size, config.hidden_size)
        self.q_norm = self.k_norm = None

    def _project(self, x: jax.Array) -> list[jax.Array]:
        return jnp.split(self.qkv_proj(x), self.cuts, axis=-1)

    def _rotary_for(self, layout: SequenceLayout) -> Rotary:
        if self.long_rotary is None:
            return self.rotary
        if hasattr(self, "fixed"):  # By `generate`
            return dataclasses.replace(self.rotary, frequencies=self.fixed[...])
        is_long = layout.positions >= self.short_context
        is_long = is_long if layout.is_real is None else is_long & layout.is_real
        return dataclasses.replace(self.rotary, frequencies=self.frequencies(is_long.any()))


class Phi3MLP(nnx.Module):
    PROJECTIONS = ("gate_up_proj",), ("down_proj",)

    def __init__(self, factory: LayerFactory) -> None:
        features, width = factory.config.hidden_size, factory.config.intermediate_size
        self.gate_up_proj = factory.linear(features, 2 * width)
        self.down_proj = factory.linear(width, features)
        self.axes = factory.axes
        self.implementation: Implementation = None

    def __call__(self, x: jax.Array) -> jax.Array:
        halves = jnp.split(self.gate_up_proj(x), 2, axis=-1)
        gate, up = (keep_split(self.axes, each, "batch", "sequence", "heads") for each in halves)
        product = swiglu(gate, up, axes=self.axes, implementation=self.implementation)
        return keep_split(self.axes, self.down_proj(product), "batch", "sequence")


class _Factory(LayerFactory):
    def mlp(self) -> Any:
        return Phi3MLP(self)


class Phi3Layer(DecoderLayer):
    _ATTENTION = Phi3Attention


class Phi3(Decoder):
    config: Phi3Config
    _CONFIG = Phi3Config
    _FACTORY = _Factory
    _LAYER = Phi3Layer
    _SPLIT_RULES = _RULES

    def _to_continue(self, is_prompt: jax.Array, steps: int) -> Self:
        """Fixes the rotation for the whole call, by its longest prompt."""
        if self.config.long_rotary is None:
            return self
        longest, context = is_prompt.sum(1).max(), self.config.short_context
        crosses = (longest <= context) & (context < longest + steps)
        if concrete.values(crosses):
            raise ValueError(
                f"This model's rows cannot grow past {context} tokens, where LongRoPE rotates "
                f"every key anew. Received prompts of up to {longest} and "
                f"`max_new_tokens={steps}`. Lower that to {context - longest}. {_ONE_ROTATION}"
            )
        model = nnx.clone(self)
        chosen = model.layers[0].self_attn.frequencies(longest > context)
        for layer in model.layers:
            layer.self_attn.fixed = nnx.Variable(jnp.where(crosses, jnp.nan, chosen))
        return model
