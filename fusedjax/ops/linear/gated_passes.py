"""Both passes of an MLP's last projection with an adapter, which reads `activation(gate) * up`.

Only the adapter's gradient needs that product again. So it is not kept, and the pass that finds the
gradients of `gate` and `up` makes it afresh. A rematerialised layer then never recomputes it.
"""

import functools
from typing import Any, NamedTuple

import jax

from fusedjax._base import derivatives, varying
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.linear import passes, xla
from fusedjax.ops.linear.nf4 import Weights, operands


class Arrays(NamedTuple):
    """The arrays that get gradients. `gate` and `up` are `[tokens, width]`, of one dtype."""

    gate: jax.Array
    up: jax.Array
    kernel: Weights
    lora_a: jax.Array
    lora_b: jax.Array


@functools.partial(jax.jit, static_argnums=(0, 1))  # One trace for all layers.
def apply(choice: Choice, gated: Gated, arrays: Arrays) -> jax.Array:
    return _apply(choice, gated, varying.alike(arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(choice: Choice, gated: Gated, arrays: Arrays) -> jax.Array:
    return choice.run(functools.partial(_forward, gated), arrays)


def _forward_rule(choice: Choice, gated: Gated, primals: Any) -> tuple[jax.Array, Any]:
    arrays, wanted = derivatives.unwrap(primals)
    output = choice.run(functools.partial(_forward, gated), arrays)
    return output, (arrays, derivatives.pack_flags(wanted.kernel))


def _backward_rule(choice: Choice, gated: Gated, residuals: Any, cotangent: Any) -> tuple[Arrays]:
    arrays, flags = residuals
    backward = functools.partial(_backward, gated, derivatives.unpack_flags(flags) is True)
    return (choice.run(backward, arrays, derivatives.instantiate(cotangent)),)


_apply.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _forward(gated: Gated, gpu: Gpu | None, arrays: Arrays) -> jax.Array:
    gate, up, kernel, lora_a, lora_b = arrays
    product = gated.product(gpu, (gate, up))
    return passes.forward(gpu, passes.Arrays(product, None, (kernel,), lora_a, (lora_b,)))[0][0]


def _backward(
    gated: Gated, trains_kernel: bool, gpu: Gpu | None, arrays: Arrays, dy: jax.Array
) -> Arrays:
    gate, up, kernel, lora_a, lora_b = arrays
    products, first, d_kernel = passes.products_of(gpu), lora_a.astype(dy.dtype), None
    if trains_kernel:
        d_kernel = xla.outer(gated.product(gpu, (gate, up)), dy).astype(kernel.dtype)  # type: ignore[union-attr]
    d_low = products.sum([(dy, lora_b.astype(dy.dtype))], True)
    d_product = products.sum([operands(dy, kernel), (d_low, first)], True)
    halves, d_first, low = products.gated_gradients(gated, (gate, up), d_product, d_low, first.T)
    d_second, _ = products.factor_gradients(dy, low, None)
    factors = d_first.T.astype(lora_a.dtype), d_second.astype(lora_b.dtype)
    # XLA would put these small sums off, and keep each layer's activations until it had made them.
    halves, factors = jax.lax.optimization_barrier((halves, factors))
    return Arrays._make((*halves, d_kernel, *factors))
