"""Projections with adapters, and weights in 4 bits."""

from typing import Any

import torch
from torch import Tensor

_BLOCK = 64


def _levels() -> Tensor:
    """Evenly spaced quantiles of a normal distribution, 7 below 0 and 8 above, as QLoRA has it."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    last = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.linspace(0.5, last, n, **options).mul(2).sub(1).erfinv() for n in (8, 9))
    return torch.cat([-below[1:].flip(0), above]) / above[-1]


def quantize_nf4(kernel: Tensor) -> Tensor:
    """Returns the weights, each moved to the nearest level times its block's largest magnitude."""
    blocks, levels = kernel.unflatten(-2, (-1, _BLOCK)), _levels().to(kernel)
    candidates = blocks.abs().amax(-2, keepdim=True)[..., None] * levels
    nearest = (blocks[..., None] - candidates).abs().argmin(-1, keepdim=True)
    return candidates.take_along_dim(nearest, -1).reshape(kernel.shape)


def nf4_matmul(x: Tensor, kernel: Tensor) -> Tensor:
    """Multiplies by what `quantize_nf4` returned."""
    return x @ kernel.detach()


def lora_matmul(x: Tensor, kernel: Any, lora_a: Any, lora_b: Any, *, scale: Any = 1.0) -> Any:
    """Multiplies by the weights plus the scaled product of the factors, or by a list of such."""
    if not isinstance(kernel, list | tuple):
        return x @ (kernel if lora_a is None else kernel + scale * lora_a @ lora_b)
    scales = scale if isinstance(scale, list | tuple) else [scale] * len(kernel)
    given = zip(kernel, lora_a, lora_b, scales, strict=True)
    return [lora_matmul(x, *each, scale=own) for *each, own in given]
