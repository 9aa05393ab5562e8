"""The Llama family in Flax NNX. Modules have the names that they have in transformers."""

import dataclasses
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike

from fusedjax._core import checks
from fusedjax._core.axes import Axes
from fusedjax._core.implementation import Implementation
from fusedjax.losses.head import Head
from fusedjax.models import cache as caching
from fusedjax.models import initial_values, inputs, llama_sharding
from fusedjax.models.adapters import merged_projection
from fusedjax.models.cache import Cache
from fusedjax.models.cached_attention import KeyValues
from fusedjax.models.inputs import Inputs
from fusedjax.models.llama_config import LlamaConfig
from fusedjax.models.origin import Origin
from fusedjax.models.packing import sequence_starts
from fusedjax.models.remat import rematerialised
from fusedjax.models.sharded_attention import attend, attend_with_cache, stored_key_heads
from fusedjax.models.sharded_embedding import embed
from fusedjax.models.sharding import ModelMesh, Rules, keep_split
from fusedjax.nnx import GatedMLP, RMSNorm
from fusedjax.nnx.norms import add_and_normalize
from fusedjax.ops.rope import rotate


@dataclasses.dataclass(frozen=True)
class _Parts:
    """Makes Flax layers that share a model's dtypes, axes and initialisation."""

    config: LlamaConfig
    dtype: np.dtype
    param_dtype: np.dtype
    axes: Axes | None
    initializer: Initializer
    rngs: nnx.Rngs

    def linear(self, in_features: int, out_features: int, use_bias: bool) -> nnx.Linear:
        return nnx.Linear(
            in_features,
            out_features,
            use_bias=use_bias,
            kernel_init=self.initializer,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            rngs=self.rngs,
        )

    def norm(self, features: int) -> RMSNorm:
        return RMSNorm(
            features,
            epsilon=self.config.rms_norm_eps,
            axes=self.axes,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            rngs=self.rngs,
        )

    def mlp(self) -> GatedMLP:
        return GatedMLP(
            self.config.hidden_size,
            self.config.intermediate_size,
            use_bias=self.config.mlp_bias,
            axes=self.axes,
            kernel_init=self.initializer,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            rngs=self.rngs,
        )

    def embed(self) -> nnx.Embed:
        return nnx.Embed(
            self.config.vocab_size,
            self.config.hidden_size,
            embedding_init=self.initializer,
            # A frequent token's gradient has thousands of terms, too many to sum in bfloat16.
            dtype=jnp.promote_types(self.dtype, jnp.float32),
            param_dtype=self.param_dtype,
            rngs=self.rngs,
        )


class _Layout(NamedTuple):
    """Where the tokens lie: `starts` is for packed rows, and `slots` for a cache."""

    positions: jax.Array
    starts: jax.Array | None = None
    slots: jax.Array | None = None


class Attention(nnx.Module):
    """Grouped-query self-attention with rotary positions."""

    axes: Axes | None = None  # For a pickle that has none.

    def __init__(self, config: LlamaConfig, parts: _Parts) -> None:
        self.head_dim, self.window = config.head_dim, config.sliding_window
        self.key_heads, self.rotary = config.num_key_value_heads, config.rotary
        self.axes = parts.axes
        self.implementation: Implementation = None
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = parts.linear(config.hidden_size, query_size, config.qkv_bias)
        self.k_proj = parts.linear(config.hidden_size, key_size, config.qkv_bias)
        self.v_proj = parts.linear(config.hidden_size, key_size, config.qkv_bias)
        self.o_proj = parts.linear(query_size, config.hidden_size, config.output_bias)
        self.q_norm = parts.norm(config.head_dim) if config.qk_norm else None
        self.k_norm = parts.norm(config.head_dim) if config.qk_norm else None

    def init_state(
        self, batch: int, max_length: int, dtype: np.dtype, mesh: ModelMesh | None
    ) -> KeyValues:
        """Returns this layer's part of an empty cache."""
        shape = batch, stored_key_heads(mesh, self.key_heads), max_length, self.head_dim
        # Zeros, which a weight of 0 cancels as it could not cancel NaN.
        return KeyValues(caching.zeros(shape, dtype, mesh), caching.zeros(shape, dtype, mesh))

    def __call__(
        self, x: jax.Array, layout: _Layout, state: KeyValues | None
    ) -> tuple[jax.Array, KeyValues | None]:
        def heads(projected: jax.Array) -> jax.Array:
            count = projected.shape[-1] // self.head_dim
            # A float32 adapter widens its projection's output.
            split = projected.astype(x.dtype).reshape(*x.shape[:2], count, self.head_dim)
            return keep_split(self.axes, split, "batch", "sequence", "heads")

        query, key, value = heads(self.q_proj(x)), heads(self.k_proj(x)), heads(self.v_proj(x))
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = (
            rotate(each, layout.positions, self.rotary, self.axes, self.implementation)
            for each in (query, key)
        )
        if state is None:
            output = attend(self.axes, query, key, value, starts=layout.starts, window=self.window)
        else:
            assert layout.slots is not None
            output, state = attend_with_cache(
                self.axes, query, key, value, state, layout.slots, window=self.window
            )
        output = self.o_proj(jax.lax.collapse(output, 2))
        return keep_split(self.axes, output, "batch", "sequence"), state


