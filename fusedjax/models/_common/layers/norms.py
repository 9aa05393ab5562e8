"""The norms of a decoder, beyond Flax's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.nnx import RMSNorm
from fusedjax.nnx.norms import add_and_normalize
from fusedjax.ops.row_norm.api import add_rms_norm, rms_norm


class ZeroCenteredRMSNorm(nnx.Module):
    """An RMSNorm that multiplies by `1 + scale`, so that weight decay draws that towards 1."""

    def __init__(self, features: int, factory: LayerFactory) -> None:
        self.scale = nnx.Param(jnp.zeros(features, factory.param_dtype))
        self.epsilon = factory.config.rms_norm_eps
        self.dtype, self.axes = factory.dtype, factory.axes
        self.implementation: Implementation = None

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.scale[...], **self._options())

    def after_adding(self, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the norm of `x + residual`, and that sum."""
        return add_rms_norm(x, residual, self.scale[...], **self._options())

    def _options(self) -> dict[str, Any]:
        names = ("epsilon", "dtype", "axes", "implementation")
        return {"offset": 1.0} | {name: getattr(self, name) for name in names}


class ZeroCenteredFactory(LayerFactory):
    def norm(self, features: int, **options: Any) -> Any:
        return ZeroCenteredRMSNorm(features, self, **options)


def normalized_sum(norm: Any, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `norm(x + residual)` and the sum, in one op if the norm is one of ours."""
    if isinstance(norm, ZeroCenteredRMSNorm):
        return norm.after_adding(x, residual)
    return add_and_normalize(norm, x, residual)


class NormTerms(NamedTuple):
    """What a kernel needs to do an RMSNorm's work. Without a `scale`, there is no norm."""

    scale: jax.Array | None = None
    epsilon: float = 0.0
    offset: float = 0.0


def norm_terms(norm: Any) -> NormTerms | None:
    """Returns the terms of a norm that a `LayerFactory` made, or `None` for any other module."""
    if norm is None:
        return NormTerms()
    if type(norm) is ZeroCenteredRMSNorm:
        return NormTerms(norm.scale[...], norm.epsilon, 1.0)
    if type(norm) is RMSNorm and norm.scale is not None and isinstance(norm.epsilon, float):
        # Flax's layer rounds its scale to its dtype.
        scale = norm.scale[...].astype(norm.dtype or norm.scale.dtype)
        return NormTerms(scale, norm.epsilon, norm.offset)
    return None
