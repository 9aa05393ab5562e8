"""Products of float8 operands, with a scale for each row and each column of the result."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import derivatives, varying
from fusedjax._base.rows import take
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.linear.nf4 import Weights, operands

DTYPE = jnp.dtype(jnp.float8_e4m3fn)
# A row's largest magnitude is scaled to between this and twice this. float8 stops at 448.
_PEAK = 128
_EXPONENT_BITS, _LEAST_SCALE = 0x7F800000, 2.0**-126
_SECOND_DERIVATIVE = "The gradient of a float8 product"


class Rounded(NamedTuple):
    """An operand, as `values` times `scales`. It is contracted over the axes that `scales` lacks.

    The scales are powers of two, so they round nothing. Unless a value is tiny beside its row's
    largest, it then rounds alike in each of the three products, and however a batch is split.
    """

    values: jax.Array
    scales: jax.Array

    @classmethod
    def of(cls, x: jax.Array, contracted: int = 1) -> Self:
        """Rounds `x`, whose last `contracted` axes share a scale."""
        axes = tuple(range(x.ndim - contracted, x.ndim))
        scales = scales_for(jnp.abs(x).max(axes))
        values = x.astype(jnp.float32) * jnp.expand_dims(1 / scales, axes)
        # On a card without float8, XLA would drop a rounding that the product then widens.
        return cls(jax.lax.optimization_barrier(values.astype(DTYPE)), scales)


class Product(NamedTuple):
    """A matmul's result, whose scales are left to the pass that reads it."""

    sums: jax.Array
    row_scales: jax.Array
    column_scales: jax.Array

    @classmethod
    def of(cls, left: Rounded, right: Rounded, dtype: DTypeLike) -> Self:
        """Multiplies `left @ right.T`. cuBLAS does that faster than Triton, at this precision."""
        axes = [tuple(range(each.scales.ndim, each.values.ndim)) for each in (left, right)]
        # bfloat16 has the range for an unscaled sum, and scaling that rounds nothing further.
        unscaled = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
        # At any lower precision, Hopper keeps only about 14 bits of a running sum.
        sums = jax.lax.dot_general(left.values, right.values, (axes, ((), ())), "highest", unscaled)  # type: ignore[arg-type]
        found = cls(sums, left.scales, right.scales)
        if dtype == jnp.float16:
            return cls(found.value().astype(dtype), *map(jnp.ones_like, found[1:]))
        return found._replace(sums=sums.astype(dtype))

    def value(self) -> jax.Array:
        columns = jax.lax.broadcast_to_rank(self.column_scales, self.sums.ndim)
        return (self.sums * (self.row_scales[..., None] * columns)).astype(self.sums.dtype)


class Layouts(NamedTuple):
    """A matrix rounded by its rows, and its transpose likewise, or else whether each is wanted."""

    rows: Any = None
    columns: Any = None


def scales_for(largest: jax.Array) -> jax.Array:
    """Returns the scale of each largest magnitude. That of a NaN is infinite."""
    bits = jax.lax.bitcast_convert_type(largest.astype(jnp.float32), jnp.int32)
    power = jax.lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32)
    return jnp.maximum(power / _PEAK, _LEAST_SCALE)


def rounded(
    gpu: Gpu | None,
    x: jax.Array,
    *,
    rows: bool = False,
    columns: bool = False,
    picks: jax.Array | None = None,
) -> Layouts:
    """Returns the layouts that are asked for, of `x` or else of `take(x, picks)`."""
    x = derivatives.refuse_gradient(_SECOND_DERIVATIVE, x)
    if gpu is None:
        return _in_xla(x if picks is None else take(x, picks), Layouts(rows, columns))
    from fusedjax.ops.linear import kernel_rounding

    return kernel_rounding.rounded(gpu, x, Layouts(rows, columns), picks)


def rounded_input(gpu: Gpu | None, x: jax.Array, *, keeps: bool) -> tuple[Rounded, Rounded]:
    """Returns `x` for the forward pass, and as a residual for the weights' gradient."""
    rows, columns = rounded(gpu, x, rows=True, columns=keeps)
    return rows, _as_residual(columns)


def rounded_weights(gpu: Gpu | None, weights: jax.Array, *, keeps: bool) -> tuple[Rounded, Rounded]:
    """Returns them for the forward pass, and as a residual for `backward_weights`."""
    rows, columns = rounded(gpu, weights, rows=keeps, columns=True)
    return columns, _as_residual(rows)


def backward_weights(gpu: Gpu | None, residual: Rounded, weights: jax.Array) -> Rounded:
    """Frozen weights keep no residual, and so are rounded again."""
    return residual if residual.values.size else rounded(gpu, weights, rows=True).rows


