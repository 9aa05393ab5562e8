"""The part of a config.json that decides what a Qwen3.5 model computes."""

import dataclasses
import math
from typing import Any, Self

from fusedjax._base import settings as read
from fusedjax._base.settings import Settings
from fusedjax.models._common.config import (
    FULL,
    DecoderConfig,
    ModelType,
    read_experts,
    read_layer_types,
)
from fusedjax.ops.rope.rotary import Rotary

LINEAR = "linear_attention"

# What transformers assumes for an absent key.
_TEXT_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768}
_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
_LINEAR_DEFAULTS = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_TEXT_SIZES = {"vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288}
_TEXT_SIZES |= {"num_hidden_layers": 32, "num_attention_heads": 16}
_TOWER_SIZES = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
_SIZES = {"text_config": _TEXT_SIZES, "vision_config": _TOWER_SIZES}
_MOE_SIZES = _TEXT_SIZES | {"hidden_size": 2048, "num_hidden_layers": 40}
# The types whose decoder's settings lie in a `text_config`
NESTED = ("qwen3_5", "qwen3_5_moe")
_MODEL_TYPES = {
    "qwen3_5": ModelType("Qwen3_5ForConditionalGeneration", {}, _SIZES),
    "qwen3_5_text": ModelType("Qwen3_5ForCausalLM", {}, _TEXT_SIZES),
    "qwen3_5_moe": ModelType(
        "Qwen3_5MoeForConditionalGeneration", {}, _SIZES | {"text_config": _MOE_SIZES}
    ),
    "qwen3_5_moe_text": ModelType("Qwen3_5MoeForCausalLM", {}, _MOE_SIZES),
}


@dataclasses.dataclass(frozen=True)
class PatchFormat:
    """How the processor cuts up an image, and marks its place. The defaults are Qwen3.5's own."""

    in_channels: int = 3
    temporal_patch_size: int = 2
    patch_size: int = 16
    spatial_merge_size: int = 2
    image_token_id: int = 248_056
    video_token_id: int = 248_057

    @property
    def width(self) -> int:
        """How many numbers a patch has."""
        return self.in_channels * self.temporal_patch_size * self.patch_size**2


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_position_embeddings: int
    rope_theta: float
    patches: PatchFormat

    @classmethod
    def from_settings(cls, settings: Settings, text_size: int) -> Self:
        """Reads the whole config.json, which has the placeholders' ids."""
        vision = read.section(settings, "vision_config")
        vision = {**vision, **{new: vision[old] for old, new in _ALIASES.items() if old in vision}}
        read.check_supported(vision, "hidden_act", "gelu_pytorch_tanh")
        read.check_supported(vision, "deepstack_visual_indexes", [])
        read.check_supported(vision, "out_hidden_size", text_size)
        rope = read.section(vision, "rope_parameters", {})
        read.check_supported(rope, "rope_type", "axial", "default")
        size, heads = read.size(vision, "hidden_size"), read.size(vision, "num_heads", 16)
        read.check_multiple("hidden_size", size, "four times the tower's `num_heads`", 4 * heads)
        table = read.size(vision, "num_position_embeddings", 2304)
        if math.isqrt(table) ** 2 != table:
            raise ValueError(
                f"The config's `num_position_embeddings` must be a square. Received {table}."
            )
        patches = {
            name: read.size(settings if name.endswith("token_id") else vision, name, default)
            for name, default in dataclasses.asdict(PatchFormat()).items()
        }
        return cls(
            depth=read.size(vision, "depth", most=read.MOST_LISTED),
            hidden_size=size,
            intermediate_size=read.size(vision, "intermediate_size"),
            num_heads=heads,
            num_position_embeddings=table,
            rope_theta=read.number({**vision, **rope}, "rope_theta", 10_000.0),
            patches=PatchFormat(**patches),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Config(DecoderConfig):
    """A checked config, with or without a vision tower."""

    MODEL_TYPES = _MODEL_TYPES

    linear_conv_kernel_dim: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    mrope_section: tuple[int, ...]
    vision: VisionConfig | None

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        is_nested, text = settings["model_type"] in NESTED, dict(settings)
        has_vision = is_nested and not read.flag(settings, "language_model_only")
        if is_nested:
            outer = ("tie_word_embeddings", "quantization_config")
            text = dict(read.section(settings, "text_config"))
            text |= {name: settings[name] for name in outer if settings.get(name) is not None}
        has_experts = "moe" in settings["model_type"]
        if has_experts:  # Such a config has no `intermediate_size`, since no layer is dense.
            width = read.size(text, "moe_intermediate_size", 512)
            text = {"num_key_value_heads": 2} | text | {"intermediate_size": width}
        text = _TEXT_DEFAULTS | text
        read.check_supported(text, "attn_output_gate", True)
        read.check_supported(text, "mlp_only_layers", [])
        read.check_supported(text, "hidden_act", "silu", "swish")
        shared, has_bias = super()._read_fields(text), read.flag(text, "attention_bias")
        if has_experts:
            text.pop("num_local_experts", None)  # Not a setting of this family in transformers.
            shared |= read_experts(text, range(shared["num_hidden_layers"]), 256, 8)
            name = "shared_expert_intermediate_size"
            shared |= {"moe_intermediate_size": width, name: read.size(text, name, 512)}
        linear = {name: read.size(text, name, value) for name, value in _LINEAR_DEFAULTS.items()}
        heads, key_heads = linear["linear_num_value_heads"], linear["linear_num_key_heads"]
        read.check_multiple("linear_num_value_heads", heads, "`linear_num_key_heads`", key_heads)
        rotary, sections = _partial_rotary(text, shared["head_dim"])
        vision = VisionConfig.from_settings(settings, shared["hidden_size"]) if has_vision else None
        types = _layer_types(text, shared["num_hidden_layers"])
        attention = {"qkv_bias": has_bias, "output_bias": has_bias, "qk_norm": True}
        positions = {"rotary": rotary, "mrope_section": sections}
        return shared | attention | positions | linear | {"layer_types": types, "vision": vision}


def _layer_types(text: Settings, layers: int) -> tuple[str, ...]:
    if text.get("layer_types") is not None:
        return read_layer_types(text, layers, LINEAR, FULL)
    interval = read.size(text, "full_attention_interval", 4)
    return tuple(LINEAR if count % interval else FULL for count in range(1, layers + 1))


def _partial_rotary(text: Settings, head_dim: int) -> tuple[Rotary, tuple[int, ...]]:
    """Returns the frequencies, and how many of them follow time, height and width."""
    name = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = dict(read.section(text, name, {}))
    share = read.number({**text, **rope}, "partial_rotary_factor", 0.25)
    pairs, is_odd = divmod(int(head_dim * share), 2)
    if is_odd or not pairs or share > 1:
        raise ValueError(
            f"The config's `partial_rotary_factor` must select an even number of a head's "
            f"{head_dim} features. Received {share:g}."
        )
    read.check_supported(rope, "mrope_interleaved", True)
    sections = rope.get("mrope_section") or [11, 11, 10]
    if (
        not isinstance(sections, list)
        or [type(each) for each in sections] != 3 * [int]
        or min(sections) < 0
    ):
        raise ValueError(f"The config's `mrope_section` must be 3 counts. Received {sections!r}.")
    # The kinds take turns, and time has whichever pairs the other two do not reach.
    height, width = (len(range(kind, min(3 * sections[kind], pairs), 3)) for kind in (1, 2))
    rope |= dict.fromkeys(("mrope_section", "mrope_interleaved", "partial_rotary_factor"))
    rotary = Rotary.from_settings({**text, name: rope}, 2 * pairs)
    return rotary, (pairs - height - width, height, width)
