"""How the config.json of a Llama, Mistral, Mixtral, Qwen2 or Qwen3 reads."""

from typing import Any

from fusedjax._base import settings as read
from fusedjax._base.settings import Settings
from fusedjax.models._common.config import (
    FULL,
    SLIDING,
    DecoderConfig,
    ModelType,
    read_experts,
    read_layer_types,
)
from fusedjax.ops.rope.rotary import Rotary

_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}
_SIZES = {"vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008}
_SIZES |= {"num_hidden_layers": 32, "num_attention_heads": 32}
_MISTRAL_SIZES = _SIZES | {"intermediate_size": 14_336}
_QWEN_SIZES = _SIZES | {"vocab_size": 151_936, "intermediate_size": 22_016}
_MIXTRAL = _LLAMA | _MISTRAL | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_QWEN_MOE_SIZES = _QWEN_SIZES | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
}
_MODEL_TYPES = {
    "llama": ModelType("LlamaForCausalLM", _LLAMA, _SIZES),
    "mistral": ModelType("MistralForCausalLM", _LLAMA | _MISTRAL, _MISTRAL_SIZES),
    "qwen2": ModelType("Qwen2ForCausalLM", _QWEN, _QWEN_SIZES),
    "qwen3": ModelType("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _QWEN_SIZES),
    "mixtral": ModelType("MixtralForCausalLM", _MIXTRAL, _MISTRAL_SIZES),
    "qwen3_moe": ModelType(
        "Qwen3MoeForCausalLM", _QWEN | {"num_key_value_heads": 4}, _QWEN_MOE_SIZES
    ),
}


class LlamaConfig(DecoderConfig):
    """An option that transformers ignores for a `model_type` is ignored here too."""

    MODEL_TYPES = _MODEL_TYPES

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        read.check_supported(settings, "hidden_act", "silu", "swish")
        model_type, shared = settings["model_type"], super()._read_fields(settings)
        if model_type == "llama":
            size, heads = shared["hidden_size"], shared["num_attention_heads"]
            read.check_multiple("hidden_size", size, "`num_attention_heads`", heads)
            settings = {**settings, "sliding_window": None, "layer_types": None}
        experts = _experts(settings, shared)
        if experts:  # Any window is every layer's.
            settings = {**settings, "layer_types": None, "max_window_layers": 0}
        types = _layer_types(settings, shared["num_hidden_layers"])
        has_bias = model_type in ("llama", "qwen3", "qwen3_moe") and read.flag(
            settings, "attention_bias"
        )
        return (
            shared
            | experts
            | {
                "qkv_bias": has_bias or model_type == "qwen2",
                "output_bias": has_bias,
                "mlp_bias": model_type == "llama" and read.flag(settings, "mlp_bias"),
                "qk_norm": model_type in ("qwen3", "qwen3_moe"),
                "sliding_window": read.size(settings, "sliding_window")
                if SLIDING in types
                else None,
                "layer_types": types,
                "rotary": Rotary.from_settings(settings, shared["head_dim"]),
            }
        )


def _experts(settings: Settings, shared: dict[str, Any]) -> dict[str, Any]:
    layers = range(shared["num_hidden_layers"])
    if settings["model_type"] == "mixtral":
        read.check_supported(settings, "router_jitter_noise", 0)
        width = {"moe_intermediate_size": shared["intermediate_size"]}
        return read_experts(settings, layers, 8, 2) | width
    if settings["model_type"] != "qwen3_moe":
        return {}
    step = read.size(settings, "decoder_sparse_step", 1)
    dense = settings.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise ValueError(f"The config's `mlp_only_layers` must be a list. Received {dense!r}.")
    sparse = (index for index in layers if index not in dense and (index + 1) % step == 0)
    return read_experts(settings, sparse, 128, 8) | {
        "moe_intermediate_size": read.size(settings, "moe_intermediate_size", 768),
        "norm_topk_prob": read.flag(settings, "norm_topk_prob"),
    }


def _layer_types(settings: Settings, layers: int) -> tuple[str, ...]:
    """Returns which layers have the window. Many configs give one that no layer has."""
    is_qwen = settings["model_type"] in ("qwen2", "qwen3", "qwen3_moe")
    is_on = settings.get("sliding_window") not in (None, False)
    is_on = is_on and (not is_qwen or read.flag(settings, "use_sliding_window"))
    if settings.get("layer_types") is not None:
        return read_layer_types(settings, layers, FULL, *[SLIDING] * is_on)
    first = read.size(settings, "max_window_layers", 28, least=0) if is_qwen and is_on else 0
    return tuple(SLIDING if is_on and index >= first else FULL for index in range(layers))
