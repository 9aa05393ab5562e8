"""Rotary position embeddings: their frequencies, scaled or not, and the rotation."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fusedjax.models import settings as read
from fusedjax.models.settings import Settings

_CONTEXT = "original_max_position_embeddings"
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _CONTEXT}
_KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    },
}


class Rotation(NamedTuple):
    """Each token's angles, `[batch, length, 1, head_dim / 2]`, shared by all layers."""

    cos: jax.Array
    sin: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates `[batch, length, heads, head_dim]`, pairing the first half with the second."""
        first, second = jnp.split(x.astype(self.cos.dtype), 2, axis=-1)
        halves = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate(halves, axis=-1).astype(x.dtype)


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

    def at(self, positions: jax.Array, dtype: DTypeLike) -> Rotation:
        """Returns the rotation for `[batch, length]` positions, in at least float32."""
        dtype = jnp.promote_types(dtype, jnp.float32)
        angles = positions[..., None, None].astype(dtype) * jnp.asarray(self.frequencies, dtype)
        return Rotation(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)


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
    read.check_supported(rope, "rope_type", *_KEYS_BY_TYPE)
    read.check_supported(rope, "partial_rotary_factor", 1)
    for unknown in sorted(rope.keys() - _COMMON_KEYS - _KEYS_BY_TYPE[rope["rope_type"]]):
        read.check_supported({f"{name}.{unknown}": rope[unknown]}, f"{name}.{unknown}")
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
