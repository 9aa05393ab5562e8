"""Layers for Flax NNX. The norms replace Flax's by a change of import, or by `swap_layers`."""

from fusedjax._flax.attention import attention_fn
from fusedjax.nnx.delta_net import GatedDeltaNet
from fusedjax.nnx.experts import MixtureOfExperts
from fusedjax.nnx.head import LMHead
from fusedjax.nnx.linear import AdaptedLinear, Adapter
from fusedjax.nnx.mlp import GatedMLP
from fusedjax.nnx.norms import GroupNorm, LayerNorm, RMSNorm, swap_layers

__all__ = [
    "AdaptedLinear",
    "Adapter",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupNorm",
    "LMHead",
    "LayerNorm",
    "MixtureOfExperts",
    "RMSNorm",
    "attention_fn",
    "swap_layers",
]
