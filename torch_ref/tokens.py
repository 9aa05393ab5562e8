"""Which tokens count, and how their losses are reduced."""

import torch
from torch import Tensor

from torch_ref.head import Scalar


def counts(labels: Tensor, where: Tensor | None) -> Tensor:
    """Returns whether each token counts."""
    return labels >= 0 if where is None else (labels >= 0) & (where != 0)


def spread(values: Tensor, counted: Tensor) -> Tensor:
    """Puts one value for each counted token in its place, among zeros."""
    return values.new_zeros(counted.shape).masked_scatter(counted, values)


def reduce(losses: Tensor, weights: Tensor, reduction: str, denominator: Scalar | None) -> Tensor:
    """Reduces per-token losses. Both they and the weights are 0 where a token does not count."""
    losses = losses * weights
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    divisor = (
        weights.sum() if denominator is None else torch.as_tensor(denominator, dtype=losses.dtype)
    )
    return losses.sum() / divisor if divisor != 0 else losses.sum() * 0
