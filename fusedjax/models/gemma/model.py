"""Gemma's layers, which normalise both what a block reads and what it adds."""

from typing import Any

import jax

from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.decoder_layer import DecoderLayer
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.norms import ZeroCenteredFactory, normalized_sum
from fusedjax.models._common.multimodal_text import TextFormat
from fusedjax.models.gemma.config import NESTED, GemmaConfig


class GemmaLayer(DecoderLayer):
    def __init__(self, factory: LayerFactory, has_experts: bool, **options: Any) -> None:
        super().__init__(factory, **options)
        self.pre_feedforward_layernorm = factory.norm(factory.config.hidden_size)
        self.post_feedforward_layernorm = factory.norm(factory.config.hidden_size)

    def __call__(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[Any, ...]:
        mixed, state = self._mix(self.input_layernorm(x), layout, state)
        mixed = self.post_attention_layernorm(mixed)
        normed, x = normalized_sum(self.pre_feedforward_layernorm, mixed, x)
        return x + self.post_feedforward_layernorm(self.mlp(normed)), state


class Gemma(Decoder):
    _CONFIG = GemmaConfig
    _CHECKPOINT = TextFormat(NESTED)
    _FACTORY = ZeroCenteredFactory
    _LAYER = GemmaLayer
