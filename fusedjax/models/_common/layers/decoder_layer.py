"""The usual layer of a decoder."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.attention import Attention
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.norms import normalized_sum
from fusedjax.models._common.sharding import ModelMesh


class DecoderLayer(nnx.Module):
    """A mixer of tokens and then the MLP, each normalised before and added to the residual after.

    The mixer is `Attention(factory, **options)`, unless a subclass replaces the last three methods.
    """

    _ATTENTION = Attention

    def __init__(self, factory: LayerFactory, has_experts: bool = False, **options: Any) -> None:
        self.has_experts = has_experts
        self.input_layernorm = factory.norm(factory.config.hidden_size)
        self._make_mixer(factory, **options)
        self.post_attention_layernorm = factory.norm(factory.config.hidden_size)
        self.mlp: Any = factory.experts() if has_experts else factory.mlp()

    def __call__(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[Any, ...]:
        """Returns the new hidden states and state, and with experts their routing."""
        mixed, state = self._mix(self.input_layernorm(x), layout, state)
        normed, x = normalized_sum(self.post_attention_layernorm, mixed.astype(x.dtype), x)
        if not self.has_experts:
            return x + self.mlp(normed).astype(x.dtype), state
        options = {"where": layout.is_real, "expert_ids": layout.expert_ids}
        output, routing = self.mlp(normed, **options, return_routing=True)
        return x + output.astype(x.dtype), state, routing

    @property
    def takes_packings(self) -> bool:
        """Whether the mixer reads `layout.packing`. One that did not would mix the branches."""
        return type(self)._mix is DecoderLayer._mix

    def init_state(
        self, batch: int, max_length: int, dtype: np.dtype, mesh: ModelMesh | None
    ) -> Any:
        """Returns this layer's part of an empty cache."""
        return self.self_attn.init_state(batch, max_length, dtype, mesh)

    def _make_mixer(self, factory: LayerFactory, **options: Any) -> None:
        self.self_attn = self._ATTENTION(factory, **options)

    def _mix(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        return self.self_attn(x, layout, state)
