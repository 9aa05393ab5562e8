"""SmolLM3: a Llama in which some layers have no RoPE."""

import dataclasses
from typing import Any, Self

from fusedjax._base import settings as read
from fusedjax.models._common.config import (
    FULL,
    SLIDING,
    DecoderConfig,
    ModelType,
    read_attention_bias,
    read_windows,
)
from fusedjax.models._common.decoder import Decoder
from fusedjax.ops.rope.rotary import Rotary

_DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6}
_DEFAULTS |= {"tie_word_embeddings": True, "eos_token_id": 128_001, "pad_token_id": 128_004}
_SIZES = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 11_008}
_SIZES |= {"num_hidden_layers": 36, "num_attention_heads": 16}
_MODEL_TYPES = {"smollm3": ModelType("SmolLM3ForCausalLM", _DEFAULTS, _SIZES)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolLM3Config(DecoderConfig):
    MODEL_TYPES = _MODEL_TYPES

    has_rope: tuple[bool, ...]

    def of_layer(self, index: int) -> Self:
        return self if self.has_rope[index] else dataclasses.replace(self, rotary=Rotary(()))

    @classmethod
    def _read_fields(cls, settings: read.Settings) -> dict[str, Any]:
        read.check_supported(settings, "hidden_act", "silu", "swish")
        shared = super()._read_fields(settings)
        layers = shared["num_hidden_layers"]
        has_rope = _layers_with_rope(settings, layers)
        if settings.get("layer_types") is None:
            is_on = read.flag(settings, "use_sliding_window") and settings.get("sliding_window")
            types = [SLIDING if is_on and not each else FULL for each in has_rope]
            settings = {**settings, "layer_types": types}
        return {
            **shared,
            **read_windows(settings, layers, period=1),
            **read_attention_bias(settings),
            "mlp_bias": read.flag(settings, "mlp_bias"),
            "has_rope": has_rope,
            "rotary": Rotary.from_settings(settings, shared["head_dim"]),
        }


class SmolLM3(Decoder):
    _CONFIG = SmolLM3Config


def _layers_with_rope(settings: read.Settings, layers: int) -> tuple[bool, ...]:
    # Despite its name, this list has 1 for a layer that has RoPE.
    if (given := settings.get("no_rope_layers")) is None:
        period = read.size(settings, "no_rope_layer_interval", 4)
        return tuple((index + 1) % period > 0 for index in range(layers))
    if not isinstance(given, list) or len(given) < layers or any(x not in (0, 1) for x in given):
        raise ValueError(
            f"The config's `no_rope_layers` must give 0 or 1 for each of its {layers} layers. "
            f"Received {given!r}."
        )
    return tuple(map(bool, given[:layers]))
