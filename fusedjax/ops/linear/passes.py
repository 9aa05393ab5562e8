"""Both passes of projections that share an input, written once for either implementation."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import derivatives, varying
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.linear import few_rows, xla
from fusedjax.ops.linear.nf4 import Weights, cast, operands

# Up to this rank, the time of an adapter's own products goes on reading the tokens.
MOST_RANK = 64


class Arrays(NamedTuple):
    """The arrays that get gradients.

    Attributes:
        x: `[..., features]`, with one leading axis for the kernels.
        dropped: What the adapters read, if that is not `x`.
        kernels: Each projection's weights.
        lora_a: All the adapters' first factors, side by side.
        lora_b: Each projection's second factor, or `None`.
    """

    x: jax.Array
    dropped: jax.Array | None
    kernels: tuple[Weights, ...]
    lora_a: jax.Array | None
    lora_b: tuple[jax.Array | None, ...]

    @property
    def adapters_input(self) -> jax.Array:
        return self.x if self.dropped is None else self.dropped

    def split(self, low: Any) -> list[Any]:
        """Cuts a last axis of ranks into each projection's part."""
        if low is None:
            return [None] * len(self.kernels)
        ranks = (0 if each is None else len(each) for each in self.lora_b)
        return jnp.split(low, [*itertools.accumulate(ranks)][:-1], axis=-1)


@functools.partial(jax.jit, static_argnums=0)  # One trace for all layers.
def apply(choice: Choice, arrays: Arrays) -> list[jax.Array]:
    return _apply(choice, varying.alike(arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(choice: Choice, arrays: Arrays) -> list[jax.Array]:
    return choice.run(forward, arrays)[0]


def _forward_rule(choice: Choice, primals: Any) -> tuple[Any, Any]:
    arrays, wanted = derivatives.unwrap(primals)
    outputs, low = choice.run(forward, arrays)
    reads_x = any(jax.tree.leaves(wanted.kernels)) or (wanted.lora_a and arrays.dropped is None)
    kept = arrays if reads_x else arrays._replace(x=jnp.zeros(0, arrays.x.dtype))
    return outputs, (kept, low, derivatives.pack_flags(wanted))


def _backward_rule(choice: Choice, residuals: Any, cotangents: Any) -> tuple[Arrays]:
    arrays, low, flags = residuals
    backward = functools.partial(_backward, derivatives.unpack_flags(flags))
    return (choice.run(backward, arrays, low, [*map(derivatives.instantiate, cotangents)]),)


_apply.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def forward(gpu: Gpu | None, arrays: Arrays) -> tuple[list[jax.Array], jax.Array | None]:
    """Returns each projection's output, and the adapters' low-rank values."""
    x, products, low = arrays.x, products_of(gpu), None
    if arrays.lora_a is not None:
        low = products.sum([(arrays.adapters_input, arrays.lora_a.astype(x.dtype))], False)
    if gpu is not None and len(x) <= few_rows.MOST_ROWS and arrays.dropped is None:
        matrices = zip(arrays.kernels, arrays.split(arrays.lora_a), arrays.lora_b, strict=True)
        return [_of_few_rows(gpu, x, *each) for each in matrices], low
    outputs = []
    for kernel, own, lora_b in zip(arrays.kernels, arrays.split(low), arrays.lora_b, strict=True):
        terms = [] if lora_b is None else [(own, lora_b.astype(x.dtype))]
        outputs.append(products.sum([operands(x, kernel), *terms], False))
    return outputs, low


def _backward(
    wanted: Any, gpu: Gpu | None, arrays: Arrays, low: Any, cotangents: list[jax.Array]
) -> Arrays:
    x, dropped, kernels, lora_a, lora_b = arrays
    products, dtype = products_of(gpu), x.dtype
    found: dict[str, Any] = dict.fromkeys(Arrays._fields)
    found["kernels"] = tuple(
        xla.outer(x, dy).astype(kernel.dtype) if is_wanted is True else None  # type: ignore[union-attr]
        for kernel, is_wanted, dy in zip(kernels, wanted.kernels, cotangents, strict=True)
    )
    terms, d_lora_b, d_lows = [], [], []
    for dy, own, factor in zip(cotangents, arrays.split(low), lora_b, strict=True):
        d_factor = None
        if factor is not None:
            d_factor, d_low = products.factor_gradients(dy, own, factor.astype(dtype))
            d_factor = d_factor.astype(factor.dtype)
            d_lows.append(d_low)
        d_lora_b.append(d_factor)
    found["lora_b"] = tuple(d_lora_b)
    if lora_a is not None:
        d_low = jnp.concatenate(d_lows, axis=-1)
        terms = [(d_low, lora_a.astype(dtype))]
        if wanted.lora_a:
            d_factor, _ = products.factor_gradients(arrays.adapters_input, d_low, None)
            found["lora_a"] = d_factor.T.astype(lora_a.dtype)
        if dropped is not None:
            found["dropped"], terms = products.sum(terms, True) if wanted.dropped else None, []
    if wanted.x:
        found["x"] = products.sum([*map(operands, cotangents, kernels), *terms], True)
    # XLA would put these small sums off, and keep each layer's activations until it had made them.
    early = {name: found[name] for name in ("x", "lora_a", "lora_b")}
    return Arrays(**found | jax.lax.optimization_barrier(early))


def _of_few_rows(gpu: Gpu, x: jax.Array, kernel: Any, lora_a: Any, lora_b: Any) -> jax.Array:
    from fusedjax.ops.linear import kernel_few_rows

    factors = [] if lora_b is None else [lora_a.astype(x.dtype), lora_b.astype(x.dtype)]
    arrays = few_rows.SideBySide(cast(kernel, x.dtype), *factors)
    return kernel_few_rows.project(gpu, few_rows.Parts.of_one(arrays), x, arrays)


def products_of(gpu: Gpu | None) -> Any:
    if gpu is None:
        return xla.Products()
    from fusedjax.ops.linear import kernel

    return kernel.Products(gpu)
