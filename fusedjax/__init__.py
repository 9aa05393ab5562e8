"""Fused Triton kernels for training language models in JAX and Flax."""

from fusedjax.losses.head import Head

__all__ = ["Head"]
