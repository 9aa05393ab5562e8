"""Gated activations."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_ref.precision import widen


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `gelu(gate) * up`, with the tanh approximation."""
    product = functional.gelu(widen(gate, up), approximate="tanh") * up
    return product.to(torch.promote_types(gate.dtype, up.dtype))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`."""
    product = functional.silu(widen(gate, up)) * up
    return product.to(torch.promote_types(gate.dtype, up.dtype))
