"""A product whose operands are rounded to float8 in both passes."""

import string
from typing import Any

import torch
from torch import Tensor


def _rounded(x: Tensor, letters: str, summed: set[str]) -> Tensor:
    """Scales the largest magnitude along the summed axes to between 128 and 256, and rounds."""
    axes = [at for at, letter in enumerate(letters) if letter in summed]
    peak = x.abs().amax(axes, keepdim=True) if axes else x.abs()
    scale = 2.0 ** (torch.frexp(peak).exponent.to(x.dtype) - 8)
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def _product(left: Tensor, right: Tensor, first: str, second: str, result: str) -> Tensor:
    summed = set(first) - set(result)
    operands = _rounded(left, first, summed), _rounded(right, second, summed)
    return torch.einsum(f"{first},{second}->{result}", *operands)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lhs: Tensor, rhs: Tensor, letters: tuple[str, str, str]) -> Tensor:
        context.save_for_backward(lhs, rhs)
        context.letters = letters
        return _product(lhs, rhs, *letters)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        (lhs, rhs), (left, right, result) = context.saved_tensors, context.letters
        return _product(dy, rhs, result, right, left), _product(lhs, dy, left, result, right), None


class _ByGroup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, stack: Tensor, sizes: list[int]) -> Tensor:
        context.save_for_backward(x, stack)
        context.sizes = sizes
        pairs = zip(x.split(sizes), stack, strict=True)
        return torch.cat([_product(*pair, "ri", "io", "ro") for pair in pairs])

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        (x, stack), sizes = context.saved_tensors, context.sizes
        pairs = zip(dy.split(sizes), stack, strict=True)
        d_x = torch.cat([_product(*pair, "ro", "io", "ri") for pair in pairs])
        # A feature's scale is shared by all the groups.
        groups = ((_rounded(v, "rf", {"r"}) if len(v) else v).split(sizes) for v in (x, dy))
        return d_x, torch.stack([left.T @ right for left, right in zip(*groups, strict=True)]), None


def float8_by_group(x: Tensor, stack: Tensor, sizes: list[int]) -> Tensor:
    """Multiplies each run of rows by its own matrix. The sizes add up to the rows."""
    return _ByGroup.apply(x, stack, sizes)


def float8_dot_general(lhs: Tensor, rhs: Tensor, dimension_numbers: Any) -> Tensor:
    """Contracts the axes as `jax.lax.dot_general` does."""
    (left_inner, right_inner), (left_batch, right_batch) = dimension_numbers
    left = string.ascii_lowercase[: lhs.ndim]
    pairs = dict(zip((*right_inner, *right_batch), (*left_inner, *left_batch), strict=True))
    right = "".join(
        left[pairs[at]] if at in pairs else string.ascii_uppercase[at] for at in range(rhs.ndim)
    )
    own = [each for each in left + right if (each in left) != (each in right)]
    return _Product.apply(lhs, rhs, (left, right, "".join([left[at] for at in left_batch] + own)))
