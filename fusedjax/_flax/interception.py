"""Tells whether a stock projection has been made to do more than multiply.

A fused op reads a projection's weights and never calls it, so it would silently skip such work.
"""

import flax.linen as nn
import jax
from flax import nnx


def _replaceable() -> tuple[object, ...]:
    # Qwix swaps the code of `dot_general`, and `nnx.capture` wraps a layer's methods.
    return getattr(jax.lax.dot_general, "__code__", None), nnx.Linear.__call__, nn.Dense.__call__


_ORIGINALS = _replaceable()


def is_active() -> bool:
    """Returns whether some library is rewriting or recording the calls of Flax's projections."""
    # Linen has no public way to ask. If this one goes, its projections are simply always called.
    interceptors = getattr(nn.module, "_global_interceptor_stack", True)
    return bool(interceptors) or _replaceable() != _ORIGINALS
