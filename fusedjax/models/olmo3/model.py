"""Olmo 3, which normalises what each block adds, and its queries and keys over all their heads."""

from typing import Any

import jax
from flax import nnx

from fusedjax._base import settings as read
from fusedjax.models._common.config import (
    FULL,
    SLIDING,
    DecoderConfig,
    ModelType,
    read_attention_bias,
    read_windows,
    rope_of_type,
)
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.attention import Attention
from fusedjax.models._common.layers.decoder_layer import DecoderLayer
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.ops.rope.rotary import Rotary

_THETA = 500_000.0
_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096}
_DEFAULTS |= {"eos_token_id": 50_279, "pad_token_id": 1}
_SIZES = {"vocab_size": 50_304, "hidden_size": 4096, "intermediate_size": 11_008}
_SIZES |= {"num_hidden_layers": 32, "num_attention_heads": 32}
_MODEL_TYPES = {"olmo3": ModelType("Olmo3ForCausalLM", _DEFAULTS, _SIZES)}


class Olmo3Config(DecoderConfig):
    MODEL_TYPES = _MODEL_TYPES

    @classmethod
    def _read_fields(cls, settings: read.Settings) -> dict[str, Any]:
        read.check_supported(settings, "hidden_act", "silu", "swish")
        shared = super()._read_fields(settings)
        # As in transformers, `rope_theta` is that of the full layers alone.
        thetas = {FULL: settings.get("rope_theta", _THETA), SLIDING: _THETA}
        full, sliding = (
            Rotary.from_settings(rope_of_type(settings, *each), shared["head_dim"])
            for each in thetas.items()
        )
        return {
            **shared,
            **read_windows(settings, shared["num_hidden_layers"], period=4),
            **read_attention_bias(settings),
            "rotary": full,
            "sliding_rotary": sliding,
        }


class Olmo3Attention(Attention):
    def _make_projections(self, factory: LayerFactory) -> None:
        super()._make_projections(factory)
        self.q_norm = nnx.data(factory.norm(self.q_proj.out_features))
        self.k_norm = nnx.data(factory.norm(self.k_proj.out_features))

    def _head_norms(self) -> tuple[Any, Any]:
        return None, None

    def _project(self, x: jax.Array) -> list[jax.Array]:
        query, key, value = super()._project(x)
        return [self.q_norm(query), self.k_norm(key), value]

    def _fused_step(self, x: jax.Array, layout: SequenceLayout, state: Any) -> None:
        """The decoding kernels can only normalise a head at a time."""


class Olmo3Layer(DecoderLayer):
    def __init__(self, factory: LayerFactory, has_experts: bool, **options: Any) -> None:
        self.self_attn, self.mlp = Olmo3Attention(factory, **options), factory.mlp()
        self.post_attention_layernorm = factory.norm(factory.config.hidden_size)
        self.post_feedforward_layernorm = factory.norm(factory.config.hidden_size)

    def __call__(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[Any, ...]:
        mixed, state = self._mix(x, layout, state)
        x += self.post_attention_layernorm(mixed)
        return x + self.post_feedforward_layernorm(self.mlp(x)), state


class Olmo3(Decoder):
    _CONFIG = Olmo3Config
    _LAYER = Olmo3Layer
