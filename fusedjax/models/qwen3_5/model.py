"""Qwen3.5 in Flax NNX. Modules have the names that they have in transformers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax.models._common import cache as caching
from fusedjax.models._common import parameter_roles
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import Inputs, SequenceLayout
from fusedjax.models._common.layers.decoder_layer import DecoderLayer
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.norms import ZeroCenteredFactory
from fusedjax.models._common.sharding import ModelMesh, SplitRules
from fusedjax.models.qwen3_5.checkpoint import Qwen35Format
from fusedjax.models.qwen3_5.config import LINEAR, Qwen35Config
from fusedjax.models.qwen3_5.vision_inputs import Vision, strays
from fusedjax.models.qwen3_5.vision_tower import VisionTower
from fusedjax.nnx import GatedDeltaNet
from fusedjax.nnx.delta_net import DeltaState

_RULES: SplitRules = {
    **parameter_roles.SHARED,
    **parameter_roles.widening("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "linear_fc1"),
    **parameter_roles.narrowing("out_proj", "linear_fc2"),
    "conv1d.kernel": (None, None, "heads"),
    "qkv.kernel": ("features", None),
}


class DeltaLayer(DecoderLayer):
    """A layer with Gated DeltaNet in place of attention. Its cache does not grow with the row."""

    takes_packings = True

    def _make_mixer(self, factory: LayerFactory, **options: Any) -> None:
        config: Any = factory.config
        self.linear_attn = GatedDeltaNet(
            config.hidden_size,
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            kernel_size=config.linear_conv_kernel_dim,
            epsilon=config.rms_norm_eps,
            kernel_init=factory.initializer,
            axes=factory.axes,
            **factory.options,
        )

    def init_state(
        self, batch: int, max_length: int, dtype: np.dtype, mesh: ModelMesh | None
    ) -> DeltaState:
        shapes = jax.eval_shape(lambda: self.linear_attn.init_state(batch))
        return jax.tree.map(lambda each: caching.zeros(each.shape, each.dtype, mesh), shapes)

    def _mix(self, x: jax.Array, layout: SequenceLayout, state: Any) -> tuple[jax.Array, Any]:
        segment_ids = layout.segment_ids
        if state is None:
            return self.linear_attn(x, **layout.sequences), None
        if segment_ids is None or x.shape[1] <= 1:
            return self.linear_attn(x, segment_ids=segment_ids, state=state)
        # A cache skips padding wherever it lies, but to the ops a gap would start a new sequence.
        order = jnp.argsort(segment_ids == 0, axis=1, stable=True)
        is_real = jnp.take_along_axis(segment_ids != 0, order, axis=1)
        x = jnp.take_along_axis(x, order[..., None], axis=1)
        output, state = self.linear_attn(x, segment_ids=is_real, state=state)
        return jnp.take_along_axis(output, jnp.argsort(order, axis=1)[..., None], axis=1), state


class Qwen35(Decoder):
    """A Qwen3.5 decoder, with or without experts.

    Attributes:
        visual: The vision tower, or `None` for a text-only checkpoint.
    """

    config: Qwen35Config
    _CONFIG = Qwen35Config
    _CHECKPOINT = Qwen35Format()
    _FACTORY = ZeroCenteredFactory
    _POSITION_KINDS = 3
    _SPLIT_RULES = _RULES

    def _make_layer(self, factory: LayerFactory, index: int) -> DecoderLayer:
        has_experts = index in self.config.expert_layers
        if self.config.layer_types[index] == LINEAR:
            return DeltaLayer(factory, has_experts)
        return DecoderLayer(factory, has_experts, is_gated=True, sections=self.config.mrope_section)

    def _make_towers(self, factory: LayerFactory) -> None:
        vision = self.config.vision
        self.visual = None if vision is None else VisionTower(vision, factory)

    def _placeholder_ids(self) -> tuple[int, ...]:
        patches = None if self.visual is None else self.visual.patch_format
        return (patches.image_token_id, patches.video_token_id) if patches else ()

    def _checked_vision(self, vision: Any, given: Inputs) -> Any:
        if self.visual is None:
            return super()._checked_vision(vision, given)
        patches = self.visual.patch_format
        return Vision.checked(vision, patches, given.shape, given.ids, given.segment_ids)

    def _with_vision(self, x: jax.Array, vision: Any, rows: Inputs) -> jax.Array:
        assert self.visual is not None
        x = vision.spread(self.visual(vision, remat=self.remat).astype(x.dtype), x)
        patches = self.visual.patch_format
        is_stray = strays(jnp, vision.places, patches, x.shape[1], rows.ids, rows.segment_ids)
        return jnp.where(is_stray.any(-1)[:, None, None], jnp.nan, x)
