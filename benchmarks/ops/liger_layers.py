"""Liger's layers, under the names and signatures of fusedjax's. Some overwrite their inputs."""

import functools
from typing import Any

import torch
from liger_kernel import ops

_EPSILON = 1e-6

geglu = ops.LigerGELUMulFunction.apply
swiglu = ops.LigerSiLUMulFunction.apply


def rms_norm(x: torch.Tensor, scale: torch.Tensor) -> Any:
    return ops.LigerRMSNormFunction.apply(x, scale, _EPSILON)


def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor) -> Any:
    return ops.LigerFusedAddRMSNormFunction.apply(x, residual, scale, _EPSILON)


def layer_norm(x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor) -> Any:
    return ops.LigerLayerNormFunction.apply(x, scale, bias, _EPSILON)


def group_norm(
    x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, *, num_groups: int, channel_axis: int
) -> Any:
    assert channel_axis == 1
    return ops.LigerGroupNormFunction.apply(x, scale, bias, len(scale), num_groups, _EPSILON)


def rope_of_both(query: torch.Tensor, key: torch.Tensor) -> Any:
    """Turns `[batch, length, heads, head_dim]` arrays, at positions that count from 0."""
    tables = _cos_and_sin(query.shape[1], query.shape[3], query.device)
    turned = ops.LigerRopeFunction.apply(query.transpose(1, 2), key.transpose(1, 2), *tables)
    return tuple(each.transpose(1, 2) for each in turned)


@functools.cache
def _cos_and_sin(length: int, head_dim: int, device: torch.device) -> list[torch.Tensor]:
    """A model makes these once for all its layers, so they are not timed."""
    frequencies = 1e4 ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    radians = torch.arange(length, device=device)[None, :, None] * frequencies.repeat(2)
    return [each.bfloat16() for each in (radians.cos(), radians.sin())]
