"""How the config.json of a Gemma 2 or 3 reads."""

from typing import Any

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
from fusedjax.models._common.multimodal_text import text_settings
from fusedjax.ops.rope.rotary import Rotary

NESTED = "gemma3"
_OUTER = {"tie_word_embeddings": True, "eos_token_id": 1, "pad_token_id": 0}
_SHARED = _OUTER | {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_GEMMA2 = _SHARED | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
_GEMMA2 |= {"max_position_embeddings": 8192}
_GEMMA3 = _SHARED | {"max_position_embeddings": 131_072}
_SIZES = {"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216}
_SIZES |= {"num_hidden_layers": 26, "num_attention_heads": 8}
_MODEL_TYPES = {
    "gemma2": ModelType("Gemma2ForCausalLM", _GEMMA2, _SIZES | {"vocab_size": 256_000}),
    "gemma3_text": ModelType("Gemma3ForCausalLM", _GEMMA3, _SIZES),
    NESTED: ModelType("Gemma3ForConditionalGeneration", _OUTER, {"text_config": _SIZES}),
}


class GemmaConfig(DecoderConfig):
    """A cap that transformers ignores for a `model_type` is ignored here too."""

    MODEL_TYPES = _MODEL_TYPES

    @classmethod
    def _read_fields(cls, settings: read.Settings) -> dict[str, Any]:
        model_type = settings["model_type"]
        if model_type == NESTED:
            settings = text_settings(settings, _GEMMA3) | {"final_logit_softcapping": None}
        read.check_supported(settings, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        read.check_supported(settings, "use_bidirectional_attention", False)
        shared = super()._read_fields(settings)
        return {
            **shared,
            **(_gemma2 if model_type == "gemma2" else _gemma3)(settings, shared),
            **read_attention_bias(settings),
            "activation": "gelu",
            "embedding_scale": shared["hidden_size"] ** 0.5,
            "attention_scale": read.number(settings, "query_pre_attn_scalar", 256) ** -0.5,
            "final_logit_softcapping": read.optional_number(settings, "final_logit_softcapping"),
        }


def _gemma2(settings: read.Settings, shared: dict[str, Any]) -> dict[str, Any]:
    return read_windows(settings, shared["num_hidden_layers"], period=2) | {
        "rotary": Rotary.from_settings(settings, shared["head_dim"]),
        "attn_logit_softcapping": read.optional_number(settings, "attn_logit_softcapping"),
    }


def _gemma3(settings: read.Settings, shared: dict[str, Any]) -> dict[str, Any]:
    period = read.size(settings, "sliding_window_pattern", 6)
    thetas = {FULL: settings.get("rope_theta", 1e6), SLIDING: settings.get("rope_local_base_freq")}
    full, sliding = (
        Rotary.from_settings(rope_of_type(settings, *each), shared["head_dim"])
        for each in thetas.items()
    )
    own = {"rotary": full, "sliding_rotary": sliding, "qk_norm": True}
    return read_windows(settings, shared["num_hidden_layers"], period) | own
