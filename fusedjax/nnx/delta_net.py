"""Gated DeltaNet in Flax NNX. Its parts have the names that they have in transformers' Qwen3.5."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer, lecun_normal
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import axes as named
from fusedjax._base import checks, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.dtypes import wide_dtype
from fusedjax._flax import mlp
from fusedjax._flax.activations import check_input
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.nnx.linear import project
from fusedjax.ops.causal_conv.api import causal_conv1d
from fusedjax.ops.delta_rule.api import gated_delta_rule
from fusedjax.ops.packing.api import Packing, checked_trees
from fusedjax.ops.row_norm.api import gated_rms_norm

_LECUN_NORMAL = lecun_normal()


class DeltaState(NamedTuple):
    """The states of `causal_conv1d` and of `gated_delta_rule`."""

    conv: jax.Array
    recurrent: jax.Array


class GatedDeltaNet(nnx.Module):
    """Linear attention, as in three of every four layers of Qwen3.5.

    Queries, keys and values go through a short convolution and then `gated_delta_rule`. Each head's
    output is normalised and gated. The projections are plain `nnx.Linear`s, so LoRA works.

    Args:
        features: The size of the last axis, of both the input and the output.
        num_key_heads: How many heads the queries and keys have.
        num_value_heads: A multiple of that, which is by default the same.
        key_dim: The features of a query or key head.
        value_dim: Those of a value head.
        kernel_size: The width of the convolution.
        epsilon: That of the output's norm.
        dtype: As in `nnx.Linear`, for all the projections.
        param_dtype: Likewise.
        kernel_init: Likewise, and for the convolution.
        axes: How the tokens and heads are split over a mesh, if the arrays' types do not say.
        implementation: That of the three ops: `"triton"`, `"xla"`, or `None` for their defaults.
        rngs: For the parameters.

    Examples:
        >>> layer = GatedDeltaNet(8, num_key_heads=2, key_dim=4, value_dim=4, rngs=nnx.Rngs(0))
        >>> output, state = layer(jnp.ones((2, 5, 8)), state=layer.init_state(2))
        >>> output.shape
        (2, 5, 8)
    """

    def __init__(
        self,
        features: int,
        *,
        num_key_heads: int,
        num_value_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int = 128,
        kernel_size: int = 4,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        axes: Axes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_name(implementation)
        self.features = checks.size("features", features)
        self.num_key_heads = checks.size("num_key_heads", num_key_heads)
        heads = checks.positive_size("num_value_heads", num_value_heads) or num_key_heads
        if heads % num_key_heads:
            raise ValueError(
                f"`num_value_heads` must be a multiple of `num_key_heads`, {num_key_heads}. "
                f"Received {heads}. Neighbouring value heads share a key head."
            )
        self.num_value_heads, self.key_dim = heads, checks.size("key_dim", key_dim)
        self.value_dim = checks.size("value_dim", value_dim)
        epsilon = checks.static_number("epsilon", epsilon, is_positive=True)
        self.dtype, self.axes, self.implementation = dtype, named.check(axes), implementation

        shared: dict[str, Any] = {"use_bias": False, "kernel_init": kernel_init, "rngs": rngs}
        shared |= {"dtype": dtype, "param_dtype": param_dtype}
        linear: Callable[[int, int], nnx.Linear] = functools.partial(nnx.Linear, **shared)
        channels = 2 * num_key_heads * key_dim + heads * value_dim
        self.in_proj_qkv = linear(features, channels)
        self.in_proj_z = linear(features, heads * value_dim)
        self.in_proj_b, self.in_proj_a = linear(features, heads), linear(features, heads)
        # These two hold their parameters, and the fused ops do their work.
        width = (checks.size("kernel_size", kernel_size),)
        self.conv1d = nnx.Conv(
            channels, channels, width, padding="CAUSAL", feature_group_count=channels, **shared
        )
        self.norm = nnx.RMSNorm(value_dim, epsilon=epsilon, param_dtype=param_dtype, rngs=rngs)
        self.out_proj = linear(heads * value_dim, features)

        # As in Mamba-2, so that the heads start with memories of one to a thousand tokens.
        def uniform(low: float, high: float) -> jax.Array:
            return jax.random.uniform(rngs.params(), (heads,), minval=low, maxval=high)

        step = jnp.exp(uniform(math.log(1e-3), math.log(0.1)))
        self.A_log = nnx.Param(jnp.log(uniform(1, 16)).astype(param_dtype))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(step)).astype(param_dtype))

    def init_state(self, batch: int) -> DeltaState:
        """Returns the state of `batch` rows that have seen nothing."""
        batch = checks.size("batch", batch, least=0)
        width, _, channels = self.conv1d.kernel.shape
        dtype = jnp.dtype(self.dtype or self.conv1d.kernel.dtype)
        shape = batch, self.num_value_heads, self.key_dim, self.value_dim
        conv = jnp.zeros((batch, width - 1, channels), dtype)
        return DeltaState(conv, jnp.zeros(shape, wide_dtype(dtype)))

    @overload
    def __call__(
        self,
        x: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        state: None = None,
        packing: Packing | None = None,
    ) -> jax.Array: ...

    @overload
    def __call__(
        self, x: ArrayLike, *, segment_ids: ArrayLike | None = None, state: DeltaState
    ) -> tuple[jax.Array, DeltaState]: ...

    def __call__(
        self,
        x: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        state: DeltaState | None = None,
        packing: Packing | None = None,
    ) -> jax.Array | tuple[jax.Array, DeltaState]:
        """Maps `[..., length, features]` to the same shape, and returns any state's successor.

        Args:
            x: The input.
            segment_ids: `[..., length]`. A run of one id is a sequence. 0 is padding, and gives 0.
            state: From `init_state` or an earlier call. Each row's first sequence continues it.
            packing: From `pack`, in place of those two.
        """
        x = mlp.keep_tokens_split(self, check_input(x, self.features))
        segment_ids = checks.segment_ids(segment_ids, x.shape[:-1])
        trees = checked_trees(packing, x.shape[:-1], segment_ids=segment_ids, state=state)
        # The ops never read padding, but the projections' gradients would.
        if segment_ids is not None:
            x = tokens.keep(segment_ids != 0, x)
        elif trees is not None:
            x = tokens.keep(trees.is_real, x)
        if state is not None:
            checks.instance("state", state, DeltaState, "from `init_state` or an earlier call")
        conv, recurrent = state or (None, None)
        options: dict[str, Any] = {"axes": self.axes, "implementation": self.implementation}

        *wide, a, b = project(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b)
        # A float32 adapter widens its projection's output.
        mixed, gate = (each.astype(self.dtype or each.dtype) for each in wide)
        mixed, conv = causal_conv1d(
            mixed,
            self.conv1d.kernel[...],
            activation="silu",
            segment_ids=segment_ids,
            state=conv,
            packing=packing,
            **options,
        )
        keys = self.num_key_heads * self.key_dim
        query, key, value = jnp.split(mixed, (keys, 2 * keys), axis=-1)
        output, recurrent = gated_delta_rule(
            _heads(query, self.key_dim),
            _heads(key, self.key_dim),
            _heads(value, self.value_dim),
            *self._gates(a, b),
            segment_ids=segment_ids,
            state=recurrent,
            packing=packing,
            **options,
        )
        gate = _heads(gate, self.value_dim)
        assert self.norm.scale is not None
        scale, epsilon = self.norm.scale[...], self.norm.epsilon
        output = gated_rms_norm(output, gate, scale, epsilon=epsilon, dtype=gate.dtype, **options)
        output = mlp.keep_tokens_split(self, self.out_proj(jax.lax.collapse(output, -2)))
        return output if state is None else (output, DeltaState(conv, recurrent))

    def _gates(self, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns `log_decay` and `beta`. In float16 the decay's rate could overflow."""
        wide = wide_dtype(a.dtype)
        rate, bias = (
            jax.lax.broadcast_to_rank(each[...].astype(wide), a.ndim)
            for each in (self.A_log, self.dt_bias)
        )
        log_decay = -jnp.exp(rate) * jax.nn.softplus(a.astype(wide) + bias)
        return log_decay, jax.nn.sigmoid(b.astype(wide))


def _heads(x: jax.Array, head_dim: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // head_dim, head_dim)
