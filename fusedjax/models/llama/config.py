"""The part of a config.json that decides what a Llama-family model computes."""

import dataclasses
from typing import Any, Self

from fusedjax._base import settings as read
from fusedjax._base.settings import Settings
from fusedjax.ops.rope.rotary import Rotary


@dataclasses.dataclass(frozen=True)
class _Family:
    architecture: str
    # Those of the `_OPTIONS` that transformers' model of this family reads. It ignores the others.
    options: tuple[str, ...]
    # What transformers assumes for an absent key.
    defaults: dict[str, Any]


_OPTIONS = ("attention_bias", "mlp_bias", "sliding_window", "layer_types")
_WINDOWED = ("sliding_window", "layer_types")
FULL, SLIDING = "full_attention", "sliding_attention"
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}
FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM",
        ("attention_bias", "mlp_bias"),
        {"max_position_embeddings": 2048, "eos_token_id": 2},
    ),
    "mistral": _Family(
        "MistralForCausalLM",
        _WINDOWED,
        {
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "eos_token_id": 2,
        },
    ),
    "qwen2": _Family("Qwen2ForCausalLM", _WINDOWED, _QWEN),
    "qwen3": _Family("Qwen3ForCausalLM", ("attention_bias", *_WINDOWED), _QWEN | {"head_dim": 128}),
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
    layer_types: tuple[str, ...]
    rotary: Rotary
    initializer_range: float = dataclasses.field(compare=False)

    @property
    def decoder_prefix(self) -> str:
        """What the names of the decoder's tensors start with."""
        return "model"

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Reads a config.json's dictionary, and rejects what the model does not implement."""
        model_type = settings["model_type"]
        family = FAMILIES[model_type]
        ignored = {name: None for name in _OPTIONS if name not in family.options}
        settings = {**family.defaults, **settings, **ignored}
        _check_implemented(settings, family)

        layers = read.size(settings, "num_hidden_layers", most=read.MOST_LISTED)
        window, layer_types = _windows(settings, layers)
        hidden_size = read.size(settings, "hidden_size")
        heads = read.size(settings, "num_attention_heads")
        key_heads = read.size(settings, "num_key_value_heads", heads)
        read.check_multiple("num_attention_heads", heads, "`num_key_value_heads`", key_heads)
        if model_type == "llama" or settings.get("head_dim") is None:
            read.check_multiple("hidden_size", hidden_size, "`num_attention_heads`", heads)
        head_dim = read.size(settings, "head_dim", hidden_size // heads, most=read.MOST_LISTED)
        read.check_multiple("head_dim", head_dim, "the features that RoPE pairs", 2)
        return cls(
            architecture=family.architecture,
            vocab_size=read.size(settings, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=read.size(settings, "intermediate_size"),
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            head_dim=head_dim,
            rms_norm_eps=read.number(settings, "rms_norm_eps", 1e-6),
            tie_word_embeddings=read.flag(settings, "tie_word_embeddings"),
            qkv_bias=read.flag(settings, "attention_bias") or model_type == "qwen2",
            output_bias=read.flag(settings, "attention_bias"),
            mlp_bias=read.flag(settings, "mlp_bias"),
            qk_norm=model_type == "qwen3",
            sliding_window=window,
            layer_types=layer_types,
            rotary=Rotary.from_settings(settings, head_dim),
            initializer_range=read.number(settings, "initializer_range", 0.02),
        )


def read_layer_types(settings: Settings, layers: int, *known: str) -> tuple[str, ...]:
    """Returns the config's `layer_types`, which must be among those `known`."""
    types = settings["layer_types"]
    if not isinstance(types, list) or len(types) != layers or any(t not in known for t in types):
        raise ValueError(
            f"The config's `layer_types` must give {' or '.join(map(repr, known))} for each of its "
            f"{layers} layers. Received {types!r}."
        )
    return tuple(types)


def _windows(settings: Settings, layers: int) -> tuple[int | None, tuple[str, ...]]:
    """Returns the window, and which layers have it. Many configs give one that no layer has."""
    is_qwen = settings["model_type"] in ("qwen2", "qwen3")
    is_on = settings.get("sliding_window") not in (None, False)
    is_on = is_on and (not is_qwen or read.flag(settings, "use_sliding_window"))
    if settings.get("layer_types") is not None:
        types = read_layer_types(settings, layers, FULL, *[SLIDING] * is_on)
    else:
        first = read.size(settings, "max_window_layers", 28, least=0) if is_qwen and is_on else 0
        types = tuple(SLIDING if is_on and index >= first else FULL for index in range(layers))
    return read.size(settings, "sliding_window") if SLIDING in types else None, types


def _check_implemented(settings: Settings, family: _Family) -> None:
    check_language_model(settings, family.architecture)
    read.check_supported(settings, "hidden_act", "silu", "swish")
    read.check_supported(settings, "is_causal", True)
    read.check_supported(settings, "rope_interleaved", False)
    for name in ("quantization_config", "per_layer_config", "transformers_weights"):
        read.check_supported(settings, name, {})


def check_language_model(settings: Settings, architecture: str) -> None:
    """Refuses a model of another task. Trainers rename the class freely, so no more is asked."""
    if any(task in str(settings.get("architectures")) for task in ("Classif", "QuestionAnswer")):
        read.check_supported(settings, "architectures", [architecture])
