"""Fused Triton kernels for training language models in JAX and Flax."""

from fusedjax.losses.cross_entropy import cross_entropy, linear_cross_entropy
from fusedjax.losses.head import Head
from fusedjax.losses.labels import shift_labels
from fusedjax.losses.linear_log_probs import linear_log_probs
from fusedjax.losses.linear_loss import linear_loss
from fusedjax.ops.log_probs import log_probs

__all__ = [
    "Head",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_loss",
    "log_probs",
    "shift_labels",
]
