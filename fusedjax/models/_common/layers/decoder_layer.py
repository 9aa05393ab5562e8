"""The usual layer of a decoder, and the norms that it fuses with its residual."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common.inputs import SequenceLayout
from fusedjax.models._common.layers.attention import Attention
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.nnx.norms import add_and_normalize
from fusedjax.ops.row_norm.api import add_rms_norm, rms_norm


class DecoderLayer(nnx.Module):
    """A mixer of tokens and then the MLP, each normalised before and added to the residual after.

    The mixer is `Attention(factory, **options)`, unless a subclass replaces the last three methods.
    """

    def __init__(self, factory: LayerFactory, **options: Any) -> None:
        self.input_layernorm = factory.norm(factory.config.hidden_size)
        self._make_mixer(factory, **options)
        self.post_attention_layernorm = factory.norm(factory.config.hidden_size)
        self.mlp = factory.mlp()

    def __call__(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        mixed, state = self._mix(self.input_layernorm(x), layout, state)
        mixed, norm = mixed.astype(x.dtype), self.post_attention_layernorm
        if isinstance(norm, ZeroCenteredRMSNorm):
            normed, x = norm.after_adding(mixed, x)
        else:
            normed, x = add_and_normalize(norm, mixed, x)
        return x + self.mlp(normed).astype(x.dtype), state

    @property
    def takes_packings(self) -> bool:
        """Whether the mixer reads `layout.packing`. One that did not would mix the branches."""
        return type(self)._mix is DecoderLayer._mix

    def init_state(
        self, batch: int, max_length: int, dtype: np.dtype, mesh: ModelMesh | None
    ) -> Any:
        """Returns this layer's part of an empty cache."""
        return self.self_attn.init_state(batch, max_length, dtype, mesh)

    def _make_mixer(self, factory: LayerFactory, **options: Any) -> None:
        self.self_attn = Attention(factory, **options)

    def _mix(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        return self.self_attn(x, layout, state)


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
