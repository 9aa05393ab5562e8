"""Both passes of a gated MLP through the kernels, which keep its input and pre-activations."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import derivatives, varying
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops._layer import run_pass
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.linear import float8
from fusedjax.ops.linear.float8 import Layouts, Product


class Arrays(NamedTuple):
    """The arrays that get gradients. `x` is `[tokens, features]`, and the rest are weights."""

    x: Any
    gate: Any
    up: Any
    down: Any


class Options(NamedTuple):
    """What a call is compiled for."""

    choice: Choice
    gated: Gated
    is_float8: bool
    has_epilogues: bool  # Or else the activation takes a pass of its own

    def run(self, function: Any, arrays: Any) -> Any:
        """Returns `function(gpu, arrays)`. XLA supplies second derivatives, but not in float8."""
        if self.is_float8:
            return self.choice.run(function, arrays)
        return run_pass(self.choice, lambda gpu, arrays, _: function(gpu, arrays), arrays, None)


@functools.partial(jax.jit, static_argnums=0)  # One trace for all layers.
def apply(options: Options, arrays: Arrays) -> jax.Array:
    if not options.is_float8:  # The backward pass then reads the same copies of the weights.
        arrays = Arrays._make(each.astype(arrays.x.dtype) for each in arrays)
    return _apply(options, varying.alike(arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(options: Options, arrays: Arrays) -> jax.Array:
    return _run_forward(options, arrays, Arrays(False, False, False, False))[0]


def _forward_rule(options: Options, primals: Any) -> tuple[jax.Array, Any]:
    arrays, wanted = derivatives.unwrap(primals)
    y, kept = _run_forward(options, arrays, wanted)
    if options.is_float8 or not (wanted.gate or wanted.up):
        arrays = arrays._replace(x=jnp.zeros(0, arrays.x.dtype))
    return y, (arrays, kept, derivatives.pack_flags(wanted))


def _backward_rule(options: Options, residuals: Any, cotangent: Any) -> tuple[Arrays]:
    arrays, kept, flags = residuals
    backward = _backward_in_float8 if options.is_float8 else _backward
    function = functools.partial(backward, options, derivatives.unpack_flags(flags))
    return (options.run(function, (arrays, kept, derivatives.instantiate(cotangent))),)


_apply.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _run_forward(options: Options, arrays: Arrays, wanted: Arrays) -> tuple[jax.Array, Any]:
    forward = _forward_in_float8 if options.is_float8 else _forward
    return options.run(functools.partial(forward, options, wanted), arrays)


def _forward(options: Options, wanted: Arrays, gpu: Gpu | None, arrays: Arrays) -> Any:
    (x, gate, up, down), gated, keeps_halves = arrays, options.gated, any(wanted)
    if gpu is not None and options.has_epilogues:
        from fusedjax.ops.mlp import kernel

        product, halves = kernel.activate(gpu, gated, x, (gate, up), keeps_halves)
    else:
        halves = x @ gate, x @ up
        product = gated.product(gpu, halves)
    return product @ down, halves if keeps_halves else (None, None)


def _backward(options: Options, wanted: Arrays, gpu: Gpu | None, given: Any) -> Arrays:
    ((x, gate, up, down), halves, dy), gated = given, options.gated
    if gpu is None:
        found: Any = gated.product_and_gradients(halves, dy @ down.T)
    elif options.has_epilogues:
        from fusedjax.ops.mlp import kernel

        found = kernel.pull_back(gpu, gated, dy, down, halves, wanted.down)
    else:
        from fusedjax.ops.gated import kernel as plain

        found = plain.backward(gpu, halves, dy @ down.T, gated.is_gelu, wanted.down)
    product, (d_gate, d_up) = found
    factors = (x, d_gate), (x, d_up), (product, dy)
    return Arrays(
        d_gate @ gate.T + d_up @ up.T if wanted.x else None,
        *(
            left.T @ right if is_wanted else None
            for (left, right), is_wanted in zip(factors, wanted[1:], strict=True)
        ),
    )


def _forward_in_float8(options: Options, wanted: Arrays, gpu: Gpu | None, arrays: Arrays) -> Any:
    """One read of an array gives its layouts for both passes."""
    dtype = arrays.x.dtype
    keeps = wanted.x and wanted.gate, wanted.x and wanted.up, wanted.down
    (x, gate, up, down), kept = zip(
        float8.rounded_input(gpu, arrays.x, keeps=wanted.gate or wanted.up),
        *(
            float8.rounded_weights(gpu, weights.astype(dtype), keeps=is_kept)
            for weights, is_kept in zip(arrays[1:], keeps, strict=True)
        ),
        strict=True,
    )
    halves = Product.of(x, gate, dtype), Product.of(x, up, dtype)
    (product,) = float8.rounded_gated(gpu, options.gated, halves, [Layouts(rows=True)])
    return float8.product(product.rows, down, dtype), (halves, Arrays._make(kept))


def _backward_in_float8(options: Options, wanted: Arrays, gpu: Gpu | None, given: Any) -> Arrays:
    arrays, (halves, kept), dy = given
    dtype, found = dy.dtype, dict.fromkeys(Arrays._fields)

    def pull_back(cotangent: Layouts, name: str) -> Product:
        weights = getattr(kept, name), getattr(arrays, name).astype(dtype)
        return Product.of(cotangent.rows, float8.backward_weights(gpu, *weights), dtype)

    dy = float8.rounded(gpu, dy, rows=True, columns=wanted.down)
    layouts = [Layouts(False, wanted.down), *(Layouts(wanted.x, each) for each in wanted[1:3])]
    sources = *halves, pull_back(dy, "down")
    product, d_gate, d_up = float8.rounded_gated(gpu, options.gated, sources, layouts)
    if wanted.x:
        found["x"] = pull_back(d_gate, "gate").value() + pull_back(d_up, "up").value()
    lefts = {"gate": kept.x, "up": kept.x, "down": product.columns}
    for (name, left), right in zip(lefts.items(), (d_gate, d_up, dy), strict=True):
        if getattr(wanted, name):
            found[name] = float8.product(left, right.columns, getattr(arrays, name).dtype)
    return Arrays(**found)
