"""The exponential of formulas that nothing else bounds."""

import math

import torch
from torch import Tensor

HIGHEST_EXPONENT = 40.0


def finite_exp(x: Tensor) -> Tensor:
    """Returns `exp(x)`, and its tangent above `HIGHEST_EXPONENT`."""
    tangent = math.exp(HIGHEST_EXPONENT) * (1 + x - HIGHEST_EXPONENT)
    return torch.where(x > HIGHEST_EXPONENT, tangent, x.clamp(max=HIGHEST_EXPONENT).exp())