class DecoderLayer(nnx.Module):
    """Attention and then the MLP, each normalised before and added to the residual after."""

    def __init__(self, config: LlamaConfig, parts: _Parts) -> None:
        self.input_layernorm = parts.norm(config.hidden_size)
        self.self_attn = Attention(config, parts)
        self.post_attention_layernorm = parts.norm(config.hidden_size)
        self.mlp = parts.mlp()

    def __call__(self, x: jax.Array, layout: _Layout, state: Any = None) -> tuple[jax.Array, Any]:
        attended, state = self.self_attn(self.input_layernorm(x), layout, state)
        normed, x = add_and_normalize(self.post_attention_layernorm, attended.astype(x.dtype), x)
        return x + self.mlp(normed).astype(x.dtype), state


class Llama(nnx.Module):
    """A Llama, Mistral, Qwen2 or Qwen3 decoder. `from_pretrained` and `from_config` make one.

    Attributes:
        config: The sizes and options, under their names in config.json.
        dtype: What the model computes in, and the dtype of its hidden states.
        remat: Whether the backward pass recomputes each layer.
        axes: Which axes of a mesh split its tokens and parameters.
    """

    axes: Axes | None = None  # For a pickle that has none.

    def __init__(
        self,
        origin: Origin,
        *,
        dtype: np.dtype,
        param_dtype: np.dtype,
        remat: bool,
        axes: Axes | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        config, mesh = LlamaConfig.from_settings(origin.settings), ModelMesh.of(axes)
        normal = nnx.initializers.normal if mesh is None else initial_values.deferred_normal
        parts = _Parts(config, dtype, param_dtype, axes, normal(config.initializer_range), rngs)
        self.axes = axes
        self.origin, self.config, self.dtype, self.remat = origin, config, dtype, remat
        self.embed_tokens = parts.embed()
        self.layers = nnx.List(DecoderLayer(config, parts) for _ in range(config.num_hidden_layers))
        self.norm = parts.norm(config.hidden_size)
        self.lm_head = (
            None
            if config.tie_word_embeddings
            else parts.linear(config.hidden_size, config.vocab_size, use_bias=False)
        )
        if mesh is not None:
            initial_values.place(self, mesh, self._rules(mesh))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Completes a pickle whose layers predate their fused ops, and so lack those options."""
        super().__setstate__(state)
        config = self.config
        for layer in self.layers:
            if isinstance(layer.mlp, GatedMLP) and not hasattr(layer.mlp, "activation"):
                layer.self_attn.rotary, layer.self_attn.implementation = config.rotary, None
                mlp = layer.mlp
                mlp.features, mlp.intermediate_features = (
                    config.hidden_size,
                    config.intermediate_size,
                )
                mlp.activation, mlp.chunk_size, mlp.implementation = "silu", None, None

    @property
    def head(self) -> Head:
        """The output projection. Read it inside the loss function, so that it gets a gradient."""
        if self.lm_head is None:
            return Head.tied(self.embed_tokens.embedding[...], axes=self.axes)
        kernel, bias, _ = merged_projection(self.lm_head, "lm_head")
        return Head(kernel, None if bias is None else bias[...], axes=self.axes)

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """Returns an empty cache of `batch` rows, each with room for `max_length` real tokens."""
        batch = checks.size("batch", batch, least=0)
        max_length = checks.size("max_length", max_length)
        mesh = self._mesh()
        sizes = batch, max_length, self.dtype, mesh
        states = tuple(each.self_attn.init_state(*sizes) for each in self.layers)
        return Cache.empty(states, batch, max_length, mesh)

    @overload
    def __call__(
        self,
        tokens: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        cache: None = None,
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        tokens: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        cache: Cache,
    ) -> tuple[jax.Array, Cache]: ...

    def __call__(
        self,
        tokens: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        cache: Cache | None = None,
    ) -> jax.Array | tuple[jax.Array, Cache]:
        """Returns the final hidden states, `[..., length, hidden_size]`, and any cache's successor.

        Args:
            tokens: Ids, `[..., length]`. One outside the vocabulary is an error or, under `jit`,
                gives NaN.
            segment_ids: `[..., length]`. A run of one id is a sequence, and attends only to
                itself. 0 is padding, whose inputs are ignored and whose hidden states are 0.
            positions: `[..., length]` or `[length]`. By default each sequence counts from 0.
            embeddings: `[..., length, hidden_size]`, to use instead of looking `tokens` up.
            cache: From `init_cache` or an earlier call. Each row of `[batch, length]` tokens then
                continues the cache's row. `segment_ids` must be 1, or 0 for padding, which is
                skipped and takes no room. A token for which there is no room is an error or,
                under `jit`, gives NaN.
        """
        given = Inputs.checked(tokens, segment_ids, positions, embeddings, self.config.hidden_size)
        mesh = self._mesh(given.per_token)
        if cache is not None:
            caching.check(cache, self, given.shape)
        if mesh is None:
            hidden, cache = self._forward(given, cache)
        else:
            given.check_values(self.config.vocab_size, cache)
            dims = [(*mesh.token_dims(given.shape), ()), *caching.leaf_dims(cache, mesh)]
            hidden, cache = mesh.call(Llama._forward, self, self._rules(mesh), dims, given, cache)
        return hidden if cache is None else (hidden, cache)

    def _mesh(self, per_token: jax.Array | None = None) -> ModelMesh | None:
        return ModelMesh.for_call(self, llama_sharding.RULES, per_token)

    def _rules(self, mesh: ModelMesh) -> Rules:
        return llama_sharding.rules_on(mesh, self.config)

    def _forward(self, given: Inputs, cache: Cache | None) -> tuple[jax.Array, Cache | None]:
        ids, segments, positions, x = given.as_rows(self.axes)
        is_padding = None if segments is None else segments == 0
        if x is None:
            assert ids is not None
            x = self._look_up(ids, is_padding)
        x = _zero_padding(x, is_padding).astype(self.dtype)
        x = keep_split(self.axes, x, "batch", "sequence")
        if cache is None:
            x = self._whole_rows(x, segments, positions)
        else:
            x, cache = self._continued_rows(x, segments, positions, cache)
        return _zero_padding(self.norm(x), is_padding).reshape(*given.shape, x.shape[-1]), cache

    def _whole_rows(
        self, x: jax.Array, segment_ids: jax.Array | None, positions: jax.Array | None
    ) -> jax.Array:
        starts = None if segment_ids is None else sequence_starts(segment_ids)
        if positions is None:
            index = jnp.arange(x.shape[1])[None]
            positions = index if starts is None else index - starts
        layout = _Layout(positions, starts=starts)
        for layer in self.layers:
            x, _ = (rematerialised(layer) if self.remat else layer)(x, layout)
        return x

    def _continued_rows(
        self, x: jax.Array, segment_ids: jax.Array | None, positions: jax.Array | None, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        placement = caching.place(cache, x.shape[1], segment_ids, positions)
        layout = _Layout(placement.positions, slots=placement.slots)
        x = jnp.where(placement.is_refused[..., None], jnp.nan, x)
        states = list(cache.layers)
        for index, layer in enumerate(self.layers):
            x, states[index] = layer(x, layout, states[index])
        return x, caching.advance(cache, placement, tuple(states))

    def _look_up(self, ids: jax.Array, is_padding: jax.Array | None) -> jax.Array:
        known = inputs.known_tokens(ids, self.config.vocab_size, is_padding)
        # Left alone, a negative id would count from the end of the table.
        return jnp.where(known[..., None], embed(self.axes, self.embed_tokens, ids), jnp.nan)


def _zero_padding(x: jax.Array, is_padding: jax.Array | None) -> jax.Array:
    return x if is_padding is None else jnp.where(is_padding[..., None], 0, x)
