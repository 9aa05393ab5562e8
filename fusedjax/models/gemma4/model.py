"""Gemma 4's decoder, which hands keys and values from layer to layer."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._flax.experts import Routing
from fusedjax.models._common import parameter_roles
from fusedjax.models._common.checkpoint_format import ExpertNames, ParameterPath, dotted
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import Inputs, SequenceLayout
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.remat import layer_runner
from fusedjax.models._common.multimodal_text import TextFormat
from fusedjax.models._common.sharded_embedding import embed
from fusedjax.models.gemma4.config import NESTED, Gemma4Config
from fusedjax.models.gemma4.layers import Gemma4Layer

_OWN_MODULES = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
_KEYS_AND_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_")
_RULES = {
    **parameter_roles.SHARED,
    "embed_tokens_per_layer.embedding": ("vocab", "features"),
    **parameter_roles.widening("per_layer_model_projection", role=None),
}


class _Format(TextFormat):
    def short_name(self, path: ParameterPath) -> str:
        return dotted(path) if path[-2:] == ("router", "scale") else super().short_name(path)

    def expert_names(self, model_type: str) -> ExpertNames:
        return ExpertNames(saves_stacks=True)

    def is_unused(self, config: Any, short_name: str) -> bool:
        borrowers = (str(index) for index, each in enumerate(config.sources) if each != index)
        return bool(found := _KEYS_AND_VALUES.match(short_name)) and found[1] in borrowers  # type: ignore[index]


class Gemma4(Decoder):
    """A token's inputs to the layers follow its embedding, along the same axis."""

    config: Gemma4Config
    _CONFIG = Gemma4Config
    _CHECKPOINT = _Format(NESTED, *_OWN_MODULES)
    _SPLIT_RULES = _RULES

    def _make_layer(self, factory: LayerFactory, index: int) -> Gemma4Layer:
        return Gemma4Layer(
            factory, self.config.window_of(index), self.config.sources[index] != index
        )

    def _make_towers(self, factory: LayerFactory) -> None:
        config = self.config
        if size := config.hidden_size_per_layer_input:
            width = config.num_hidden_layers * size
            self.embed_tokens_per_layer = factory.embed(config.vocab_size_per_layer_input, width)
            self.per_layer_model_projection = factory.linear(config.hidden_size, width)
            self.per_layer_projection_norm = factory.norm(size)

    def _embed(self, rows: Inputs) -> jax.Array:
        for placeholder, pad in self.config.replaced_ids if rows.ids is not None else ():
            ids: Any = rows.ids
            rows = rows._replace(ids=jnp.where(ids == placeholder, pad, ids))
        x, size = super()._embed(rows), self.config.hidden_size_per_layer_input
        if not size:
            return x
        if rows.ids is None:
            raise ValueError(
                "This model looks each token up for every layer, so it takes no `embeddings`. "
                "Received them. Pass `tokens` alone."
            )
        is_read = (rows.ids >= 0) & (rows.ids < self.config.vocab_size)
        is_read = is_read if rows.segment_ids is None else is_read & (rows.segment_ids != 0)
        own = embed(self.axes, self.embed_tokens_per_layer, rows.ids) * self.dtype.type(size**0.5)
        return jnp.concatenate([x, jnp.where(is_read[..., None], own, 0).astype(x.dtype)], axis=-1)

    def _through_layers(
        self,
        x: jax.Array,
        layout: SequenceLayout,
        before: tuple[Any, ...] | None,
        expert_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, ...], list[Routing]]:
        x, own_inputs = self._inputs_of_layers(x)
        states, lent = [*(before or [None] * len(self.layers))], dict[int, Any]()
        routings, run = list[Routing](), layer_runner(before is None and self.remat)
        for index, (layer, source) in enumerate(zip(self.layers, self.config.sources, strict=True)):
            if expert_ids is not None:
                layout = layout._replace(expert_ids=expert_ids[:, :, index])
            given = states[source], lent.get(source), own_inputs[index]
            x, states[source], own, *routing = run(layer, x, layout, *given)
            lent.setdefault(source, own)
            routings += routing
        return x, tuple(states), routings

    def _inputs_of_layers(self, x: jax.Array) -> tuple[jax.Array, list[Any]]:
        features, size = self.config.hidden_size, self.config.hidden_size_per_layer_input
        if not size:
            return x, [None] * len(self.layers)
        x, looked_up = jnp.split(x, [features], axis=-1)
        projected = self.per_layer_model_projection(x) * features**-0.5
        # One axis of tokens and layers, since a mesh would take a fourth for heads.
        shape = len(x), x.shape[1] * len(self.layers), size
        normed = self.per_layer_projection_norm(projected.reshape(shape)).reshape(looked_up.shape)
        return x, jnp.split((normed + looked_up) * 0.5**0.5, len(self.layers), axis=-1)
