"""Any loss of a head's logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_ref.losses.head import Head, Scalar, logits_of
from torch_ref.tokens import reduce, spread


def linear_loss(
    loss_fn: Callable[..., Tensor],
    hidden: Tensor,
    head: Head | Tensor,
    *per_token: Tensor,
    where: Tensor | None = None,
    reduction: str = "mean",
    denominator: Scalar | None = None,
) -> Tensor:
    """Applies `loss_fn` to the logits of all the counted tokens at once."""
    counted = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool)
    if where is not None:
        counted = counted & (where != 0)
    logits = logits_of(hidden, head, counted)
    losses = loss_fn(logits[counted], *(array[counted] for array in per_token))
    return reduce(spread(losses, counted), counted.to(losses.dtype), reduction, denominator)
