"""Rotary position embeddings: their frequencies, scaled or not, and their angles."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks
from fusedjax._base import settings as read
from fusedjax._base.settings import Settings

_CONTEXT = "original_max_position_embeddings"
_TYPES = ("default", "linear", "llama3", "yarn")
# Every key that is read. The last three are in published configs, and transformers ignores them.
_KEYS = {
    *("rope_type", "type", "rope_theta", _CONTEXT, "factor", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("attn_factor", "extrapolation_factor", "finetuned"),
}
# A config's keys that `rope` takes as arguments of its own, and the value that asks for nothing.
_OWN_OPTIONS = {
    "partial_rotary_factor": ("rotary_dim", 1),
    "mrope_section": ("sections", None),
    "mrope_interleaved": ("interleave_sections", None),
}


class Angles(NamedTuple):
    """What each pair of features turns by, at each token.

    Attributes:
        positions: `[kinds, ..., length]`. Only multimodal positions have several kinds.
        frequencies: Radians per position, `[pairs]`, in the dtype to compute in.
        kinds: Which kind each pair follows, `[pairs]`, if there are several.
    """

    positions: jax.Array
    frequencies: jax.Array
    kinds: jax.Array | None

    def radians(self) -> jax.Array:
        """Returns `[..., length, pairs]`."""
        positions = self.positions.astype(self.frequencies.dtype)[..., None]
        rank, chosen = positions.ndim - 1, positions[0]
        if self.kinds is not None:
            kinds = jax.lax.broadcast_to_rank(self.kinds, rank)
            for kind in range(1, len(positions)):
                chosen = jnp.where(kinds == kind, positions[kind], chosen)
        return chosen * jax.lax.broadcast_to_rank(self.frequencies, rank)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """The radians that each pair of features turns per position, and a factor on the result."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0

    @classmethod
    def from_settings(cls, settings: Settings, head_dim: int) -> Self:
        """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
        rope = _rope_settings(settings)
        theta = read.number(rope, "rope_theta", 10_000.0)
        frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if rope["rope_type"] == "default":
            return cls(tuple(frequencies.tolist()))

        # Every kind of scaling slows each pair by `factor`, by a share between 0 and 1.
        factor = read.number(rope, "factor")
        share, amplitude = np.ones_like(frequencies), 1.0
        if rope["rope_type"] == "llama3":
            share = _llama3_share(rope, frequencies)
        elif rope["rope_type"] == "yarn":
            share, amplitude = _yarn_share(rope, theta, head_dim), _yarn_amplitude(rope, factor)
        return cls(tuple((frequencies * (1 - share + share / factor)).tolist()), amplitude)

    @classmethod
    def scaled(cls, theta: float, rotary_dim: int, scaling: Any) -> Self:
        """Reads `rope`'s arguments. `scaling` is a config's `rope_scaling`, or `None`."""
        if scaling is not None:
            checks.instance("scaling", scaling, Mapping, "a config's `rope_scaling` dictionary")
            if scaling.get("rope_theta", theta) != theta:
                raise ValueError(
                    f"`theta` must agree with the `rope_theta` in `scaling`. Received {theta:g} "
                    f"and {scaling['rope_theta']}. Pass that as `theta`."
                )
            for key, (option, neutral) in _OWN_OPTIONS.items():
                if scaling.get(key) not in (None, neutral):
                    raise ValueError(f"Take `{key}` out of `scaling`, and pass `{option}` instead.")
            # A checkpoint's unknown keys are ignored, as in transformers. An argument's are typos.
            known = _KEYS if scaling.get("rope_type") or scaling.get("type") else {"rope_theta"}
            for key in sorted(scaling.keys() - known - _OWN_OPTIONS.keys()):
                read.check_supported({f"rope_scaling.{key}": scaling[key]}, f"rope_scaling.{key}")
        return cls.from_settings({"rope_theta": theta, "rope_scaling": scaling}, rotary_dim)


def _rope_settings(settings: Settings) -> dict[str, Any]:
    """Gathers the settings from their several places, in transformers' order of precedence."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    nested = settings.get(name) or {}
    if not isinstance(nested, Mapping):
        raise ValueError(f"The config's `{name}` must be a dictionary. Received {nested!r}.")
    rope = {
        "rope_type": nested.get("type", "default"),
        "rope_theta": settings.get("rope_theta"),
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        _CONTEXT: settings.get("max_position_embeddings"),
        **nested,
    }
    rope["rope_type"] = rope["rope_type"] or "default"
    rope[_CONTEXT] = settings.get(_CONTEXT) or rope[_CONTEXT]
    read.check_supported(rope, "rope_type", *_TYPES)
    read.check_supported(rope, "partial_rotary_factor", 1)
    if rope["rope_type"] == "yarn":
        rope |= {key: None for key in ("beta_fast", "beta_slow") if rope.get(key) == 0}
        if rope.get("factor") is None and settings.get("max_position_embeddings"):
            longest = read.size(settings, "max_position_embeddings")
            rope["factor"] = longest / read.size(rope, _CONTEXT)
    return rope


def _llama3_share(rope: Settings, frequencies: np.ndarray) -> np.ndarray:
    """Ramps over the number of turns that a pair makes within the original context."""
    few, many = read.number(rope, "low_freq_factor"), read.number(rope, "high_freq_factor")
    if many <= few:
        raise ValueError(
            "The config's `high_freq_factor` must be above its `low_freq_factor`. "
            f"Received {many:g} and {few:g}."
        )
    turns = read.size(rope, _CONTEXT) * frequencies / (2 * math.pi)
    return np.clip((many - turns) / (many - few), 0, 1)


def _yarn_share(rope: Settings, theta: float, head_dim: int) -> np.ndarray:
    """Ramps over the pairs, from the one that makes `beta_fast` turns to `beta_slow`'s."""

    def pair_that_makes(turns: float) -> float:
        return head_dim / 2 * math.log(read.size(rope, _CONTEXT) / (2 * math.pi * turns), theta)

    first = pair_that_makes(read.number(rope, "beta_fast", 32))
    last = pair_that_makes(read.number(rope, "beta_slow", 1))
    if read.flag(rope, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = read.number(rope, "mscale"), read.number(rope, "mscale_all_dim")
        amplitude = (1 + growth * above) / (1 + growth * below)
    return read.number(rope, "attention_factor", amplitude)
