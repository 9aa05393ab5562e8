"""Which tokens count, and how their losses are reduced."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ref.losses.head import Scalar


class Denominator(NamedTuple):
    """A whole batch's counts: what its terms are divided by, and its tokens."""

    divisor: Scalar
    tokens: Scalar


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
    return divide(losses.sum(), weights.sum() if denominator is None else denominator)


def divide(total: Tensor, divisor: Scalar) -> Tensor:
    """Returns `total / divisor`, and 0 where the divisor is 0."""
    divisor = torch.as_tensor(divisor, dtype=total.dtype, device=total.device)
    return torch.where(divisor != 0, total / torch.where(divisor != 0, divisor, 1), 0)


def mean_over(values: Tensor, counted: Tensor) -> Tensor:
    """Returns the mean of the values that count, or 0 if none does."""
    return divide(values[counted].sum(), counted.sum())
