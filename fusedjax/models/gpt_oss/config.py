"""How the config.json of a gpt-oss reads."""

from typing import Any

from fusedjax._base import settings as read
from fusedjax.models._common.config import (
    DecoderConfig,
    ModelType,
    read_attention_bias,
    read_experts,
    read_windows,
)
from fusedjax.ops.moe.xla import GPT_OSS_LIMIT, GPT_OSS_SLOPE
from fusedjax.ops.rope.rotary import Rotary

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"max_position_embeddings": 131_072, "rope_theta": 150_000.0, "attention_bias": True}
_SIZES = {"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880}
_SIZES |= {"num_hidden_layers": 36, "num_attention_heads": 64}
_MODEL_TYPES = {"gpt_oss": ModelType("GptOssForCausalLM", _DEFAULTS, _SIZES)}


class GptOssConfig(DecoderConfig):
    MODEL_TYPES = _MODEL_TYPES

    @classmethod
    def _read_fields(cls, settings: read.Settings) -> dict[str, Any]:
        read.check_supported(settings, "swiglu_limit", GPT_OSS_LIMIT)
        read.check_supported(settings, "swiglu_alpha", GPT_OSS_SLOPE)
        settings = {**settings, "rope_parameters": settings.get("rope_parameters") or _YARN}
        # Such experts are unpacked as they are read.
        if read.section(settings, "quantization_config", {}).get("quant_method") == "mxfp4":
            settings["quantization_config"] = None
        shared = super()._read_fields(settings)
        layers = shared["num_hidden_layers"]
        return {
            **shared,
            **read_windows(settings, layers, period=2),
            **read_attention_bias(settings),
            **read_experts(settings, range(layers), 128, 4),
            "moe_intermediate_size": shared["intermediate_size"],
            "rotary": Rotary.from_settings(settings, shared["head_dim"]),
        }
