"""Each policy objective's term for a token."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ref.exponential import finite_exp
from torch_ref.losses.head import Scalar
from torch_ref.losses.policy import PolicyObjective, Step
from torch_ref.losses.rollout import Rollout
from torch_ref.objectives._weights import unless_zero


def _objective(
    term: Callable[[Step], tuple[Tensor, Tensor]], aggregation: str, **shared: Any
) -> PolicyObjective:
    for name in ("beta", "entropy_coef"):
        shared[name] = unless_zero(shared.get(name))
    return PolicyObjective(term, aggregation, **shared)


def _ratio(step: Step, level: str) -> Tensor:
    log_ratio = step.log_ratio if level == "token" else step.sequences.mean(step.log_ratio)
    if level == "sequence_token":
        log_ratio = log_ratio.detach() + (step.log_probs - step.log_probs.detach())
    return finite_exp(log_ratio)


def _smaller(first: Tensor, second: Scalar) -> Tensor:
    """On a tie `first` keeps its whole gradient, where `torch.minimum` would halve it."""
    return torch.where(first > second, second, first)


def _never_clipped(losses: Tensor) -> tuple[Tensor, Tensor]:
    return losses, torch.zeros_like(losses, dtype=torch.bool)


def _clipped(
    aggregation: str,
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: str = "token",
    **shared: Any,
) -> PolicyObjective:
    def term(step: Step) -> tuple[Tensor, Tensor]:
        ratio, advantages = _ratio(step, level), step.rollout.advantages
        low, high = 1 - epsilon_low, 1 + epsilon_high
        capped = ratio if delta is None else _smaller(ratio, delta)
        clipped = torch.where(ratio < low, low, _smaller(ratio, high))
        losses = -_smaller(capped * advantages, clipped * advantages)
        return losses, (ratio > high) & (advantages > 0) | (ratio < low) & (advantages < 0)

    return _objective(term, aggregation, **shared)


grpo = functools.partial(_clipped, "sequence_mean")
bnpo = dapo = functools.partial(_clipped, "token_mean")
luspo = functools.partial(_clipped, "sequence_sum")


def gspo(
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: str = "sequence",
    **shared: Any,
) -> PolicyObjective:
    """`grpo` with one ratio for each sequence."""
    return grpo(epsilon_low, epsilon_high, delta, level, **shared)


def dr_grpo(max_completion_length: Scalar, *clipping: Any, **options: Any) -> PolicyObjective:
    """The clipped term, summed and divided by the most tokens that the batch could hold."""
    return luspo(*clipping, max_completion_length=max_completion_length, **options)


def cispo(max_ratio: Scalar = 5.0, *, level: str = "token", **shared: Any) -> PolicyObjective:
    """The policy gradient, weighted by the capped ratio."""

    def term(step: Step) -> tuple[Tensor, Tensor]:
        ratio, advantages = _ratio(step, level), step.rollout.advantages
        losses = -_smaller(ratio, max_ratio).detach() * advantages * step.log_probs
        return losses, (ratio > max_ratio) & (advantages > 0)

    return _objective(term, "token_mean", **shared)


def sapo(
    temperature_pos: Scalar = 1.0,
    temperature_neg: Scalar = 1.05,
    *,
    level: str = "token",
    **shared: Any,
) -> PolicyObjective:
    """A sigmoid of the ratio in place of the clip."""

    def term(step: Step) -> tuple[Tensor, Tensor]:
        ratio, advantages = _ratio(step, level), step.rollout.advantages
        positive, negative = (
            torch.sigmoid(t * (ratio - 1)) * 4 / t for t in (temperature_pos, temperature_neg)
        )
        return _never_clipped(-advantages * torch.where(advantages > 0, positive, negative))

    return _objective(term, "sequence_mean", **shared)


def vespo(
    k_pos: Scalar = 2.0,
    lambda_pos: Scalar = 3.0,
    k_neg: Scalar = 3.0,
    lambda_neg: Scalar = 2.0,
    **shared: Any,
) -> PolicyObjective:
    """The policy gradient, weighted by a gamma-shaped function of the sequence's whole ratio."""
    floor = math.log(1e-8)

    def term(step: Step) -> tuple[Tensor, Tensor]:
        advantages, sampler = step.rollout.advantages, step.rollout.sampler_ratio
        sampler = torch.ones_like(advantages) if sampler is None else sampler
        kept = sampler != 0
        log_w = step.sequences.sum(torch.where(kept, step.log_ratio.clamp(-20, 20), 0))
        correction = torch.where(kept, sampler.log().clamp(floor, 20), 0)
        if not step.sampler_ratio_is_per_sequence:
            correction = step.sequences.sum(correction)
        w = (log_w + correction).clamp(floor, 20).exp()
        positive, negative = (
            finite_exp(k * w.log() + rate * (1 - w))
            for k, rate in ((k_pos, lambda_pos), (k_neg, lambda_neg))
        )
        phi = torch.where(advantages >= 0, positive, negative).detach()
        return _never_clipped(torch.where(kept, -phi * advantages * step.log_probs, 0))

    return _objective(term, "token_mean", term_holds_sampler_ratio=True, **shared)


def policy(
    term_fn: Callable[[Tensor, Rollout], Tensor], *, aggregation: str = "token_mean", **shared: Any
) -> PolicyObjective:
    """A user's own term, `term_fn(log_probs, rollout) -> [..., T]`."""
    return _objective(
        lambda step: _never_clipped(term_fn(step.log_probs, step.rollout)), aggregation, **shared
    )
