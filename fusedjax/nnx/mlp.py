"""The gated feed-forward block in Flax NNX."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer, lecun_normal
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base.axes import Axes
from fusedjax._flax import mlp, tiling
from fusedjax._runtime.implementation import Implementation
from fusedjax.nnx.linear import bare_operands, project, project_gated
from fusedjax.ops.mlp.api import Activation

_LECUN_NORMAL = lecun_normal()


class GatedMLP(nnx.Module):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`.

    The three projections are plain `nnx.Linear`s, and may be wrapped or replaced, as LoRA does.

    Args:
        features: The size of the last axis, of both the input and the output.
        intermediate_features: The size between the projections.
        activation: `"silu"` for SwiGLU, or `"gelu"` for GeGLU with the tanh approximation.
        use_bias: As in `nnx.Linear`, for all three projections.
        dtype: Likewise.
        param_dtype: Likewise.
        kernel_init: Likewise.
        chunk_size: If given, both passes take at most this many tokens at a time, and the
            backward pass recomputes their intermediate values. It changes nothing but rounding.
        axes: How the tokens, and with `heads` the wide axis, are split over a mesh, if the arrays'
            types do not say. The parameters stay wherever you put them.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one.
        rngs: For the parameters.

    Examples:
        >>> GatedMLP(8, 32, chunk_size=4, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 8))).shape
        (2, 5, 8)
    """

    def __init__(
        self,
        features: int,
        intermediate_features: int,
        *,
        activation: Activation = "silu",
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        chunk_size: int | None = None,
        axes: Axes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.intermediate_features = features, intermediate_features
        self.activation, self.chunk_size = activation, chunk_size
        self.axes, self.implementation = axes, implementation
        mlp.check_options(self)
        linear = functools.partial(
            nnx.Linear,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            rngs=rngs,
        )
        self.gate_proj = linear(features, intermediate_features)
        self.up_proj = linear(features, intermediate_features)
        self.down_proj = linear(intermediate_features, features)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps `[..., features]` to the same shape."""
        # The options are attributes, which may have been set since.
        mlp.check_options(self)
        return mlp.call(self, x, _feed_forward, GatedMLP._scan)

    def _scan(self, chunks: jax.Array) -> jax.Array:
        # `nnx.scan` and `nnx.remat` write every parameter back, which fails on a frozen model that
        # a jitted function closes over. Only random streams advance here, for an adapter's dropout.
        graph = nnx.graphdef(self)
        counts, constants = nnx.state(self, nnx.RngCount, ...)
        read_constants = tiling.loop_weights(constants, chunks)

        @functools.partial(jax.checkpoint, prevent_cse=tiling.needs_barrier(chunks))
        def step(counts: Any, chunk: jax.Array) -> tuple[Any, jax.Array]:
            before = read_constants()
            copy = nnx.merge(graph, counts, before, copy=True)
            output = _feed_forward(copy, chunk)
            counts, after = nnx.state(copy, nnx.RngCount, ...)
            _refuse_updates(jax.tree.leaves(before), jax.tree.leaves(after))
            return counts, output

        counts, outputs = jax.lax.scan(step, counts, chunks)
        nnx.update(self, counts)
        return outputs


def _feed_forward(layer: GatedMLP, x: jax.Array) -> jax.Array:
    operands = bare_operands(layer, x, layer.gate_proj, layer.up_proj, layer.down_proj)
    if operands and (output := mlp.as_one_op(layer, *operands)) is not None:
        return output
    is_module = isinstance(layer.down_proj, nnx.Module)
    sharding = mlp.down_sharding(x, nnx.state(layer.down_proj, nnx.Param) if is_module else None)
    # Passed only if need be, since a projection of the user's own may not take it.
    options = {} if sharding is None else {"out_sharding": sharding}
    return mlp.feed_forward(layer, x, project, project_gated, **options)


def _refuse_updates(before: list[jax.Array], after: list[jax.Array]) -> None:
    if len(before) != len(after) or not all(map(operator.is_, before, after)):
        raise ValueError(
            "With `chunk_size`, the projections may change no state but their random streams. "
            "Received one that sets or sows a variable, which would see only a chunk of the "
            "tokens. Set `chunk_size` to None."
        )
