"""A gated MLP whose activation takes no pass of its own."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._runtime.implementation import Implementation, Objection
from fusedjax.ops.gated.api import Gated, Pair
from fusedjax.ops.linear import float8
from fusedjax.ops.linear.api import ProjectionCall
from fusedjax.ops.mlp import passes

Activation = Literal["silu", "gelu"]

# A shorter matmul is held up by its epilogue for longer than a separate pass takes.
_LEAST_FEATURES = 2048
_LEAST_TOKENS = 1024
_TOO_SHORT = Objection(f"under {_LEAST_TOKENS:,} tokens make too few of the kernels' large tiles")


def gated_mlp(
    x: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: Activation = "silu",
    matmul_dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `(activation(x @ gate) * (x @ up)) @ down`.

    Only `x` and its two projections are kept for the backward pass.

    Args:
        x: `[..., features]`. The weights are cast to its dtype.
        gate: `[features, width]`.
        up: The same shape.
        down: `[width, features]`.
        activation: `"silu"`, or `"gelu"` with the tanh approximation.
        matmul_dtype: `jnp.float8_e4m3fn` to multiply as `float8_dot_general` does.
        axes: How the tokens, and with `heads` the width, are split over a mesh, if the arrays'
            types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the fastest that can run.

    Returns:
        The shape and dtype of `x`.

    Examples:
        >>> y = gated_mlp(jnp.ones((1, 2)), jnp.eye(2), 2 * jnp.eye(2), jnp.eye(2))
        >>> round(float(y[0, 0]), 3)
        1.462
    """
    x = checks.feature_array("x", x)
    weights = _checked_weights(x, gate, up, down)
    checks.one_of("activation", activation, ("silu", "gelu"))
    if any(each.dtype == jnp.float64 for each in weights):
        x = x.astype(jnp.float64)
    is_float8 = float8.checked_dtype(matmul_dtype) is not None
    objections = [_TOO_SHORT] * (is_short(x) and not is_float8)
    call = ProjectionCall(axes, implementation, x, weights, *objections)
    return run(call, x, weights, activation, is_float8)


def shapes_fit(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> bool:
    shape = x.shape[-1], *gate.shape[-1:]
    return (gate.shape, up.shape, down.shape) == (shape, shape, shape[::-1])


def is_short(x: jax.Array) -> bool:
    return math.prod(x.shape[:-1]) < _LEAST_TOKENS


def run(
    call: ProjectionCall, x: jax.Array, weights: Any, activation: Activation, is_float8: bool
) -> jax.Array:
    """As `gated_mlp`, for checked arguments and a choice that has been made."""
    has_epilogues = call.choice.is_named or x.shape[-1] >= _LEAST_FEATURES
    gated = Gated(is_gelu=activation == "gelu")
    options = passes.Options(call.choice, gated, is_float8, has_epilogues)

    def local(x: jax.Array, weights: Any) -> list[jax.Array]:
        if not x.size * weights[0].size:
            return [jnp.zeros_like(x)]
        if call.choice.gpu is None:
            return [_through_xla(options, x, *weights)]
        return [passes.apply(options, passes.Arrays(x, *weights))]

    return call.run(local, x, weights)[0]


def _through_xla(options: passes.Options, x: Any, gate: Any, up: Any, down: Any) -> jax.Array:
    def multiply(left: jax.Array, weights: jax.Array) -> jax.Array:
        if options.is_float8:
            return float8.apply(options.choice, left, weights)
        return left @ weights.astype(left.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def finish(halves: Pair, down: jax.Array) -> jax.Array:
        return multiply(options.gated.formula(halves, None), down)

    return finish((multiply(x, gate), multiply(x, up)), down)


def _checked_weights(x: jax.Array, *weights: Any) -> tuple[jax.Array, ...]:
    gate, up, down = map(checks.float_array, ("gate", "up", "down"), weights)
    if not shapes_fit(x, gate, up, down):
        raise ValueError(
            "`gate` and `up` must be [features, width] and `down` [width, features], with "
            f"`features` the last axis of `x`. Received gate {gate.shape}, up {up.shape}, down "
            f"{down.shape} and x {x.shape}. PyTorch's weights need `.T`."
        )
    return gate, up, down
