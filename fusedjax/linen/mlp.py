"""The gated feed-forward block in Flax Linen."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer, lecun_normal
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base.axes import Axes
from fusedjax._flax import mlp, tiling
from fusedjax._runtime.implementation import Implementation
from fusedjax.ops.mlp.api import Activation

_option = functools.partial(dataclasses.field, kw_only=True)


class GatedMLP(nn.Module):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`, with three `nn.Dense`s.

    The fields are the arguments of `fusedjax.nnx.GatedMLP`, less `rngs`.

    Examples:
        >>> layer = GatedMLP(8, 32, chunk_size=4)
        >>> sorted(layer.init(jax.random.key(0), jnp.ones((2, 5, 8)))["params"])
        ['down_proj', 'gate_proj', 'up_proj']
    """

    features: int
    intermediate_features: int
    activation: Activation = _option(default="silu")
    use_bias: bool = _option(default=False)
    dtype: DTypeLike | None = _option(default=None)
    param_dtype: DTypeLike = _option(default=jnp.float32)
    kernel_init: Initializer = _option(default=lecun_normal())
    chunk_size: int | None = _option(default=None)
    axes: Axes | None = _option(default=None)
    implementation: Implementation = _option(default=None)

    def __post_init__(self) -> None:
        mlp.check_options(self)
        super().__post_init__()

    def setup(self) -> None:
        dense = functools.partial(
            nn.Dense,
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=self.kernel_init,
        )
        self.gate_proj = dense(self.intermediate_features)
        self.up_proj = dense(self.intermediate_features)
        self.down_proj = dense(self.features, dot_general=_project_down)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps `[..., features]` to the same shape."""
        return mlp.call(self, x, _feed_forward, _scan)


def _feed_forward(layer: GatedMLP, x: jax.Array) -> jax.Array:
    if weights := _bare_weights(layer):
        cast = x.astype(layer.dtype or jnp.result_type(x, *weights))
        if (output := mlp.as_one_op(layer, cast, weights)) is not None:
            return output
    return mlp.feed_forward(layer, x)


def _bare_weights(layer: GatedMLP) -> tuple[jax.Array, ...] | None:
    """Returns the three kernels, unless the projections have more to do than multiply by them."""
    is_recorded = layer.is_mutable_collection("intermediates")
    if layer.use_bias or is_recorded or type(layer).setup is not GatedMLP.setup:
        return None
    projections = layer.gate_proj, layer.up_proj, layer.down_proj
    weights = tuple(nn.meta.unbox(each.get_variable("params", "kernel")) for each in projections)
    # `nn.Dense` is left to make a missing kernel, and to refuse a wrong one.
    shape = layer.features, layer.intermediate_features
    if [getattr(each, "shape", None) for each in weights] != [shape, shape, shape[::-1]]:
        return None
    return weights if len({each.dtype for each in weights}) == 1 else None


def _project_down(wide: jax.Array, kernel: jax.Array, *args: Any, **options: Any) -> jax.Array:
    sharding = mlp.down_sharding(wide, kernel)
    return jax.lax.dot_general(wide, kernel, *args, **options, out_sharding=sharding)


def _scan(layer: GatedMLP, chunks: jax.Array) -> jax.Array:
    if layer.is_mutable_collection("params"):
        # Made outside the loop, they get the keys that they would get without it. XLA drops this.
        mlp.feed_forward(layer, chunks[0])
    # Linen's own transforms keep each projection's path, by which interceptors add adapters.
    read_parameters = tiling.loop_weights({"params": layer.variables.get("params", {})}, chunks)

    def step(layer: GatedMLP, carry: None, chunk: jax.Array) -> tuple[None, jax.Array]:
        mapped = nn.map_variables(_feed_forward, "params", lambda _: read_parameters())
        return carry, mapped(layer, chunk)

    loop: Any = nn.scan(
        nn.remat(step, prevent_cse=tiling.needs_barrier(chunks)),
        # Recording the projections' outputs would make them whole again.
        variable_broadcast=nn.DenyList("intermediates"),
        split_rngs={True: True},
    )
    return loop(layer, None, chunks)[1]
