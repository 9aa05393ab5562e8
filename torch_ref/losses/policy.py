"""What every policy loss shares: masks, the KL penalty, the entropy bonus and the reduction."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ref.exponential import finite_exp
from torch_ref.losses.head import Head, Scalar, logits_of
from torch_ref.losses.log_probs import log_probs as log_probs_of
from torch_ref.losses.rollout import Rollout, SequenceRatio, difference
from torch_ref.sequences import Sequences
from torch_ref.tokens import Denominator, divide, mean_over


class Step(NamedTuple):
    """What a term is made of. Each array is `[..., T]`, and 0 where a token does not count."""

    log_probs: Tensor
    log_ratio: Tensor
    rollout: Rollout
    sequences: Sequences
    sampler_ratio_is_per_sequence: bool


@dataclasses.dataclass
class PolicyObjective:
    """`term` returns each token's loss, and whether it was clipped."""

    term: Callable[[Step], tuple[Tensor, Tensor]]
    aggregation: str
    _: dataclasses.KW_ONLY
    max_completion_length: Scalar = 1
    term_holds_sampler_ratio: bool = False
    beta: Scalar | None = None
    kl_estimator: str = "k3"
    bias_corrected_kl: bool = False
    entropy_coef: Scalar | None = None
    top_entropy_quantile: Scalar | None = None
    off_policy_threshold: Scalar | None = None

    def denominator(self, rollout: Rollout) -> Denominator:
        """Returns the counts that make micro-batches of this rollout add up to it."""
        sequences = Sequences(rollout.mask, rollout.segment_ids)
        tokens = sequences.counted.sum()
        if self.aggregation == "token_mean":
            return Denominator(tokens, tokens)
        return Denominator(len(sequences.spans) * self.max_completion_length, tokens)


def policy_loss(
    log_probs: Tensor,
    rollout: Rollout,
    objective: PolicyObjective,
    *,
    entropy: Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator | Scalar | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss and its metrics."""
    step = _step(log_probs, rollout)
    counted = step.sequences.counted
    losses, clipped = objective.term(step)
    per_token = {"clip_ratio": clipped.to(log_probs.dtype)}

    if step.rollout.sampler_ratio is not None and not objective.term_holds_sampler_ratio:
        losses = losses * step.rollout.sampler_ratio
    kept = counted
    if entropy is not None:
        per_token["entropy"] = entropy
        if objective.top_entropy_quantile is not None and counted.any():
            share = torch.as_tensor(
                objective.top_entropy_quantile, dtype=torch.float64, device=log_probs.device
            )
            threshold = entropy[counted].double().quantile(1 - share)
            kept = counted & (entropy.double() >= threshold)
    losses = torch.where(kept & ~_off_policy(step, objective.off_policy_threshold), losses, 0)

    if step.rollout.ref_log_probs is not None:
        x = step.rollout.ref_log_probs - step.log_probs
        kl = {"k1": -x, "k2": x**2 / 2, "k3": _k3(x)}[objective.kl_estimator]
        per_token["kl"] = kl * finite_exp(step.log_ratio) if objective.bias_corrected_kl else kl
    if objective.beta is not None:
        losses = losses + objective.beta * per_token["kl"]
    bonus = torch.zeros_like(losses)
    if objective.entropy_coef is not None:
        bonus = objective.entropy_coef * torch.where(kept, per_token["entropy"], 0)

    own = objective.denominator(rollout)
    metrics = {"num_tokens": counted.sum().to(log_probs.dtype)}
    for name, values in per_token.items():
        values = torch.where(counted, values.detach(), 0)
        metrics[name] = values if reduction == "none" else mean_over(values, counted)
    if reduction == "none":
        return losses - bonus, metrics

    if objective.aggregation == "sequence_mean":
        losses = divide(losses, step.sequences.sum(torch.ones_like(losses)))
    bonus = mean_over(bonus, kept)
    total = losses.sum() - bonus * own.divisor
    if reduction == "sum":
        return total, metrics
    if isinstance(denominator, Denominator):
        bonus = divide(bonus * own.tokens, denominator.tokens)
        return divide(losses.sum(), denominator.divisor) - bonus, metrics
    return divide(total, own.divisor if denominator is None else denominator), metrics


def linear_policy_loss(
    hidden: Tensor,
    head: Head | Tensor,
    labels: Tensor,
    rollout: Rollout,
    objective: PolicyObjective,
    *,
    temperature: Scalar = 1.0,
    denominator: Denominator | Scalar | None = None,
    return_entropy: bool = False,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns `policy_loss` of the head's log-probabilities."""
    counted = Sequences(rollout.mask, rollout.segment_ids).counted
    logits = logits_of(hidden, head, counted)
    log_probs, entropy = log_probs_of(
        logits, labels, where=counted, temperature=temperature, return_entropy=True
    )
    # The mask alone says what counts, so it is out of step with a negative label under it.
    log_probs = torch.where(labels < 0, torch.nan, log_probs)
    needed = objective.entropy_coef is not None or objective.top_entropy_quantile is not None
    return policy_loss(
        log_probs,
        rollout,
        objective,
        entropy=entropy if needed or return_entropy else None,
        denominator=denominator,
    )


def _k3(x: Tensor) -> Tensor:
    """Returns `expm1(x) - x`, and its tangent above 20."""
    tangent = math.expm1(20) - 20 + math.expm1(20) * (x - 20)
    return torch.where(x > 20, tangent, x.clamp(max=20).expm1() - x)


def _step(log_probs: Tensor, rollout: Rollout) -> Step:
    sequences = Sequences(rollout.mask, rollout.segment_ids)
    counted, ratio = sequences.counted, rollout.sampler_ratio
    fields = {"old_log_probs": log_probs} | rollout.values()
    for name, array in fields.items():
        array = array[..., None] if array.ndim < counted.ndim else array
        fields[name] = torch.where(counted, array.detach().as_subclass(Tensor).to(log_probs), 0)
    log_probs = torch.where(counted, log_probs, 0)
    return Step(
        log_probs,
        log_probs - fields["old_log_probs"],
        dataclasses.replace(rollout, mask=counted, **fields),
        sequences,
        isinstance(ratio, SequenceRatio) or (ratio is not None and ratio.shape != counted.shape),
    )


def _off_policy(step: Step, threshold: Scalar | None) -> Tensor:
    """Returns the tokens with a negative advantage whose sequence has drifted too far."""
    if threshold is None:
        return torch.zeros_like(step.sequences.counted)
    drift = -step.log_ratio
    if step.rollout.sampler_log_probs is not None:
        drift = difference(step.rollout.sampler_log_probs, step.log_probs)
    return (step.rollout.advantages < 0) & (step.sequences.mean(drift) > threshold)
