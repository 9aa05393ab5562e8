"""How the config.json of a Phi-3 or Phi-4 reads, and its LongRoPE."""

import dataclasses
import math
from typing import Any

from fusedjax._base import settings as read
from fusedjax.models._common.config import FULL, SLIDING, DecoderConfig, ModelType
from fusedjax.ops.rope.rotary import Rotary

CONTEXT = "original_max_position_embeddings"
_DEFAULTS = {"max_position_embeddings": 4096, CONTEXT: 4096, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"eos_token_id": 32_000, "pad_token_id": 32_000}
_SIZES = {"vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192}
_SIZES |= {"num_hidden_layers": 32, "num_attention_heads": 32}
_MODEL_TYPES = {"phi3": ModelType("Phi3ForCausalLM", _DEFAULTS, _SIZES)}
_LONG_TYPES = "longrope", "su", "yarn"  # transformers takes the other two for the first.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phi3Config(DecoderConfig):
    """Any `long_rotary` serves a call in which a position reaches `short_context`."""

    MODEL_TYPES = _MODEL_TYPES

    long_rotary: Rotary | None = None
    short_context: int = 0

    @classmethod
    def _read_fields(cls, settings: read.Settings) -> dict[str, Any]:
        read.check_supported(settings, "hidden_act", "silu", "swish")
        shared = super()._read_fields(settings)
        has_window = settings.get("sliding_window") is not None
        return {
            **shared,
            **_rotaries(settings, shared["head_dim"]),
            "layer_types": (SLIDING if has_window else FULL,) * shared["num_hidden_layers"],
            "sliding_window": read.size(settings, "sliding_window") if has_window else None,
        }


def _rotaries(settings: read.Settings, head_dim: int) -> dict[str, Any]:
    own = read.section(
        settings, "rope_scaling" if settings.get("rope_scaling") else "rope_parameters", {}
    )
    rope = {name: settings.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope |= {"rope_type": own.get("type"), **own}
    read.check_supported(rope, "rope_type", "default", *_LONG_TYPES)
    width = int(head_dim * read.number(rope, "partial_rotary_factor", 1))
    if width % 2 or not 0 < width <= head_dim:
        raise ValueError(
            f"The config's `partial_rotary_factor` must leave an even part of a head's {head_dim} "
            f"features. Received {rope['partial_rotary_factor']}."
        )
    plain = Rotary.from_settings({"rope_theta": rope["rope_theta"]}, width)
    if rope["rope_type"] not in _LONG_TYPES:
        return {"rotary": plain}
    context = read.size(settings, CONTEXT, least=2)
    growth = read.number(rope, "factor", read.size(settings, "max_position_embeddings") / context)
    usual = math.sqrt(1 + math.log(max(growth, 1), context))
    amplitude = read.number(rope, "attention_factor", usual)

    def slowed(name: str) -> Rotary:
        if not isinstance(factors := rope.get(name), list) or len(factors) != width // 2:
            raise ValueError(
                f"The config's `{name}` must list {width // 2} numbers. Received {factors!r}."
            )
        pairs = zip(plain.frequencies, factors, strict=True)
        return Rotary(tuple(each / read.number({name: by}, name) for each, by in pairs), amplitude)

    short, long = slowed("short_factor"), slowed("long_factor")
    return {
        "rotary": short,
        "long_rotary": None if long == short else long,
        "short_context": context,
    }
