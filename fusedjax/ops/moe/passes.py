"""Both passes of the two ops on one device, written once for either implementation's products."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import derivatives, rows, varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.moe import float8, xla
from fusedjax.ops.moe.route import Route
from fusedjax.ops.moe.xla import Activation


class Arrays(NamedTuple):
    """The arrays that get gradients. Without an activation, `first` is the only matrix.

    Attributes:
        x: `[tokens, features]`.
        weights: The router's, `[tokens, k]`.
        first: Each expert's first matrix.
        bias: What is added after it.
        second: Each expert's second matrix.
        first_lora: The two factors of an adapter on `first`.
        second_lora: Likewise.
    """

    x: jax.Array
    weights: jax.Array
    first: Any
    bias: jax.Array | None = None
    second: Any = None
    first_lora: Any = None
    second_lora: Any = None


class Options(NamedTuple):
    """What a call is compiled for."""

    choice: Choice
    activation: Activation | None
    is_float8: bool


@functools.partial(jax.jit, static_argnums=0)  # One trace for all layers.
def apply(options: Options, x: Any, ids: Any, weights: Any, experts: Any) -> jax.Array:
    """Takes `experts` as the last fields of `Arrays`."""
    return _apply(options, *varying.alike((Arrays(x, weights, *experts), ids)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(options: Options, arrays: Arrays, ids: jax.Array) -> jax.Array:
    return options.choice.run_loop(functools.partial(_forward, options, False), arrays, ids)[0]


def _forward_rule(options: Options, primals: Any, ids: Any) -> tuple[Any, Any]:
    arrays, wanted = derivatives.unwrap(primals)
    forward = functools.partial(_forward, options, True)
    output, route, between = options.choice.run_loop(forward, arrays, ids.value)
    reads_x = any(jax.tree.leaves((wanted.first, wanted.first_lora)))
    kept = arrays if reads_x else arrays._replace(x=arrays.x[:0])
    return output, (kept, route, between, derivatives.pack_flags(wanted))


def _backward_rule(options: Options, residuals: Any, cotangent: Any) -> Any:
    *kept, flags = residuals
    backward = functools.partial(_backward, options, derivatives.unpack_flags(flags))
    return options.choice.run_loop(backward, *kept, derivatives.instantiate(cotangent)), None


_apply.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _forward(
    options: Options, keeps: bool, gpu: Gpu | None, arrays: Arrays, ids: jax.Array
) -> tuple[jax.Array, Route, Any]:
    """Also returns the pre-activations, and each adapter's input times its first factor."""
    x, weights, first, bias, second, first_lora, second_lora = arrays
    choice, activation, is_float8 = options
    axes, experts = varying.axes_of(ids), first.shape[0]
    # By the choice, and not by this platform, since each platform must keep the same shapes.
    height = _tile_height(choice.gpu, x.dtype, ids.size, experts)
    height = max(height, float8.LEAST_HEIGHT) if is_float8 and choice.gpu else height
    lay_out = Route.unsorted if len(ids) == 1 and not keeps else Route.sorted
    route = varying.along(axes, lay_out(ids, experts, height))
    plain, between = _products(gpu, route), None  # Adapters never take float8.
    products = float8.Products(gpu, plain, x.dtype) if is_float8 else plain
    if activation is None:
        results = products.by_expert(x, first, gathers=True)
    else:
        scales = rows.take(weights.ravel(), route.choices)
        early = _term(plain, x, first_lora, gathers=True)
        after, before = products.up(activation, x, first, bias, scales, early, keeps=keeps)
        late = _term(plain, after, second_lora, gathers=False)
        results = products.by_expert(after, second, late, gathers=False)
        between = before, early and early[0], late and late[0]
    return varying.along(axes, (rows.add_up(results, route.slots), route, between))


def _backward(
    options: Options,
    wanted: Any,
    gpu: Gpu | None,
    arrays: Arrays,
    route: Route,
    between: Any,
    cotangent: jax.Array,
) -> Arrays:
    x, weights, first, bias, second, first_lora, second_lora = arrays
    activation, plain, early = options.activation, _products(gpu, route), None
    products = float8.Products(gpu, plain, x.dtype) if options.is_float8 else plain
    found: dict[str, Any] = dict.fromkeys(Arrays._fields)
    if activation is None:
        d_before = rows.take(cotangent, route.tokens)
    else:
        before, first_low, second_low = between
        scales = rows.take(weights.ravel(), route.choices)
        late = _term(plain, cotangent, _transposed(second_lora), gathers=True)
        remakes = any(jax.tree.leaves((wanted.second, wanted.second_lora)))
        d_before, d_scales, after = products.through_gate(
            activation, cotangent, second, before, scales, late, remakes=remakes
        )
        found["weights"] = rows.take(d_scales, route.slots)
        if wanted.second is True:
            found["second"] = products.outer(after, cotangent, gathered="right")
        if any(wanted.second_lora or ()):
            d_first = plain.outer(after, late[0], gathered=None)
            d_second = plain.outer(second_low, cotangent, gathered="right")
            found["second_lora"] = _like(second_lora, (d_first, d_second))
        early = _term(plain, d_before, _transposed(first_lora), gathers=False)
        if any(wanted.first_lora or ()):
            d_first = plain.outer(x, early[0], gathered="left")
            d_second = plain.outer(first_low, d_before, gathered=None)
            found["first_lora"] = _like(first_lora, (d_first, d_second))
    operand: Any = d_before
    if options.is_float8 and wanted.x and wanted.first is True:  # One rounding serves both.
        operand = products.rounded(d_before, rows=True, columns=True)
    if wanted.first is True:
        found["first"] = products.outer(x, operand, gathered="left")
    if bias is not None and wanted.bias:
        found["bias"] = _sum_by_expert(route, d_before)
    if wanted.x:
        d_rows = products.by_expert(operand, first, early, gathers=False, is_transposed=True)
        found["x"] = rows.add_up(d_rows, route.slots)
    return varying.along(varying.axes_of(cotangent), Arrays(**found))


def _term(products: Any, left: jax.Array, factors: Any, *, gathers: bool) -> Any:
    """Returns what an adapter adds, as its rows' low-rank values and the factor that they meet."""
    if factors is None:
        return None
    first, second = (each.astype(left.dtype) for each in factors)
    return products.by_expert(left, first, gathers=gathers), second


def _transposed(factors: Any) -> Any:
    return factors and (factors[1].mT, factors[0].mT)


def _like(factors: Any, gradients: Any) -> Any:
    return jax.tree.map(lambda each, gradient: gradient.astype(each.dtype), factors, gradients)


def _sum_by_expert(route: Route, array: jax.Array) -> jax.Array:
    tiles = jnp.where(route.choices[:, None] < 0, 0, array).reshape(
        -1, route.height, array.shape[1]
    )
    sums = tiles.sum(1, dtype=wide_dtype(array.dtype))
    # A matmul, since `segment_sum` would add with atomics.
    owners = jax.nn.one_hot(route.experts, len(route.bounds), dtype=sums.dtype, axis=0)
    return jnp.matmul(owners, sums, precision="highest")


def _products(gpu: Gpu | None, route: Route) -> Any:
    if gpu is None:
        return xla.Products(route)
    from fusedjax.ops.moe import kernel_launches

    return kernel_launches.Products(gpu, route)


def _tile_height(gpu: Gpu | None, dtype: Any, choices: int, experts: int) -> int:
    if gpu is None:
        return xla.tile_height(choices, experts)
    from fusedjax.ops.moe import kernel_launches

    return kernel_launches.tile_height(gpu, dtype, choices, experts)
