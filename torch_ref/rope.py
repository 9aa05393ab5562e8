"""Rotary position embeddings, as a product of complex numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ref.precision import widen


def rope(
    x: Tensor,
    positions: Tensor,
    *,
    theta: float = 10_000.0,
    rotary_dim: int | None = None,
    scaling: Mapping[str, Any] | None = None,
    frequencies: Tensor | None = None,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
) -> Tensor:
    """Turns features `i` and `i + rotary_dim / 2` of `[..., length, heads, head_dim]` together."""
    wide, magnitude = widen(x), 1.0
    if frequencies is None:
        rates, magnitude = _scaled(theta, rotary_dim or x.shape[-1], scaling or {})
        frequencies = wide.new_tensor(rates)
    pairs = len(frequencies)
    if sections is None:
        places = positions[..., None]
    else:
        kinds = _kinds(sections, interleave_sections)
        places = torch.stack([positions[kind] for kind in kinds], dim=-1)
    angles = places.to(wide.dtype) * frequencies.to(wide.dtype)
    points = torch.complex(wide[..., :pairs], wide[..., pairs : 2 * pairs])
    turned = points * torch.polar(torch.full_like(angles, magnitude), angles).unsqueeze(-2)
    return torch.cat([turned.real, turned.imag, wide[..., 2 * pairs :]], dim=-1).to(x.dtype)


def _kinds(sections: Sequence[int], is_interleaved: bool) -> list[int]:
    """Returns the kind of position that each pair follows."""
    if not is_interleaved:
        return [kind for kind, size in enumerate(sections) for _ in range(size)]
    kinds = [0] * sum(sections)
    for kind, size in enumerate(sections):
        for pair in range(kind, len(kinds), len(sections))[:size]:
            kinds[pair] = kind
    return kinds


def _scaled(theta: float, dim: int, scaling: Mapping[str, Any]) -> tuple[list[float], float]:
    """Returns each pair's radians per position, and a factor on the pairs that turn."""
    rates = [theta ** (-2 * pair / dim) for pair in range(dim // 2)]
    match scaling.get("rope_type", scaling.get("type", "default")):
        case "default":
            return rates, 1.0
        case "linear":
            return [rate / scaling["factor"] for rate in rates], 1.0
        case "llama3":
            return [_llama3(rate, scaling) for rate in rates], 1.0
        case "yarn":
            return _yarn(rates, theta, scaling), _yarn_magnitude(scaling)
        case other:
            raise ValueError(f"Unknown `rope_type` {other!r}.")


def _llama3(rate: float, scaling: Mapping[str, Any]) -> float:
    """Keeps short wavelengths, stretches long ones, and blends those in between."""
    context, wavelength = scaling["original_max_position_embeddings"], 2 * math.pi / rate
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    if wavelength < context / high:
        return rate
    if wavelength > context / low:
        return rate / scaling["factor"]
    kept = (context / wavelength - low) / (high - low)
    return kept * rate + (1 - kept) * rate / scaling["factor"]


def _yarn(rates: list[float], theta: float, scaling: Mapping[str, Any]) -> list[float]:
    """Blends by the pair's index, as the released models do, and not by its number of turns."""
    context, dim = scaling["original_max_position_embeddings"], 2 * len(rates)
    # Solves `context * theta ** (-2 * index / dim) = 2 * pi * turns` for the index.
    start, end = (
        dim * math.log(context / (2 * math.pi * turns)) / (2 * math.log(theta))
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, dim - 1)

    def blend(index: int, rate: float) -> float:
        if index <= start:
            return rate
        stretched = 1.0 if index >= end else (index - start) / (end - start)
        return (1 - stretched) * rate + stretched * rate / scaling["factor"]

    return [blend(index, rate) for index, rate in enumerate(rates)]


def _yarn_magnitude(scaling: Mapping[str, Any]) -> float:
    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(scaling["factor"]) + 1 if scaling["factor"] > 1 else 1.0

    if scaling.get("attention_factor") is not None:
        return scaling["attention_factor"]
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return magnitude(scaling["mscale"]) / magnitude(scaling["mscale_all_dim"])
    return magnitude(1.0)
