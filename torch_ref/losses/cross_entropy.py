"""Cross-entropy."""

from typing import Any

import torch
from torch import Tensor

from torch_ref.losses.head import Head, Scalar, cap, logits_of
from torch_ref.losses.log_probs import pick
from torch_ref.tokens import counts, reduce, spread


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    where: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    denominator: Scalar | None = None,
    label_smoothing: Scalar | None = None,
    z_loss: Scalar | None = None,
    softcap: Scalar | None = None,
) -> Tensor:
    """Returns the softmax cross-entropy of logits against integer labels."""
    counted = counts(labels, where)
    rows = cap(logits[counted], softcap)
    surprise = -torch.log_softmax(rows, dim=-1)
    losses = pick(surprise, labels[counted])
    if label_smoothing is not None:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprise.mean(-1)
    if z_loss is not None:
        losses = losses + z_loss * rows.logsumexp(-1) ** 2
    weights = counted if weights is None else torch.where(counted, weights.detach(), 0)
    return reduce(spread(losses, counted), weights.to(losses.dtype), reduction, denominator)


def linear_cross_entropy(
    hidden: Tensor,
    head: Head | Tensor,
    labels: Tensor,
    *,
    where: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Returns `cross_entropy` of the head's logits."""
    logits = logits_of(hidden, head, counts(labels, where))
    return cross_entropy(logits, labels, where=where, **options)
