"""The decoder's call, its cache and its head. A family's subclass says which layers it has."""

import dataclasses
import functools
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from fusedjax._base import checks, masks
from fusedjax._base.axes import Axes
from fusedjax._base.tokens import as_rows
from fusedjax._flax.experts import Routing
from fusedjax._runtime.implementation import Implementation
from fusedjax.losses.head import Head
from fusedjax.models._common import cache as caching
from fusedjax.models._common import inputs, parameter_roles
from fusedjax.models._common.adapters import merged, merged_projection
from fusedjax.models._common.cache import Cache
from fusedjax.models._common.checkpoint_format import CheckpointFormat
from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.inputs import Inputs, SequenceLayout, VisionInputs
from fusedjax.models._common.layers.decoder_layer import DecoderLayer
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.remat import Remat, layer_runner
from fusedjax.models._common.origin import OriginalFiles
from fusedjax.models._common.routing import RoutingRequest
from fusedjax.models._common.sharded_embedding import embed
from fusedjax.models._common.sharding import ModelMesh, SplitRules, keep_split
from fusedjax.ops.packing.api import Packing, check_whole, checked_trees, rearrange


class _CallOptions(TypedDict, total=False):
    segment_ids: ArrayLike | None
    positions: ArrayLike | None
    embeddings: ArrayLike | None
    vision: VisionInputs | None
    expert_ids: ArrayLike | None


