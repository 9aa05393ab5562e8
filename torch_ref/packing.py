"""What the reference reads of a packing, and the way back to the batch."""

from typing import Protocol

import torch
from torch import Tensor


class Packing(Protocol):
    """The fields of a `fusedjax.Packing`, as tensors. Padding is where `ends` is -1."""

    parents: Tensor
    ends: Tensor
    places: Tensor


def unpack(packing: Packing, x: Tensor) -> Tensor:
    """Returns `[rows, length, ...]` in the shape of the batch, with 0 for padding."""
    rows = x.flatten(0, 1)
    return torch.cat([rows, torch.zeros_like(rows[:1])])[packing.places.long()]
