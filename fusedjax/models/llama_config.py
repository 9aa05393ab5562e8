"""The part of a config.json that decides what a Llama-family model computes."""

import dataclasses
import re
from typing import Any, Self

from fusedjax._core import settings as read
from fusedjax._core.rotary import Rotary
from fusedjax._core.settings import Settings


@dataclasses.dataclass(frozen=True)
class _Family:
    architecture: str
    # Those of the `_OPTIONS` that transformers' model of this family reads.
    options: tuple[str, ...]
    # What transformers assumes for an absent key, where that differs from Llama.
    defaults: dict[str, Any]


# Old checkpoints store RoPE's frequencies, which are not weights: the config gives them.
_DERIVED = re.compile(r"model\.(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq")
_OPTIONS = ("attention_bias", "mlp_bias", "sliding_window")
FAMILIES = {
    "llama": _Family("LlamaForCausalLM", ("attention_bias", "mlp_bias"), {}),
    "mistral": _Family(
        "MistralForCausalLM",
        ("sliding_window",),
        {"num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": _Family("Qwen2ForCausalLM", (), {"num_key_value_heads": 32}),
    "qwen3": _Family(
        "Qwen3ForCausalLM", ("attention_bias",), {"num_key_value_heads": 32, "head_dim": 128}
    ),
}


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    """A checked config. Fields that config.json also has keep their names."""

    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    sliding_window: int | None
    rotary: Rotary
    initializer_range: float = dataclasses.field(compare=False)

    @property
    def decoder_prefix(self) -> str:
        """What the names of the decoder's tensors start with."""
        return "model"

    def own_tensors(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Returns those of a checkpoint's tensors that must be the model's parameters."""
        return {name: each for name, each in tensors.items() if not _DERIVED.fullmatch(name)}

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Reads a config.json's dictionary, and rejects what the model does not implement."""
        model_type = settings["model_type"]
        family = FAMILIES[model_type]
        settings = {**family.defaults, **settings}
        if model_type in ("qwen2", "qwen3"):
            # Their configs give a window even when `use_sliding_window` turns it off.
            settings["sliding_window"] = None
        _check_implemented(settings, family)

        hidden_size = read.size(settings, "hidden_size")
        heads = read.size(settings, "num_attention_heads")
        key_heads = read.size(settings, "num_key_value_heads", heads)
        read.check_multiple("num_attention_heads", heads, "`num_key_value_heads`", key_heads)
        if model_type == "llama" or settings.get("head_dim") is None:
            read.check_multiple("hidden_size", hidden_size, "`num_attention_heads`", heads)
        head_dim = read.size(settings, "head_dim", hidden_size // heads)
        read.check_multiple("head_dim", head_dim, "the features that RoPE pairs", 2)
        has_window = settings.get("sliding_window") not in (None, False)
        return cls(
            architecture=family.architecture,
            vocab_size=read.size(settings, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=read.size(settings, "intermediate_size"),
            num_hidden_layers=read.size(settings, "num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            head_dim=head_dim,
            rms_norm_eps=read.number(settings, "rms_norm_eps", 1e-6),
            tie_word_embeddings=read.flag(settings, "tie_word_embeddings"),
            qkv_bias=read.flag(settings, "attention_bias") or model_type == "qwen2",
            output_bias=read.flag(settings, "attention_bias"),
            mlp_bias=read.flag(settings, "mlp_bias"),
            qk_norm=model_type == "qwen3",
            sliding_window=read.size(settings, "sliding_window") if has_window else None,
            rotary=Rotary.from_settings(settings, head_dim),
            initializer_range=read.number(settings, "initializer_range", 0.02),
        )


def _check_implemented(settings: Settings, family: _Family) -> None:
    read.check_supported(settings, "architectures", [family.architecture])
    read.check_supported(settings, "hidden_act", "silu", "swish")
    read.check_supported(settings, "attention_dropout", 0)
    read.check_supported(settings, "is_causal", True)
    for name in ("rope_interleaved", "use_sliding_window", *_OPTIONS):
        if name not in family.options:
            read.check_supported(settings, name, False)
    for name in ("quantization_config", "auto_map", "per_layer_config", "transformers_weights"):
        read.check_supported(settings, name)
    # Every layer must attend as `sliding_window` says.
    attention = "sliding_attention" if settings.get("sliding_window") else "full_attention"
    for layer_type in settings.get("layer_types") or ():
        read.check_supported({"layer_types": layer_type}, "layer_types", attention)
