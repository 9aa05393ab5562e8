"""Gemma 4's layer. It may borrow keys and values, run experts, and take an input of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fusedjax._base import tokens
from fusedjax._base.dtypes import wide_dtype
from fusedjax._flax.experts import Routing, of_chosen, route
from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common.checkpoint_format import Constant
from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.attention import Attention
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.norms import normalized_sum
from fusedjax.models._common.sharding import keep_split
from fusedjax.nnx.experts import Experts
from fusedjax.nnx.linear import project
from fusedjax.ops.gated.api import geglu
from fusedjax.ops.moe.api import mixture_of_experts


class Gemma4Attention(Attention):
    """A layer that `borrows` has queries alone. In some others, the keys are the values too."""

    def __init__(self, factory: LayerFactory, window: int | None, borrows: bool) -> None:
        config: Any = factory.config
        self.borrows = borrows
        names = ("q_proj", "k_proj", "v_proj")[: 1 if borrows else 3 - config.attention_k_eq_v]
        self.PROJECTIONS = names, ("o_proj",)
        super().__init__(factory, window)

    def __call__(  # type: ignore[override]
        self, x: jax.Array, layout: SequenceLayout, state: Any, lent: Any
    ) -> tuple[jax.Array, Any, Any]:
        """Also takes and returns the new tokens' keys and values. A lender's `state` comes too."""
        layers = (getattr(self, name) for name in self.PROJECTIONS[0])
        query, *own = (self._heads(each, x.dtype) for each in project(x, *layers))
        if not self.borrows:
            lent = self._rotated(self.k_norm(own[0]), layout), self.v_norm(own[-1])
        query = self._rotated(self.q_norm(query), layout)
        # A borrower stores the same keys and values in the same places again.
        output, state = self._attend(query, lent[0], lent[1], layout, state)
        output = self.o_proj(jax.lax.collapse(output, 2))
        return keep_split(self.axes, output, "batch", "sequence"), state, lent

    def _make_projections(self, factory: LayerFactory) -> None:
        config = factory.config
        sizes = [config.num_attention_heads * self.head_dim, *2 * [self.key_heads * self.head_dim]]
        for name, size in zip(self.PROJECTIONS[0], sizes, strict=False):
            setattr(self, name, factory.linear(config.hidden_size, size, config.qkv_bias))
        self.o_proj = factory.linear(sizes[0], config.hidden_size, config.output_bias)
        self.q_norm = factory.norm(self.head_dim)
        if not self.borrows:
            self.k_norm = factory.norm(self.head_dim)
            self.v_norm = factory.norm(self.head_dim, use_scale=False)


class Gemma4Router(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        config, self.top_k = factory.config, factory.config.num_experts_per_tok
        self.norm = factory.norm(config.hidden_size, use_scale=False)
        self.proj = factory.linear(config.hidden_size, config.num_experts)
        self.proj.preferred_element_type = wide_dtype(factory.dtype)
        self.scale = nnx.Param(jnp.ones(config.hidden_size, factory.param_dtype))
        self.per_expert_scale = nnx.Param(jnp.ones(config.num_experts, factory.param_dtype))

    def __call__(self, x: jax.Array, layout: SequenceLayout) -> tuple[Routing, jax.Array]:
        """Returns the choices, and their weights."""
        is_real = tokens.mask(layout.is_real, x.shape[:-1])
        scale = self.scale[...][None, None] * x.shape[-1] ** -0.5
        logits = self.proj(self.norm(tokens.keep(is_real, x)) * scale).astype(wide_dtype(x.dtype))
        ids, weights = route(logits, is_real, layout.expert_ids, self.top_k, normalize=True)
        return Routing(logits, ids), weights * of_chosen(
            self.per_expert_scale[...][None, None], ids
        )


class Gemma4Layer(nnx.Module):
    takes_packings = True

    def __init__(self, factory: LayerFactory, window: int | None, borrows: bool) -> None:
        config: Any = factory.config
        self.axes, self.has_experts = factory.axes, bool(config.expert_layers)
        self.implementation: Implementation = None
        features, own_size = config.hidden_size, config.hidden_size_per_layer_input
        self.input_layernorm = factory.norm(features)
        self.self_attn = Gemma4Attention(factory, window, borrows)
        self.post_attention_layernorm = factory.norm(features)
        self.pre_feedforward_layernorm = factory.norm(features)
        self.mlp: Any = factory.mlp()
        self.post_feedforward_layernorm = factory.norm(features)
        self.layer_scalar = Constant(jnp.ones(1, factory.param_dtype))
        if self.has_experts:
            self.router, self.experts = Gemma4Router(factory), Experts(*factory.stacks())
            self.post_feedforward_layernorm_1 = factory.norm(features)
            self.pre_feedforward_layernorm_2 = factory.norm(features)
            self.post_feedforward_layernorm_2 = factory.norm(features)
        if own_size:
            self.per_layer_input_gate = factory.linear(features, own_size)
            self.per_layer_projection = factory.linear(own_size, features)
            self.post_per_layer_input_norm = factory.norm(features)

    def __call__(
        self, x: jax.Array, layout: SequenceLayout, state: Any, lent: Any, own_input: Any
    ) -> tuple[Any, ...]:
        """Returns the hidden states, the state, the keys and values, and any routing."""
        mixed, state, lent = self.self_attn(self.input_layernorm(x), layout, state, lent)
        mixed = self.post_attention_layernorm(mixed)
        normed, x = normalized_sum(self.pre_feedforward_layernorm, mixed, x)
        output, routings = self.mlp(normed), []
        if self.has_experts:
            routed, routing = self._through_experts(x, layout)
            output, routings = self.post_feedforward_layernorm_1(output) + routed, [routing]
        x += self.post_feedforward_layernorm(output)
        if own_input is not None:
            gate = self.per_layer_input_gate(x)
            gated = geglu(gate, own_input, axes=self.axes, implementation=self.implementation)
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated))
        # `jax.grad` of a whole model reaches every variable, whatever its type.
        scalar = jax.lax.stop_gradient(self.layer_scalar[...][0])
        return (x * scalar).astype(x.dtype), state, lent, *routings

    def init_state(self, *sizes: Any) -> Any:
        return None if self.self_attn.borrows else self.self_attn.init_state(*sizes)

    def _through_experts(self, x: jax.Array, layout: SequenceLayout) -> tuple[jax.Array, Routing]:
        routing, weights = self.router(x, layout)
        options = {
            "axes": self.axes,
            "implementation": self.implementation,
            **self.experts.options(),
        }
        x, (gate_up, down) = self.pre_feedforward_layernorm_2(x), self.experts()
        output = mixture_of_experts(
            x, gate_up, down, routing.expert_ids, weights, activation="gelu", **options
        )
        return self.post_feedforward_layernorm_2(output), routing
