"""A matmul for each group of rows, and the gated MLPs of a mixture of experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks, tokens, varying
from fusedjax._base.axes import Axes, among
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.implementation import Implementation, choose
from fusedjax.ops.linear import nf4
from fusedjax.ops.linear.api import checked_factors
from fusedjax.ops.linear.float8 import checked_dtype
from fusedjax.ops.linear.nf4 import NF4
from fusedjax.ops.moe import passes
from fusedjax.ops.moe.float8 import RoundedStack
from fusedjax.ops.moe.xla import ACTIVATIONS, Activation
from fusedjax.parallel._exchange import through_experts
from fusedjax.parallel._placement import Placement, typed_dims


def grouped_matmul(
    x: ArrayLike,
    kernel: ArrayLike,
    group_sizes: ArrayLike,
    *,
    matmul_dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Multiplies each run of rows by a matrix of its own, as `jax.lax.ragged_dot` does.

    Args:
        x: `[rows, in_features]`, with each group's rows together and the groups in order.
        kernel: The weights, `[groups, in_features, out_features]`.
        group_sizes: How many rows each group has, `[groups]`. Rows past them give 0. Sizes that
            are negative or add up to too many are an error or, under `jit`, give NaN. Inside
            `shard_map` they count this device's rows, and list every device's groups.
        matmul_dtype: As in `mixture_of_experts`.
        axes: How the rows and, with `experts`, the groups are split over a mesh.
        implementation: `"triton"`, `"xla"`, or `None` for the fastest that can run.

    Returns:
        `[rows, out_features]`, in the dtype of `x`.

    Examples:
        >>> kernel = jnp.array([2.0, 3.0]).reshape(2, 1, 1)
        >>> grouped_matmul(jnp.ones((4, 1)), kernel, jnp.array([1, 2])).ravel().tolist()
        [2.0, 3.0, 3.0, 0.0]
    """
    x, kernel = checks.float_array("x", x), checks.float_array("kernel", kernel)
    sizes = checks.token_ids(checks.integer_array("group_sizes", group_sizes))
    if x.ndim != 2 or kernel.ndim != 3 or kernel.shape[1] != x.shape[1] or not len(kernel):
        raise ValueError(
            "`x` must be [rows, in_features], and `kernel` [groups, in_features, out_features], "
            f"with at least one group. Received {x.shape} and {kernel.shape}. Use `jax.vmap` for "
            "more axes."
        )
    call = _Call(axes, implementation, matmul_dtype, x, kernel)
    if sizes.shape != (call.experts,):
        raise ValueError(
            f"`group_sizes` must be [groups], which is {(call.experts,)} here. Received shape "
            f"{sizes.shape}. Give an empty group a size of 0."
        )
    if any(typed_dims(sizes)):
        (sizes,) = call.placement.reshard([sizes], [()])
    # No size is so large that the sum could wrap round before it has passed the rows.
    ends = jnp.cumsum(sizes.clip(0, len(x) + 1))
    is_wrong = ((sizes < 0) | (ends > len(x))).any()
    if not isinstance(is_wrong, jax.core.Tracer) and is_wrong:
        raise ValueError(
            f"`group_sizes` must not be negative, or add up to more than the {len(x)} rows. "
            f"Received a least of {sizes.min()} and a sum of {np.asarray(sizes, np.int64).sum()}. "
            "Count each group's rows with `jnp.bincount`."
        )
    ids = (jnp.arange(len(x))[:, None] >= ends[None]).sum(1, jnp.int32, keepdims=True)
    ids = jnp.where(ids < call.experts, ids, -1)
    output = call.run(None, ids, jnp.ones(ids.shape), (kernel.astype(call.x.dtype), *[None] * 5))
    return _poisoned(output, is_wrong)