def _as_residual(layout: Rounded | None) -> Rounded:
    """Residuals must have one structure, whichever gradients are wanted."""
    return layout or Rounded(jnp.zeros(0, DTYPE), jnp.zeros(0))


def rounded_stack(gpu: Gpu | None, stack: jax.Array, *, by_rows: bool) -> Rounded:
    """Returns one layout of each matrix, with scales of its own."""
    one = functools.partial(rounded, gpu, rows=by_rows, columns=not by_rows)
    # The kernels take a whole stack, where `vmap` would launch them for each matrix.
    found = (jax.vmap(one) if gpu is None else one)(stack)
    return found.rows if by_rows else found.columns


def rounded_gated(
    gpu: Gpu | None, gated: Gated, sources: Sequence[Product], wanted: list[Layouts]
) -> list[Layouts]:
    """Returns the layouts of the gated product of the first two sources, which is never stored.

    A third source is that product's gradient. The gradients of the first two then follow.
    """
    sources = derivatives.refuse_gradient(_SECOND_DERIVATIVE, sources)
    if gpu is not None:
        from fusedjax.ops.linear import kernel_rounding

        return kernel_rounding.rounded_gated(gpu, gated, sources, wanted)
    gate, up, *d_product = (each.value() for each in sources)
    if d_product:
        matrices = jax.tree.leaves(gated.product_and_gradients((gate, up), *d_product))
    else:
        matrices = [gated.formula((gate, up), None)]
    return [*map(_in_xla, matrices, wanted)]


def _in_xla(x: jax.Array, wanted: Layouts) -> Layouts:
    transposed = Rounded.of(jnp.moveaxis(x, -1, 0), x.ndim - 1) if wanted.columns else None
    return Layouts(Rounded.of(x) if wanted.rows else None, transposed)


def checked_dtype(matmul_dtype: Any) -> Any:
    """Returns `DTYPE` or `None`."""
    if matmul_dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.dtype(matmul_dtype) == DTYPE:
            return DTYPE
    raise ValueError(
        f"`matmul_dtype` must be jnp.float8_e4m3fn or None. Received {matmul_dtype!r}. For 16 or "
        "32 bits, leave it out and set the activations' dtype."
    )


def product(left: Rounded, right: Rounded, dtype: DTypeLike) -> jax.Array:
    """Returns `left @ right.T`."""
    return Product.of(left, right, dtype).value()


@functools.partial(jax.jit, static_argnums=0)  # One trace for all layers.
def apply(choice: Choice, x: jax.Array, kernel: Weights) -> jax.Array:
    """Returns `x @ kernel`. The products of the backward pass are in float8 too."""
    return _apply(choice, *varying.alike((x, kernel)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(choice: Choice, x: jax.Array, kernel: Weights) -> jax.Array:
    return choice.run(functools.partial(_forward, (False, False)), x, kernel)[0]


def _forward_rule(choice: Choice, *primals: Any) -> tuple[jax.Array, Any]:
    (x, kernel), (wants_x, wants_kernel) = derivatives.unwrap(primals)
    wanted = wants_x, wants_kernel is True
    y, kept = choice.run(functools.partial(_forward, wanted), x, kernel)
    return y, (*kept, kernel, derivatives.pack_flags(wanted))


def _backward_rule(choice: Choice, residuals: Any, cotangent: Any) -> tuple[Any, Any]:
    *arrays, flags = residuals
    backward = functools.partial(_backward, derivatives.unpack_flags(flags))
    return choice.run(backward, *arrays, derivatives.instantiate(cotangent))


_apply.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _forward(wanted: Any, gpu: Gpu | None, x: jax.Array, kernel: Weights) -> tuple[jax.Array, Any]:
    x, weights = operands(x, kernel)
    left, by_feature = rounded_input(gpu, x, keeps=wanted[1])
    right, by_row = rounded_weights(gpu, weights, keeps=all(wanted))
    return product(left, right, x.dtype), (by_feature, by_row)


def _backward(
    wanted: Any, gpu: Gpu | None, x: Rounded, by_row: Rounded, kernel: Any, dy: jax.Array
) -> tuple[Any, Any]:
    (dy, weights), d_x, d_kernel = operands(dy, kernel), None, None
    by_token, by_feature = rounded(gpu, dy, rows=wanted[0], columns=wanted[1])
    if by_token is not None:
        d_x = product(by_token, backward_weights(gpu, by_row, weights), dy.dtype)
    if by_feature is not None:
        d_kernel = product(x, by_feature, kernel.dtype)
    return d_x, d_kernel
