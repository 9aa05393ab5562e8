"""The part of a config.json that every family has, and how a family reads the rest."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from fusedjax._base import settings as read
from fusedjax._base.settings import Settings
from fusedjax.ops.rope.rotary import Rotary

FULL, SLIDING = "full_attention", "sliding_attention"


class ModelType(NamedTuple):
    """transformers' class for one `model_type`, and what it assumes for an absent key."""

    architecture: str
    defaults: Settings
    # Assumed only for a checkpoint, which has tensors to check them by.
    default_sizes: Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A checked config. Fields that config.json also has keep their names."""

    MODEL_TYPES: ClassVar[Mapping[str, ModelType]]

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
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: int | None = None
    activation: Any = "silu"  # That of the MLPs
    embedding_scale: float | None = None
    attention_scale: float | None = None  # By default `head_dim ** -0.5`
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    expert_layers: tuple[int, ...] = ()  # Those that have experts in place of an MLP
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int | None = None
    norm_topk_prob: bool = True
    layer_types: tuple[str, ...]
    rotary: Rotary
    sliding_rotary: Rotary | None = None  # That of the layers with a window, if they have their own
    initializer_range: float = dataclasses.field(compare=False)
    is_quantized: bool = dataclasses.field(default=False, compare=False)  # By bitsandbytes, to NF4

    @property
    def mlp_widths(self) -> dict[str, int]:
        """The settings that give the width of an MLP that the model has, its experts' aside."""
        has_dense = len(self.expert_layers) < self.num_hidden_layers
        widths = {
            "intermediate_size": has_dense and self.intermediate_size,
            "shared_expert_intermediate_size": self.shared_expert_intermediate_size,
        }
        return {name: width for name, width in widths.items() if width}

    def window_of(self, index: int) -> int | None:
        return self.sliding_window if self.layer_types[index] == SLIDING else None

    def of_layer(self, index: int) -> Self:
        """Returns the config that a layer is made from."""
        if self.layer_types[index] == SLIDING and self.sliding_rotary is not None:
            return dataclasses.replace(self, rotary=self.sliding_rotary)
        return self

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Reads a config.json's dictionary, and rejects what the model does not implement."""
        architecture, defaults, _ = cls.MODEL_TYPES[settings["model_type"]]
        # Trainers rename the class freely, so only a model of another task is refused.
        if re.search("Classif|QuestionAnswer", str(settings.get("architectures"))):
            read.check_supported(settings, "architectures", [architecture])
        return cls(architecture=architecture, **cls._read_fields({**defaults, **settings}))

    @classmethod
    def with_default_sizes(cls, settings: Settings) -> dict[str, Any]:
        """Returns a checkpoint's config, with the sizes that it leaves to transformers."""
        sizes = cls.MODEL_TYPES[settings["model_type"]].default_sizes
        filled = {**sizes, **settings}
        for name, section in sizes.items():
            if isinstance(section, dict) and isinstance(filled[name] or {}, dict):
                filled[name] = section | (filled[name] or {})
        return filled

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        """Reads what all families read alike. Each adds `layer_types`, `rotary` and its own."""
        read.check_supported(settings, "is_causal", True)
        read.check_supported(settings, "rope_interleaved", False)
        for name in ("per_layer_config", "transformers_weights"):
            read.check_supported(settings, name, {})
        hidden_size = read.size(settings, "hidden_size")
        heads = read.size(settings, "num_attention_heads")
        key_heads = read.size(settings, "num_key_value_heads", heads)
        read.check_multiple("num_attention_heads", heads, "`num_key_value_heads`", key_heads)
        if settings.get("head_dim") is None:
            read.check_multiple("hidden_size", hidden_size, "`num_attention_heads`", heads)
        head_dim = read.size(settings, "head_dim", hidden_size // heads, most=read.MOST_LISTED)
        read.check_multiple("head_dim", head_dim, "the features that RoPE pairs", 2)
        return {
            "vocab_size": read.size(settings, "vocab_size"),
            "hidden_size": hidden_size,
            "intermediate_size": read.size(settings, "intermediate_size"),
            "num_hidden_layers": read.size(settings, "num_hidden_layers", most=read.MOST_LISTED),
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "head_dim": head_dim,
            "rms_norm_eps": read.number(settings, "rms_norm_eps", 1e-6),
            "tie_word_embeddings": read.flag(settings, "tie_word_embeddings"),
            "initializer_range": read.number(settings, "initializer_range", 0.02),
            "is_quantized": _read_quantization(settings.get("quantization_config")),
        }


def _read_quantization(given: Any) -> bool:
    if given in (None, {}):
        return False
    section = given if isinstance(given, dict) else {}
    method, kind = section.get("quant_method"), section.get("bnb_4bit_quant_type", "fp4")
    if section.get("load_in_8bit"):
        came = "bitsandbytes' 8 bits"
    elif not section.get("load_in_4bit"):
        came = repr(method or given)
    elif kind != "nf4":
        came = f"bitsandbytes' {kind}"
    else:
        return True
    raise ValueError(
        f"The config's `quantization_config` must be unset or bitsandbytes' NF4. Received {came}. "
        'Load the checkpoint that this one was made from, with `quantize="nf4"` to get 4 bits.'
    )


def read_experts(
    settings: Settings, layers: Iterable[int], count: int, top_k: int
) -> dict[str, Any]:
    """Returns the fields that all mixtures share, given transformers' defaults for two of them."""
    # transformers takes either name for the count.
    name = "num_experts" if settings.get("num_local_experts") is None else "num_local_experts"
    count = read.size(settings, name, count, most=read.MOST_LISTED)
    if settings.get("num_experts") not in (None, count):
        raise ValueError(
            "The config's `num_experts` and `num_local_experts` must agree. Received "
            f"{settings['num_experts']!r} and {count}. Remove the wrong one."
        )
    return {
        "expert_layers": tuple(layers),
        "num_experts": count,
        "num_experts_per_tok": read.size(settings, "num_experts_per_tok", top_k, most=count),
    }


def read_layer_types(settings: Settings, layers: int, *known: str) -> tuple[str, ...]:
    """Returns the config's `layer_types`, which must be among those `known`."""
    types = settings.get("layer_types")
    if not isinstance(types, list) or len(types) != layers or any(t not in known for t in types):
        raise ValueError(
            f"The config's `layer_types` must give {' or '.join(map(repr, known))} for each of its "
            f"{layers} layers. Received {types!r}."
        )
    return tuple(types)


def read_windows(settings: Settings, layers: int, period: int) -> dict[str, Any]:
    """Returns the layers' types and their window. By default, every `period`th layer has none."""
    types = tuple(SLIDING if (index + 1) % period else FULL for index in range(layers))
    if settings.get("layer_types") is not None:
        types = read_layer_types(settings, layers, FULL, SLIDING)
    window = read.size(settings, "sliding_window") if SLIDING in types else None
    return {"layer_types": types, "sliding_window": window}


def rope_of_type(settings: Settings, layer_type: str, theta: Any) -> dict[str, Any]:
    """Returns RoPE's settings for one type of layer. The older `rope_scaling` is the full ones'."""
    sections = read.section(settings, "rope_parameters", {})
    if unknown := sorted(sections.keys() - {FULL, SLIDING}):
        raise ValueError(
            f"The config's `rope_parameters` must have a section for {FULL!r} and {SLIDING!r}. "
            f"Received {unknown}."
        )
    own = {"rope_type": "default"} if not sections.get(layer_type) else {}
    own = {"rope_theta": theta, **own, **read.section(sections, layer_type, {})}
    own |= read.section(settings, "rope_scaling", {}) if layer_type == FULL else {}
    longest = settings.get("max_position_embeddings")
    return {"rope_parameters": own, "max_position_embeddings": longest}


def read_attention_bias(settings: Settings) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), read.flag(settings, "attention_bias"))
