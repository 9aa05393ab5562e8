"""RMSNorm and its fused forms, LayerNorm and GroupNorm."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_ref.losses.head import Scalar
from torch_ref.precision import widen


def rms_norm(
    x: Tensor,
    scale: Tensor | None,
    *,
    epsilon: Scalar = 1e-6,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `x / sqrt(mean(x**2) + epsilon) * (scale + offset)`, over the last axis."""
    wide = widen(x, scale, dtype)
    weight = None if scale is None else scale.to(wide.dtype) + offset
    return functional.rms_norm(wide, x.shape[-1:], weight, float(epsilon)).to(dtype or x.dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    scale: Tensor | None,
    *,
    epsilon: Scalar = 1e-6,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(x + residual, scale)`, by default in the dtype of `x`, and the sum."""
    total = x + residual
    return rms_norm(total, scale, epsilon=epsilon, offset=offset, dtype=dtype or x.dtype), total


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    scale: Tensor | None,
    *,
    epsilon: Scalar = 1e-6,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `rms_norm(x, scale) * silu(gate)`."""
    normed = rms_norm(widen(x, gate, scale, dtype), scale, epsilon=epsilon, offset=offset)
    return (normed * functional.silu(gate.to(normed.dtype))).to(dtype or x.dtype)


def layer_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: Scalar = 1e-6,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `(x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias`, over the last axis."""
    wide = widen(x, scale, bias, dtype)
    affine = _affine(wide, x.shape[-1], scale, bias)
    return functional.layer_norm(wide, x.shape[-1:], *affine, float(epsilon)).to(dtype or x.dtype)


def group_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    num_groups: int,
    epsilon: Scalar = 1e-6,
    channel_axis: int = -1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns PyTorch's GroupNorm, with the channels moved to where it wants them and back."""
    wide = widen(x, scale, bias, dtype).movedim(channel_axis, 1).contiguous()
    affine = _affine(wide, wide.shape[1], scale, bias)
    normed = functional.group_norm(wide, num_groups, *affine, float(epsilon))
    return normed.movedim(1, channel_axis).to(dtype or x.dtype)


def _affine(
    like: Tensor, size: int, scale: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    return (
        like.new_ones(size) if scale is None else scale.to(like.dtype),
        like.new_zeros(size) if bias is None else bias.to(like.dtype),
    )
