"""Qwen3.5 in Flax NNX. Modules have the names that they have in transformers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common import cache as caching
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import Inputs
from fusedjax.models._common.parts import Layout, Parts
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.models.llama.model import Attention
from fusedjax.models.qwen3_5.config import LINEAR, Qwen35Config
from fusedjax.models.qwen3_5.vision_inputs import Vision
from fusedjax.models.qwen3_5.vision_tower import VisionTower
from fusedjax.nnx import GatedDeltaNet
from fusedjax.nnx.delta_net import DeltaState
from fusedjax.ops.row_norm.api import add_rms_norm, rms_norm


class ZeroCenteredRMSNorm(nnx.Module):
    """An RMSNorm that multiplies by `1 + scale`, so that weight decay draws that towards 1."""

    def __init__(self, features: int, parts: Parts) -> None:
        self.scale = nnx.Param(jnp.zeros(features, parts.param_dtype))
        self.epsilon, self.dtype, self.axes = parts.config.rms_norm_eps, parts.dtype, parts.axes
        self.implementation: Implementation = None

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.scale[...], **self._options())

    def after_adding(self, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the norm of `x + residual`, and that sum."""
        return add_rms_norm(x, residual, self.scale[...], **self._options())

    def _options(self) -> dict[str, Any]:
        names = ("epsilon", "dtype", "axes", "implementation")
        return {"offset": 1.0} | {name: getattr(self, name) for name in names}


class _ZeroCenteredParts(Parts):
    def norm(self, features: int) -> Any:
        return ZeroCenteredRMSNorm(features, self)


class GatedAttention(Attention):
    """Attention with a gate on each head's output, and partial, multimodal rotary positions."""

    is_gated = True

    def __init__(self, config: Qwen35Config, parts: Parts) -> None:
        super().__init__(config, parts)
        self.sections = config.mrope_section


class HybridLayer(nnx.Module):
    """Gated DeltaNet or attention, and then the MLP."""

    def __init__(self, config: Qwen35Config, parts: Parts, is_linear: bool) -> None:
        self.is_linear = is_linear
        self.input_layernorm = parts.norm(config.hidden_size)
        if is_linear:
            self.linear_attn = GatedDeltaNet(
                config.hidden_size,
                num_key_heads=config.linear_num_key_heads,
                num_value_heads=config.linear_num_value_heads,
                key_dim=config.linear_key_head_dim,
                value_dim=config.linear_value_head_dim,
                kernel_size=config.linear_conv_kernel_dim,
                epsilon=config.rms_norm_eps,
                kernel_init=parts.initializer,
                axes=parts.axes,
                **parts.options,
            )
        else:
            self.self_attn = GatedAttention(config, parts)
        self.post_attention_layernorm: Any = parts.norm(config.hidden_size)
        self.mlp = parts.mlp()

    def init_state(
        self, batch: int, max_length: int, dtype: np.dtype, mesh: ModelMesh | None
    ) -> Any:
        """Returns this layer's part of an empty cache."""
        if not self.is_linear:
            return self.self_attn.init_state(batch, max_length, dtype, mesh)
        shapes = jax.eval_shape(lambda: self.linear_attn.init_state(batch))
        return jax.tree.map(lambda each: caching.zeros(each.shape, each.dtype, mesh), shapes)

    def __call__(self, x: jax.Array, layout: Layout, state: Any = None) -> tuple[jax.Array, Any]:
        normed = self.input_layernorm(x)
        if not self.is_linear:
            mixed, state = self.self_attn(normed, layout, state)
        elif state is None:
            mixed = self.linear_attn(normed, segment_ids=layout.segment_ids)
        else:
            mixed, state = self._continue(normed, layout.segment_ids, state)
        normed, x = self.post_attention_layernorm.after_adding(mixed.astype(x.dtype), x)
        return x + self.mlp(normed).astype(x.dtype), state

    def _continue(
        self, x: jax.Array, segment_ids: jax.Array | None, state: DeltaState
    ) -> tuple[jax.Array, DeltaState]:
        if segment_ids is None or x.shape[1] <= 1:
            return self.linear_attn(x, segment_ids=segment_ids, state=state)
        # A cache skips padding wherever it lies, but to the ops a gap would start a new sequence.
        order = jnp.argsort(segment_ids == 0, axis=1, stable=True)
        is_real = jnp.take_along_axis(segment_ids != 0, order, axis=1)
        x = jnp.take_along_axis(x, order[..., None], axis=1)
        output, state = self.linear_attn(x, segment_ids=is_real, state=state)
        return jnp.take_along_axis(output, jnp.argsort(order, axis=1)[..., None], axis=1), state


class Qwen35(Decoder):
    """A dense Qwen3.5 decoder.

    Attributes:
        visual: The vision tower, or `None` for a text-only checkpoint.
    """

    config: Qwen35Config
    _CONFIG = Qwen35Config
    _PARTS = _ZeroCenteredParts
    _POSITION_KINDS = 3

    def _make_layers(self, parts: Parts) -> None:
        config = self.config
        self.layers = nnx.List(
            HybridLayer(config, parts, each == LINEAR) for each in config.layer_types
        )
        self.norm = parts.norm(config.hidden_size)
        self.visual = None if config.vision is None else VisionTower(config.vision, parts)

    def _checked_vision(self, vision: Any, given: Inputs) -> Vision:
        if self.visual is None:
            return super()._checked_vision(vision, given)
        patches = self.visual.patch_format
        return Vision.checked(vision, patches, given.shape, given.ids, given.segment_ids)

    def _with_vision(self, x: jax.Array, vision: Vision, rows: Inputs) -> jax.Array:
        assert self.visual is not None
        x = vision.spread(self.visual(vision, remat=self.remat).astype(x.dtype), x)
        is_stray = vision.strays(self.visual.patch_format, x.shape[1], rows.ids, rows.segment_ids)
        return jnp.where(is_stray.any(-1)[:, None, None], jnp.nan, x)
