"""AdamW with nothing rounded, which is what fusedjax's follows on average."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from torch_ref.precision import widen


def adamw(
    weight: Tensor,
    gradients: Iterable[Tensor],
    learning_rate: float | Callable[[int], float],
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 1e-4,
) -> Tensor:
    """Returns `weight`, in float32 or float64, after a step for each of `gradients`."""
    weight = widen(weight)
    first = second = torch.zeros_like(weight)
    for count, gradient in enumerate(gradients, start=1):
        first = b1 * first + (1 - b1) * gradient.to(weight.dtype)
        second = b2 * second + (1 - b2) * gradient.to(weight.dtype) ** 2
        direction = first / (1 - b1**count) / ((second / (1 - b2**count)).sqrt() + eps)
        rate = learning_rate(count - 1) if callable(learning_rate) else learning_rate
        weight = weight - rate * (direction + weight_decay * weight)
    return weight
