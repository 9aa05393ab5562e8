"""Products of float8 operands, with a scale for each row and each column of the result."""

import contextlib
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import derivatives, varying
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, Objection
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.linear.nf4 import Weights, operands

DTYPE = jnp.dtype(jnp.float8_e4m3fn)
UNTIMED = Objection("the float8 kernel has not been timed beside XLA's")
# A row's largest magnitude is scaled to between this and twice this. float8 stops at 448.
_PEAK = 128
_EXPONENT_BITS, _LEAST_SCALE = 0x7F800000, 2.0**-126
# On earlier cards, Triton rounds through float16 or has no float8.
_FIRST_TO_ROUND_ONCE = 90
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


class Layouts(NamedTuple):
    """A matrix rounded by its rows, and its transpose likewise, or else whether each is wanted."""

    rows: Any = None
    columns: Any = None


def scales_for(largest: jax.Array) -> jax.Array:
    """Returns the scale of each largest magnitude. That of a NaN is infinite."""
    bits = jax.lax.bitcast_convert_type(largest.astype(jnp.float32), jnp.int32)
    power = jax.lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32)
    return jnp.maximum(power / _PEAK, _LEAST_SCALE)


def rounded(gpu: Gpu | None, x: jax.Array, *, rows: bool = False, columns: bool = False) -> Layouts:
    """Returns the layouts of `x` that are asked for."""
    x = derivatives.refuse_gradient(_SECOND_DERIVATIVE, x)
    if gpu is not None and gpu.capability >= _FIRST_TO_ROUND_ONCE:
        from fusedjax.ops.linear import kernel_rounding

        return kernel_rounding.rounded(gpu, [x], [Layouts(rows, columns)])[0]
    transposed = Rounded.of(jnp.moveaxis(x, -1, 0), x.ndim - 1) if columns else None
    return Layouts(Rounded.of(x) if rows else None, transposed)


def rounded_gated(gpu: Gpu | None, gated: Gated, sources: Any, wanted: list[Layouts]) -> Any:
    """Returns the layouts of the gated product of the first two sources, which is never stored.

    A third source is that product's gradient. The gradients of the first two then follow.
    """
    sources = derivatives.refuse_gradient(_SECOND_DERIVATIVE, sources)
    if gpu is not None and gpu.capability >= _FIRST_TO_ROUND_ONCE:
        from fusedjax.ops.linear import kernel_rounding

        return kernel_rounding.rounded(gpu, sources, wanted, gated.is_gelu)
    if len(sources) == 2:
        matrices = [gated.formula(sources, None)]
    else:
        matrices = jax.tree.leaves(gated.product_and_gradients(sources[:2], sources[2]))
    return [rounded(gpu, x, **each._asdict()) for x, each in zip(matrices, wanted, strict=True)]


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


def product(gpu: Gpu | None, left: Rounded, right: Rounded, dtype: DTypeLike) -> jax.Array:
    """Returns `left @ right.T`, summed in float32."""
    if gpu is None:
        return _in_xla(left, right, dtype)
    from fusedjax.ops.linear import kernel_float8

    return kernel_float8.product(gpu, left, right, dtype)


def _in_xla(left: Rounded, right: Rounded, dtype: DTypeLike) -> jax.Array:
    axes = [tuple(range(each.scales.ndim, each.values.ndim)) for each in (left, right)]
    # bfloat16 has the range for an unscaled sum, and scaling that rounds nothing further.
    unscaled = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    # At any lower precision, Hopper keeps only about 14 bits of a running sum.
    sums = jax.lax.dot_general(left.values, right.values, (axes, ((), ())), "highest", unscaled)  # type: ignore[arg-type]
    columns = jax.lax.broadcast_to_rank(right.scales, sums.ndim)
    return (sums * (left.scales[..., None] * columns)).astype(dtype)


@functools.partial(jax.jit, static_argnums=0)  # One trace for all layers.
def apply(choice: Choice, x: jax.Array, kernel: Weights) -> jax.Array:
    """Returns `x @ kernel`. The products of the backward pass are in float8 too."""
    return _apply(choice, *varying.alike((x, kernel)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(choice: Choice, x: jax.Array, kernel: Weights) -> jax.Array:
    return choice.run(_forward, x, kernel)


def _forward_rule(choice: Choice, *primals: Any) -> tuple[jax.Array, Any]:
    (x, kernel), wanted = derivatives.unwrap(primals)
    kept = x if wanted[1] is True else jnp.zeros(0, x.dtype)
    return choice.run(_forward, x, kernel), (kept, kernel, derivatives.pack_flags(wanted))


def _backward_rule(choice: Choice, residuals: Any, cotangent: Any) -> tuple[Any, Any]:
    x, kernel, flags = residuals
    backward = functools.partial(_backward, derivatives.unpack_flags(flags))
    return choice.run(backward, x, kernel, derivatives.instantiate(cotangent))


_apply.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _forward(gpu: Gpu | None, x: jax.Array, kernel: Weights) -> jax.Array:
    x, weights = operands(x, kernel)
    left, right = rounded(gpu, x, rows=True).rows, rounded(gpu, weights, columns=True).columns
    return product(gpu, left, right, x.dtype)


def _backward(
    wanted: Any, gpu: Gpu | None, x: jax.Array, kernel: Any, dy: jax.Array
) -> tuple[Any, Any]:
    (dy, weights), d_x, d_kernel = operands(dy, kernel), None, None
    by_token, by_feature = rounded(gpu, dy, rows=wanted[0], columns=wanted[1] is True)
    if by_token is not None:
        d_x = product(gpu, by_token, rounded(gpu, weights, rows=True).rows, dy.dtype)
    if by_feature is not None:
        d_kernel = product(gpu, rounded(gpu, x, columns=True).columns, by_feature, kernel.dtype)
    return d_x, d_kernel
