"""How the config.json of a Gemma 4 reads."""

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
    rope_of_type,
)
from fusedjax.models._common.multimodal_text import text_settings
from fusedjax.ops.rope.rotary import Rotary

NESTED = "gemma4"
_OUTER = {"tie_word_embeddings": True, "eos_token_id": 1, "pad_token_id": 0}
_DEFAULTS = _OUTER | {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512}
_DEFAULTS |= {"max_position_embeddings": 131_072, "hidden_size_per_layer_input": 256}
_PLACEHOLDERS = {"image_token_id": 258_880, "audio_token_id": 258_881, "video_token_id": 258_884}
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_SIZES = {"vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216}
_SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 8}
_MODEL_TYPES = {
    "gemma4_text": ModelType("Gemma4ForCausalLM", _DEFAULTS, _SIZES),
    NESTED: ModelType("Gemma4ForConditionalGeneration", _OUTER, {"text_config": _SIZES}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(DecoderConfig):
    """`head_dim` and `num_key_value_heads` are those of the layers with a window.

    Attributes:
        sources: For each layer, the one whose keys and values it attends to.
        replaced_ids: A multimodal model reads each placeholder that no tower fills as the pad id.
    """

    MODEL_TYPES = _MODEL_TYPES

    global_head_dim: int
    num_global_key_value_heads: int
    attention_k_eq_v: bool
    use_double_wide_mlp: bool
    hidden_size_per_layer_input: int
    vocab_size_per_layer_input: int
    sources: tuple[int, ...]
    replaced_ids: tuple[tuple[int, int], ...]

    @property
    def mlp_widths(self) -> dict[str, int]:
        """Any experts run beside the MLP, and not in its place."""
        return {"intermediate_size": self.intermediate_size}

    def of_layer(self, index: int) -> Self:
        is_wide = self.use_double_wide_mlp and self.sources[index] != index
        changes: dict[str, Any] = {"intermediate_size": self.intermediate_size * (1 + is_wide)}
        if self.layer_types[index] == FULL:
            changes["head_dim"] = self.global_head_dim
            changes["num_key_value_heads"] = self.num_global_key_value_heads
        else:
            changes["attention_k_eq_v"] = False
        return dataclasses.replace(super().of_layer(index), **changes)

    @classmethod
    def _read_fields(cls, settings: read.Settings) -> dict[str, Any]:
        unread: dict[int, int] = {}
        if settings["model_type"] == NESTED:
            outer, settings = _PLACEHOLDERS | dict(settings), text_settings(settings, _DEFAULTS)
            ids = (read.size(outer, x, least=0) for x in _PLACEHOLDERS if outer[x] is not None)
            unread = dict.fromkeys(ids, read.size(settings, "pad_token_id", 0, least=0))
        read.check_supported(settings, "rope_scaling", {})
        read.check_supported(settings, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        read.check_supported(settings, "use_bidirectional_attention", False, "vision")
        shared = super()._read_fields({**settings, "per_layer_config": None})
        windows = read_windows(settings, shared["num_hidden_layers"], period=6)
        types = *windows["layer_types"][:-1], FULL  # transformers makes the last one so.
        head_dim, key_heads = _full_layers_sizes(settings, shared, types)
        return {
            **shared,
            **windows,
            **read_attention_bias(settings),
            **_experts(settings, len(types)),
            **_inputs_of_layers(settings, shared["vocab_size"]),
            "layer_types": types,
            "replaced_ids": tuple(unread.items()),
            "sources": _sources(settings, types),
            "global_head_dim": head_dim,
            "num_global_key_value_heads": key_heads,
            "rotary": _rotary(settings, FULL, head_dim),
            "sliding_rotary": _rotary(settings, SLIDING, shared["head_dim"]),
            "attention_k_eq_v": read.flag(settings, "attention_k_eq_v"),
            "use_double_wide_mlp": read.flag(settings, "use_double_wide_mlp"),
            "activation": "gelu",
            "qk_norm": True,
            "attention_scale": 1.0,
            "embedding_scale": shared["hidden_size"] ** 0.5,
            "final_logit_softcapping": read.optional_number(settings, "final_logit_softcapping"),
        }


def _full_layers_sizes(settings: read.Settings, shared: Any, types: tuple[str, ...]) -> Any:
    """Older configs have two keys for these, and newer ones an entry for each full layer."""
    if "per_layer_config" not in settings:
        own = {"head_dim": read.size(settings, "global_head_dim", 512)}
        if read.flag(settings, "attention_k_eq_v") and settings.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = settings["num_global_key_value_heads"]
    else:
        given = read.section(settings, "per_layer_config", {})
        entries = {key.lstrip("0") or "0": read.section(given, key) for key in given}
        own = dict(entries.get(str(len(types) - 1), {}))
        expected = {str(index): own for index, each in enumerate(types) if each == FULL and own}
        if entries != expected or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(
                "The config's `per_layer_config` may only give all the full layers one `head_dim` "
                f"and `num_key_value_heads`. Received {given!r}, which fusedjax does not implement."
            )
    head_dim = read.size(own, "head_dim", shared["head_dim"], most=read.MOST_LISTED)
    key_heads = read.size(own, "num_key_value_heads", shared["num_key_value_heads"])
    read.check_multiple("global_head_dim", head_dim, "the features that RoPE pairs", 2)
    heads = shared["num_attention_heads"]
    read.check_multiple("num_attention_heads", heads, "the full layers' key heads", key_heads)
    return head_dim, key_heads


def _rotary(settings: read.Settings, layer_type: str, head_dim: int) -> Rotary:
    sections = {"rope_parameters": settings.get("rope_parameters") or _ROPE}
    own = rope_of_type({**settings, **sections}, layer_type, None)
    rope = own["rope_parameters"]
    if rope.get("rope_type") != "proportional":
        return Rotary.from_settings(own, head_dim)
    # The features are paired across the whole head, and the slowest pairs do not turn.
    plain = Rotary.from_settings({"rope_theta": rope["rope_theta"]}, head_dim).frequencies
    turning = int(read.number(rope, "partial_rotary_factor", 1) * head_dim // 2)
    factor = read.number(rope, "factor", 1)
    return Rotary(tuple(each / factor * (at < turning) for at, each in enumerate(plain)))


def _sources(settings: read.Settings, types: tuple[str, ...]) -> tuple[int, ...]:
    count = read.size(settings, "num_kv_shared_layers", 0, least=0, most=len(types))
    own = types[: len(types) - count]
    last = {each: index for index, each in enumerate(own)}
    if last.keys() != set(types):
        raise ValueError(
            "The config's `num_kv_shared_layers` must leave a layer of each type with keys of its "
            f"own. Received {count}."
        )
    return *range(len(own)), *(last[each] for each in types[len(own) :])


def _experts(settings: read.Settings, layers: int) -> dict[str, Any]:
    if not read.flag(settings, "enable_moe_block"):
        return {}
    count = read.size(settings, "num_experts", most=read.MOST_LISTED)
    return {
        "expert_layers": tuple(range(layers)),
        "num_experts": count,
        "num_experts_per_tok": read.size(settings, "top_k_experts", most=count),
        "moe_intermediate_size": read.size(settings, "moe_intermediate_size"),
    }


def _inputs_of_layers(settings: read.Settings, vocab_size: int) -> dict[str, int]:
    size = read.size(settings, "hidden_size_per_layer_input", 0, least=0)
    entries = size and read.size(settings, "vocab_size_per_layer_input", 262_144, least=vocab_size)
    return {"hidden_size_per_layer_input": size, "vocab_size_per_layer_input": entries}