class Decoder(nnx.Module):
    """A language model without its logits. `from_pretrained` and `from_config` make one.

    Attributes:
        config: The sizes and options, under their names in config.json.
        dtype: What the model computes in, and the dtype of its hidden states.
        remat: Whether the backward pass recomputes each layer, and where their inputs wait.
        axes: Which axes of a mesh split its tokens and parameters.
    """

    _CONFIG: ClassVar[type[DecoderConfig]]
    _CHECKPOINT = CheckpointFormat()
    _FACTORY = LayerFactory
    _LAYER: ClassVar[Any] = DecoderLayer
    _SPLIT_RULES = parameter_roles.SHARED
    _POSITION_KINDS = 1

    def __init__(
        self,
        origin: OriginalFiles,
        *,
        dtype: np.dtype,
        param_dtype: np.dtype,
        remat: Remat,
        axes: Axes | None = None,
        defers: bool = False,  # Whether the caller draws the weights, with `parameter_roles.placed`
        rngs: nnx.Rngs,
    ) -> None:
        config, mesh = self._CONFIG.from_settings(origin.settings), ModelMesh.of(axes)
        normal = parameter_roles.deferred_normal if mesh or defers else nnx.initializers.normal
        initializer = normal(config.initializer_range)
        factory = self._FACTORY(config, dtype, param_dtype, axes, initializer, rngs)
        self.axes = axes
        self.implementation: Implementation = None
        self.origin, self.config, self.dtype, self.remat = origin, config, dtype, remat
        self.embed_tokens = factory.embed(config.vocab_size, config.hidden_size)
        indices = range(config.num_hidden_layers)
        self.layers = nnx.List(self._make_layer(factory.of_layer(at), at) for at in indices)
        self.norm = factory.norm(config.hidden_size)
        self._make_towers(factory)
        is_tied = config.tie_word_embeddings
        self.lm_head = None if is_tied else factory.linear(config.hidden_size, config.vocab_size)
        self.tied_head_lora: Any = nnx.data(None)
        self.originals: Any = nnx.data(None)  # Of the modules that train whole beside adapters
        if mesh is not None and not defers:
            parameter_roles.place(self, mesh, self._rules(mesh))

    @property
    def head(self) -> Head:
        """The output projection. Read it inside the loss function, so that it gets a gradient."""
        options: dict[str, Any] = {
            "softcap": self.config.final_logit_softcapping,
            "axes": self.axes,
        }
        if self.lm_head is None:
            table = self.embed_tokens.embedding[...]
            if self.tied_head_lora is not None:
                table = merged(table.T, [self.tied_head_lora]).T
            return Head.tied(table, **options)
        kernel, bias, _ = merged_projection(self.lm_head, "lm_head")
        return Head(kernel, None if bias is None else bias[...], **options)

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """Returns an empty cache of `batch` rows, each with room for `max_length` real tokens."""
        batch = checks.size("batch", batch, least=0)
        max_length = checks.size("max_length", max_length)
        mesh = ModelMesh.for_call(self)
        states = tuple(each.init_state(batch, max_length, self.dtype, mesh) for each in self.layers)
        # Two arrays, since one buffer cannot be donated twice.
        lengths, positions = (caching.zeros((batch,), jnp.int32, mesh) for _ in range(2))
        return Cache(states, lengths, positions, max_length)

    @overload
    def __call__(
        self,
        tokens: ArrayLike | Packing | None = None,
        *,
        cache: None = None,
        **inputs: Unpack[_CallOptions],
    ) -> jax.Array: ...

    @overload
    def __call__(
        self, tokens: ArrayLike | None = None, *, cache: Cache, **inputs: Unpack[_CallOptions]
    ) -> tuple[jax.Array, Cache]: ...

    @overload
    def __call__(
        self,
        tokens: ArrayLike | Packing | None = None,
        *,
        return_routing: Literal[True],
        cache: Cache | None = None,
        **inputs: Unpack[_CallOptions],
    ) -> tuple[Any, ...]: ...

    def __call__(
        self,
        tokens: ArrayLike | Packing | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        vision: VisionInputs | None = None,
        cache: Cache | None = None,
        expert_ids: ArrayLike | None = None,
        return_routing: bool = False,
    ) -> Any:
        """Returns the final hidden states, `[..., length, hidden_size]`, and any cache's successor.

        Args:
            tokens: Ids, `[..., length]`. One outside the vocabulary is an error or, under `jit`,
                gives NaN. A `Packing` goes with no other argument but the last two, and gives the
                hidden states of the batch that was packed.
            segment_ids: `[..., length]`. A run of one id is a sequence, and attends only to
                itself. 0 is padding, whose inputs are ignored and whose hidden states are 0.
            positions: `[..., length]` or `[length]`. By default each sequence counts from 0.
                Without `segment_ids` or a `cache`, a position that is no greater than the one
                before it starts a new sequence. Qwen3.5 also takes `[3, ..., length]` (time, height
                and width), or `[4, ..., length]` with the text's own positions first.
            embeddings: `[..., length, hidden_size]`, to use instead of looking `tokens` up.
            vision: From `prepare_vision`, for the placeholders among these `tokens`. A patch with
                no placeholder is an error or, under `jit`, makes its row NaN.
            cache: From `init_cache` or an earlier call. Each row of `[batch, length]` tokens then
                continues the cache's row. `segment_ids` must be 1, or 0 for padding, which is
                skipped and takes no room. A token for which there is no room is an error or,
                under `jit`, gives NaN.
            expert_ids: For a mixture of experts, the choices to replay, `[layers, ..., length, k]`.
                A token whose ids are all negative chooses for itself.
            return_routing: Whether to return, last, the routers' `logits` and `expert_ids`.
        """
        ask = functools.partial(RoutingRequest.checked, self.config)
        if isinstance(tokens, Packing):
            others = {"segment_ids": segment_ids, "positions": positions, "embeddings": embeddings}
            request = ask(tokens.places.shape, expert_ids, return_routing)
            return _present(
                *self._call_packed(tokens, request, **others, vision=vision, cache=cache)
            )
        sizes = self.config.hidden_size, self._POSITION_KINDS
        given = Inputs.checked(tokens, segment_ids, positions, embeddings, *sizes)
        if vision is not None:
            given = given._replace(vision=self._checked_vision(vision, given))
        mesh = ModelMesh.for_call(self, given.per_token)
        if cache is not None:
            caching.check(cache, self, given.shape)
        request = ask(given.shape, expert_ids, return_routing)
        if mesh is None:
            return _present(*self._forward(given, cache, request))
        given.check_values(self.config.vocab_size, cache)
        tokens_dims = mesh.token_dims(given.shape)
        dims = [tokens_dims, *(caching.leaf_dims(x.shape, mesh) for x in jax.tree.leaves(cache))]
        dims += 2 * return_routing * [((), *tokens_dims)]
        return _present(*mesh.call(Decoder._forward, self, dims, given, cache, request))

    def _make_layer(self, factory: LayerFactory, index: int) -> Any:
        """Returns a module with the public members of a `DecoderLayer`."""
        has_experts = index in self.config.expert_layers
        return self._LAYER(factory, has_experts, window=self.config.window_of(index))

    def _make_towers(self, factory: LayerFactory) -> None:
        """Sets any modules that embed other things than tokens."""

    def _to_continue(self, is_prompt: jax.Array, steps: int) -> Self:
        """Returns what `generate` runs, to add up to `steps` tokens to each row's prompt."""
        return self

    def _placeholder_ids(self) -> tuple[int, ...]:
        """Returns the tokens that stand for a part of an image or a video."""
        return ()

    def _checked_vision(self, vision: Any, given: Inputs) -> VisionInputs:
        raise ValueError(
            f"`vision` needs a model with a vision tower. This is a {self.config.architecture}, "
            "which has none. Leave `vision` out."
        )

    def _with_vision(self, x: jax.Array, vision: VisionInputs, rows: Inputs) -> jax.Array:
        """Returns the embeddings, with those of the patches in the places of their placeholders."""
        raise NotImplementedError

    def _rules(self, mesh: ModelMesh) -> SplitRules:
        return parameter_roles.on_mesh(self._SPLIT_RULES, mesh, self.config)

    def _call_packed(self, packing: Packing, request: RoutingRequest, **excluded: Any) -> Any:
        check_whole(packing)
        checked_trees(packing, packing.shape, **excluded)
        if blind := [type(each).__name__ for each in self.layers if not each.takes_packings]:
            raise NotImplementedError(
                f"Every layer must be able to read a packing, and a `{blind[0]}` cannot. Pass the "
                "tokens and `segment_ids` instead."
            )
        given = Inputs(jnp.asarray(packing.tokens), jnp.int32(packing.ends >= 0), None, None)
        mesh = ModelMesh.for_call(self, given.per_token)
        if packing.vision is not None:
            # An image's features and positions come from the whole of its own row.
            given = Inputs.behind(packing, self.axes)
            given = given._replace(vision=self._checked_vision(packing.vision, given))
        packing = dataclasses.replace(packing, vision=None)
        if mesh is None:
            return self._forward_packed(given, packing, request)
        given.check_values(self.config.vocab_size, None)
        tokens_dims = mesh.token_dims(packing.places.shape)
        dims = [tokens_dims, *2 * request.is_returned * [((), *tokens_dims)]]
        return mesh.call(Decoder._forward_packed, self, dims, given, packing, request)

    def _forward_packed(self, given: Inputs, packing: Packing, request: RoutingRequest) -> Any:
        rows, options = given.as_rows(self.axes), (self.axes, self.implementation)
        x, positions = self._embed(rows), packing.positions
        if rows.vision is not None:
            positions = rows.layout(x.shape[1]).positions
            x, positions = (
                rearrange(each, 2, packing.origins, *options) for each in (x, positions)
            )
        packing = jax.tree.map(lambda each: keep_split(self.axes, each, "batch"), packing)
        axes = packing.places.ndim
        # A shared token replays the choices of the row that it was taken from.
        ids = request.ids_as(lambda each: rearrange(each, axes, packing.origins, *options))
        layout = SequenceLayout(jnp.asarray(positions), packing=packing)
        x, _, routings = self._through_layers(x, layout, None, ids)

        def unpacked(array: jax.Array) -> jax.Array:
            return rearrange(array, 2, packing.places, *options)

        return unpacked(self.norm(x)), request.answer(routings, unpacked)

    def _forward(self, given: Inputs, cache: Cache | None, request: RoutingRequest) -> Any:
        rows = given.as_rows(self.axes)
        x, ids = self._embed(rows), request.ids_as(lambda x: as_rows(x, len(given.shape) - 1))
        if cache is None:
            x, _, routings = self._through_layers(x, rows.layout(x.shape[1]), None, ids)
        else:
            x, cache, routings = self._continued_rows(x, rows, cache, ids)
        is_padding = None if rows.segment_ids is None else rows.segment_ids == 0

        def as_given(array: jax.Array) -> jax.Array:
            return array.reshape(*given.shape, array.shape[-1])

        x = as_given(_zero_padding(self.norm(x), is_padding))
        return x, cache, request.answer(routings, as_given)

    def _embed(self, rows: Inputs) -> jax.Array:
        ids, segments, _, x, vision = rows
        is_padding = None if segments is None else segments == 0
        if x is None:
            assert ids is not None
            x = self._look_up(ids, is_padding)
        if vision is not None:
            x = self._with_vision(x, vision, rows)
        if segments is not None:
            x = jnp.where(segments[..., None] == masks.UNREADABLE, jnp.nan, x)
        x = _zero_padding(x, is_padding).astype(self.dtype)
        return keep_split(self.axes, x, "batch", "sequence")

    def _through_layers(
        self,
        x: jax.Array,
        layout: SequenceLayout,
        before: tuple[Any, ...] | None,
        expert_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, ...], list[Routing]]:
        """Takes any states from `before`, and `[batch, length, layers, k]` choices to replay."""
        states, routings, run = [], list[Routing](), layer_runner(before is None and self.remat)
        for index, layer in enumerate(self.layers):
            if expert_ids is not None and index in self.config.expert_layers:
                layout = layout._replace(expert_ids=expert_ids[:, :, len(routings)])
            x, state, *routing = run(layer, x, layout, before and before[index])
            states.append(state)
            routings += routing
        return x, tuple(states), routings

    def _continued_rows(
        self, x: jax.Array, rows: Inputs, cache: Cache, expert_ids: jax.Array | None
    ) -> tuple[jax.Array, Cache, list[Routing]]:
        segment_ids, positions = rows.segment_ids, rows.rotary_positions
        if positions is None and rows.vision is not None:
            positions = cache.positions[:, None, None] + rows.vision.positions(
                x.shape[1], segment_ids, None
            )
        placed = caching.place(cache, x.shape[1], segment_ids, positions)
        layout = SequenceLayout(placed.positions, segment_ids, slots=placed.slots)
        x = jnp.where(placed.is_refused[..., None], jnp.nan, x)
        x, states, routings = self._through_layers(x, layout, cache.layers, expert_ids)
        return x, caching.advance(cache, placed, states), routings

    def _look_up(self, ids: jax.Array, is_padding: jax.Array | None) -> jax.Array:
        known = inputs.known_tokens(ids, self.config.vocab_size, is_padding)
        # Left alone, a negative id would count from the end of the table.
        x = jnp.where(known[..., None], embed(self.axes, self.embed_tokens, ids), jnp.nan)
        # The models that have this factor were trained with it rounded.
        return x if (scale := self.config.embedding_scale) is None else x * self.dtype.type(scale)


def check_model(model: Any) -> None:
    if not isinstance(model, Decoder):
        raise TypeError(
            "`model` must come from `from_pretrained` or `from_config`. Received "
            f"{checks.describe(model)}. Pass it first, as in `save_pretrained(model, folder)`, and "
            "after `nnx.merge` if you split it. A model of your own can use the functions of "
            "`fusedjax` and the layers of `fusedjax.nnx`."
        )


def _present(hidden: jax.Array, *others: Any) -> Any:
    present = [each for each in others if each is not None]
    return (hidden, *present) if present else hidden


def _zero_padding(x: jax.Array, is_padding: jax.Array | None) -> jax.Array:
    return x if is_padding is None else jnp.where(is_padding[..., None], 0, x)
