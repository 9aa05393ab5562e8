"""Per-token log-probabilities and entropy."""

from typing import Any

import torch
from torch import Tensor

from torch_ref.losses.head import Head, Scalar, logits_of
from torch_ref.tokens import counts, spread


def pick(values: Tensor, labels: Tensor) -> Tensor:
    """Returns each row's entry at its label, or NaN if the label is past the last column."""
    last = values.shape[-1] - 1
    picked = values.gather(-1, labels.long().clamp(max=last)[:, None])[:, 0]
    return torch.where(labels <= last, picked, torch.nan)


def log_probs(
    logits: Tensor,
    labels: Tensor,
    *,
    where: Tensor | None = None,
    temperature: Scalar = 1.0,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns each label's log-probability, and the entropy if asked."""
    counted = counts(labels, where)
    every = torch.log_softmax(logits[counted] / temperature, dim=-1)
    chosen = spread(pick(every, labels[counted]), counted)
    if not return_entropy:
        return chosen
    entropy = -(every.exp() * every.masked_fill(every == -torch.inf, 0)).sum(-1)
    return chosen, spread(entropy, counted)


def linear_log_probs(
    hidden: Tensor,
    head: Head | Tensor,
    labels: Tensor,
    *,
    where: Tensor | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `log_probs` of the head's logits."""
    return log_probs(logits_of(hidden, head, counts(labels, where)), labels, where=where, **options)
