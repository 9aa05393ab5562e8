"""Losses on pairs of a chosen and a rejected row, and KTO, on single rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ref.losses.head import Head, Scalar
from torch_ref.losses.log_probs import linear_log_probs
from torch_ref.tokens import Denominator, counts, divide, mean_over


class Rows(NamedTuple):
    """Each row's log-probabilities, less the reference's if there is one."""

    sum: Tensor
    mean: Tensor


@dataclasses.dataclass
class PreferenceObjective:
    """`term` maps the chosen and the rejected rows to each pair's loss."""

    term: Callable[[Rows, Rows], Tensor]
    reward: Callable[[Rows], Tensor]
    nll_weight: Scalar | None

    def denominator(self, mask: Tensor) -> Denominator:
        """Returns the batch's pairs and chosen tokens."""
        return Denominator(mask.shape[:-2].numel(), (mask[..., 0, :] != 0).sum())


def preference_loss(
    log_probs: Tensor,
    mask: Tensor,
    objective: PreferenceObjective,
    *,
    ref_log_probs: Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator | Scalar | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss of `[..., 2, T]` log-probabilities, and its metrics."""
    counted = mask != 0
    present = counted.any(-1).any(-1)
    sums = _log_ratios(log_probs, counted, ref_log_probs)
    means = divide(sums, counted.sum(-1))
    chosen, rejected = (Rows(sums[..., side], means[..., side]) for side in (0, 1))
    losses = torch.where(present, objective.term(chosen, rejected), 0)

    better, worse = objective.reward(chosen).detach(), objective.reward(rejected).detach()
    metrics = {
        "chosen_rewards": better,
        "rejected_rewards": worse,
        "margin": better - worse,
        "accuracy": (better > worse).to(sums.dtype),
    }
    if reduction != "none":
        metrics = {name: mean_over(values, present) for name, values in metrics.items()}

    own = objective.denominator(mask)
    nll = torch.zeros_like(losses)
    if objective.nll_weight is not None:
        nll = -torch.where(counted, log_probs, 0)[..., 0, :].sum(-1)
        metrics["nll_loss"] = divide(nll.sum(), own.tokens).detach()
        nll = objective.nll_weight * nll

    per_pair = losses + divide(nll * own.divisor, own.tokens)
    if reduction == "none":
        return per_pair, metrics
    if reduction == "sum":
        return per_pair.sum(), metrics
    if isinstance(denominator, Denominator):
        pairs, tokens = denominator
        return divide(losses.sum(), pairs) + divide(nll.sum(), tokens), metrics
    return divide(per_pair.sum(), own.divisor if denominator is None else denominator), metrics


def linear_preference_loss(
    hidden: Tensor,
    head: Head | Tensor,
    labels: Tensor,
    objective: PreferenceObjective,
    *,
    where: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
    denominator: Denominator | Scalar | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns `preference_loss` of the head's log-probabilities."""
    log_probs = linear_log_probs(hidden, head, labels, where=where)
    assert isinstance(log_probs, Tensor)
    mask = counts(labels, where)
    return preference_loss(
        log_probs, mask, objective, ref_log_probs=ref_log_probs, denominator=denominator
    )


def kto_loss(
    log_probs: Tensor,
    mask: Tensor,
    desirable: Tensor,
    *,
    ref_log_probs: Tensor,
    kl: Scalar = 0.0,
    beta: Scalar = 0.1,
    desirable_weight: Scalar = 1.0,
    undesirable_weight: Scalar = 1.0,
    denominator: Scalar | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the mean over rows of KTO's loss, and its metrics."""
    counted, desirable = mask != 0, desirable > 0
    present = counted.any(-1)
    ratios = _log_ratios(log_probs, counted, ref_log_probs)
    kl = torch.as_tensor(kl, dtype=ratios.dtype, device=ratios.device).detach().clamp(min=0)
    losses = torch.where(
        desirable,
        desirable_weight * torch.sigmoid(beta * (kl - ratios)),
        undesirable_weight * torch.sigmoid(beta * (ratios - kl)),
    )
    rewards = (beta * ratios).detach()
    better, worse = (mean_over(rewards, present & side) for side in (desirable, ~desirable))
    right = torch.where(desirable, ratios > kl, ratios < kl)
    metrics = {
        "chosen_rewards": better,
        "rejected_rewards": worse,
        "margin": better - worse,
        "accuracy": mean_over(right.to(ratios.dtype), present),
    }
    divisor = present.numel() if denominator is None else denominator
    return divide(losses[present].sum(), divisor), metrics


def _log_ratios(log_probs: Tensor, counted: Tensor, reference: Tensor | None) -> Tensor:
    """Returns each row's sum less the reference's, which may be summed already."""
    sums = torch.where(counted, log_probs, 0).sum(-1)
    if reference is None:
        return sums
    if reference.ndim == counted.ndim:
        reference = torch.where(counted, reference, 0).sum(-1)
    return sums - torch.where(counted.any(-1), reference.detach(), 0)
