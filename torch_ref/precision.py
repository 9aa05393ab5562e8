"""The dtype that the layers compute in."""

import torch
from torch import Tensor


def widen(x: Tensor, *others: Tensor | torch.dtype | None) -> Tensor:
    """Returns `x` in float32, or in float64 if it or any of the others is."""
    dtypes = [each.dtype if isinstance(each, Tensor) else each for each in (x, *others)]
    return x.double() if torch.float64 in dtypes else x.float()
