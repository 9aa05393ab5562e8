"""Layers for Flax Linen. The norms replace Flax's by a change of import."""

from fusedjax._flax.attention import attention_fn
from fusedjax.linen.experts import MixtureOfExperts
from fusedjax.linen.head import LMHead
from fusedjax.linen.mlp import GatedMLP
from fusedjax.linen.norms import GroupNorm, LayerNorm, RMSNorm

__all__ = [
    "GatedMLP",
    "GroupNorm",
    "LMHead",
    "LayerNorm",
    "MixtureOfExperts",
    "RMSNorm",
    "attention_fn",
]