def mixture_of_experts(
    x: ArrayLike,
    gate_up: ArrayLike | NF4,
    down: ArrayLike | NF4,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    *,
    activation: Activation = "silu",
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    gate_up_lora: tuple[ArrayLike, ArrayLike] | None = None,
    down_lora: tuple[ArrayLike, ArrayLike] | None = None,
    matmul_dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns the weighted sum of the gated MLPs that each token chose. No token is dropped.

    Args:
        x: `[..., features]`.
        gate_up: Each expert's gate and then its up projection, `[experts, features, 2 * width]`.
        down: `[experts, width, features]`. Either stack may be an `NF4`, which gets no gradient.
        expert_ids: Each token's experts, `[..., k]`. An id may repeat, and a negative one is no
            expert. One past the last is an error or, under `jit`, makes its token NaN.
        expert_weights: What each choice's output is multiplied by, `[..., k]`.
        activation: `"silu"`, `"gelu"` (the tanh approximation), or `"gpt_oss"`, which is
            `gate * sigmoid(1.702 * gate) * (up + 1)` with the gate held below 7 and `up` within 7.
        gate_up_bias: `[experts, 2 * width]`.
        down_bias: `[experts, features]`.
        gate_up_lora: Two factors whose product is added to `gate_up` without ever being formed,
            `[experts, features, rank]` and `[experts, rank, 2 * width]`.
        down_lora: Likewise for `down`.
        matmul_dtype: `jnp.float8_e4m3fn` rounds both operands of each product with the weights, or
            for their gradient, to float8. The adapters' products stay in the dtype of `x`.
        axes: How the tokens and, with `experts`, the experts are split over a mesh.
        implementation: `"triton"`, `"xla"`, or `None` for the fastest that can run.

    Returns:
        The shape and dtype of `x`. A token with no expert gives 0, and is never read.

    Examples:
        >>> x, gate_up, down = jnp.ones((2, 1)), jnp.full((3, 1, 2), 20.0), jnp.ones((3, 1, 1))
        >>> ids, weights = jnp.array([[0, 2], [1, -1]]), jnp.full((2, 2), 0.5)
        >>> mixture_of_experts(x, gate_up, down, ids, weights).ravel().tolist()
        [400.0, 200.0]
    """
    x = checks.feature_array("x", x)
    checks.one_of("activation", activation, ACTIVATIONS)
    gate_up, down, bias, down_bias = _checked_experts(x, gate_up, down, gate_up_bias, down_bias)
    call = _Call(axes, implementation, matmul_dtype, x, jax.tree.leaves(gate_up)[0])
    ids = checked_ids(expert_ids, call.experts, x.shape[:-1])
    weights = checks.float_array_like("expert_weights", expert_weights, "expert_ids", ids)
    dtype, wide = call.x.dtype, wide_dtype(call.x.dtype)
    biases = (None if each is None else each.astype(wide) for each in (bias, down_bias))
    factors = (
        _factors("gate_up_lora", gate_up, gate_up_lora),
        _factors("down_lora", down, down_lora),
    )
    first, second = (
        each if isinstance(each, RoundedStack) else nf4.cast(each, dtype)
        for each in (gate_up, down)
    )
    arrays = first, next(biases), second, *factors, next(biases)
    output = call.run(activation, ids, jnp.where(ids < 0, 0, weights).astype(wide), arrays)
    return _poisoned(output, (ids >= call.experts).any(-1, keepdims=True))


def checked_ids(value: Any, experts: int, shape: tuple[int, ...]) -> jax.Array:
    """Returns int32 `expert_ids` for tokens of this shape. Outside `jit`, checks their values."""
    ids = checks.token_ids(checks.integer_array("expert_ids", value))
    if not ids.ndim or ids.shape[:-1] != shape:
        raise ValueError(
            f"`expert_ids` must be [..., k], with the tokens' axes, {shape}. Received shape "
            f"{ids.shape}. For one expert a token, pass `expert_ids[..., None]`."
        )
    most = ids.max(initial=0)
    if not isinstance(most, jax.core.Tracer) and most >= experts:
        raise ValueError(
            f"`expert_ids` must be below the number of experts, {experts}. Received {most}. Use a "
            "negative id for no expert."
        )
    return ids


class _Call:
    """Which implementation a call takes, and how its tokens and its experts lie on a mesh."""

    def __init__(
        self,
        axes: Axes | None,
        implementation: Implementation,
        matmul_dtype: Any,
        x: jax.Array,
        stack: jax.Array,
    ) -> None:
        self.is_float8 = checked_dtype(matmul_dtype) is not None
        self.x = x.astype(jnp.float64) if stack.dtype == jnp.float64 else x
        self.choice = choose(implementation, self.x.dtype)
        self.placement = placement = Placement.of(axes, [x, stack])
        self.names = placement.split(
            "the experts", typed_dims(stack)[0], placement.role("experts"), stack
        )
        placement.check_divides("The experts", len(stack), self.names, "Split them fewer ways.")
        self.experts = len(stack) * jax.lax.axis_size(among(self.names, varying.axes_of(stack)))
        shape = x.shape[:-1]
        wanted = placement.read([x], placement.token_roles(len(shape))[: len(shape)])
        # An axis that does not divide stays whole, which is what lets a model decode.
        pairs = zip(shape, wanted, strict=True)
        dims = tuple(() if size % placement.devices(names) else names for size, names in pairs)
        unknown = placement.guess("the experts' tokens are split along them all")
        self.dims = placement.spread(shape, dims, unknown)

    def run(self, activation: Any, ids: jax.Array, weights: jax.Array, arrays: Any) -> jax.Array:
        """`arrays` has the last fields of `passes.Arrays`, and then any bias to add to them."""
        x, placement, dims = self.x, self.placement, self.dims
        features = x.shape[-1] if activation else arrays[0].shape[-1]
        if not ids.size:
            return jnp.zeros_like(x, shape=(*x.shape[:-1], features))

        def local(x: jax.Array, ids: jax.Array, weights: jax.Array, arrays: Any) -> jax.Array:
            rows, ids, weights = (tokens.as_rows(each, x.ndim - 1) for each in (x, ids, weights))
            options = passes.Options(self.choice, activation, self.is_float8)
            experts = functools.partial(_experts, options)
            output = through_experts(experts, self.names, rows, ids, weights, arrays)
            return output.reshape(*x.shape[:-1], features)

        given: list[Any] = [x, ids, weights, arrays]
        typed = [typed_dims(each) for each in jax.tree.leaves(given)]
        placement.check_reach("a mixture of experts", dims, (self.names,), *typed)
        if not placement.opens(dims, (self.names,), *typed):
            return local(*given)
        # Along its other axes each device gathers the experts, as FSDP does any weights.
        splits = [dims, dims, dims, (self.names,)]
        return placement.map(local, given, splits, placement.spec(dims))


def _experts(options: passes.Options, x: Any, ids: Any, weights: Any, arrays: Any) -> jax.Array:
    *arrays, bias = arrays
    if all(arrays[0].shape):
        output = passes.apply(options, x, ids, weights, arrays)
    else:
        output = jnp.zeros_like(x, shape=(len(x), arrays[2 if options.activation else 0].shape[-1]))
    if bias is None:
        return output
    shares = (jax.nn.one_hot(ids, len(bias), dtype=weights.dtype) * weights[..., None]).sum(1)
    # The mask keeps the gradient of a token with no expert, which may be NaN, from the bias.
    added = tokens.keep((ids >= 0).any(1), jnp.matmul(shares, bias, precision="highest"))
    return (output + added).astype(x.dtype)


def _poisoned(output: jax.Array, is_wrong: jax.Array) -> jax.Array:
    """Adds NaN. A select would keep a mask as large as the output for the backward pass."""
    return output + jnp.where(is_wrong, jnp.nan, 0).astype(output.dtype)


def _factors(name: str, stack: Any, pair: Any) -> tuple[jax.Array, jax.Array] | None:
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"`{name}` must be a pair of factors. Received {checks.describe(pair)}. Pass "
            "`(lora_a, lora_b)`, with any scale multiplied into one of them."
        )
    first, second = (checks.float_array(name, each) for each in pair)
    return checked_factors(stack.shape, first, second, 1.0)


def _checked_experts(x: jax.Array, gate_up: Any, down: Any, *biases: Any) -> tuple[Any, ...]:
    gate_up, down = (
        each if isinstance(each, RoundedStack) else nf4.checked(name, each)
        for name, each in (("gate_up", gate_up), ("down", down))
    )
    (experts, width), features = (*down.shape, 0, 0)[:2], x.shape[-1]
    wanted = (experts, features, 2 * width), (experts, width, features)
    if not experts or (gate_up.shape, down.shape) != wanted:
        raise ValueError(
            "`gate_up` must be [experts, features, 2 * width] and `down` [experts, width, "
            f"features], with at least one expert and the {features} features of `x`. Received "
            f"{gate_up.shape} and {down.shape}. transformers' tensors need `.mT`."
        )
    found: list[Any] = []
    shapes = {"gate_up_bias": (experts, 2 * width), "down_bias": (experts, features)}
    for (name, shape), bias in zip(shapes.items(), biases, strict=True):
        found.append(None if bias is None else checks.float_array(name, bias))
        if bias is not None and found[-1].shape != shape:
            raise ValueError(
                f"`{name}` must have a row for each expert, {shape}. Received shape "
                f"{found[-1].shape}. Give each expert its own."
            )
    return gate_up, down, *found
