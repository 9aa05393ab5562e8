"""The float8 product, in the form that Flax's layers take."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._runtime.implementation import Implementation
from fusedjax.ops.linear import float8
from fusedjax.ops.linear.api import lora_matmul


def float8_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns `jax.lax.dot_general` of operands that are rounded to float8, in both passes.

    Each row and each column of the result has its own scale, found from the current values. So
    there is no state to keep. A product is about 4% from the exact one.

    Args:
        lhs: The activations.
        rhs: The weights.
        dimension_numbers: As in `jax.lax.dot_general`.
        precision: Ignored, since the sums are always float32.
        preferred_element_type: The result's dtype. By default the wider of the operands'.
        out_sharding: As in `jax.lax.dot_general`.
        axes: How the tokens of `lhs` are split over a mesh, if the arrays' types do not say.
        implementation: `"triton"`, `"xla"`, or `None`, which takes XLA.

    Examples:
        float8 has four significant bits, so 17 rounds to 16:

        >>> x, kernel = jnp.array([[17.0, 4.0]]), jnp.ones((2, 1))
        >>> float8_dot_general(x, kernel, (((1,), (0,)), ((), ()))).tolist()
        [[20.0]]
    """
    lhs, rhs = checks.float_array("lhs", lhs), checks.float_array("rhs", rhs)
    dtype = wide = jnp.result_type(lhs.dtype, rhs.dtype)
    if preferred_element_type is not None:
        dtype = checks.float_dtype("preferred_element_type", preferred_element_type)
        wide = jnp.promote_types(dtype, wide)
    shapes = (jax.ShapeDtypeStruct(each.shape, wide) for each in (lhs, rhs))
    # This refuses what `dot_general` would, in its own words.
    result = jax.eval_shape(lambda a, b: jax.lax.dot_general(a, b, dimension_numbers), *shapes)
    (left_inner, right_inner), (left_batch, right_batch) = dimension_numbers
    x = lhs.transpose(*left_batch, *_others(lhs, left_batch, left_inner), *left_inner)
    kernel = rhs.transpose(*right_batch, *right_inner, *_others(rhs, right_batch, right_inner))
    batch, inner = len(left_batch), math.prod(lhs.shape[at] for at in left_inner)
    x = x.reshape(*x.shape[: x.ndim - len(left_inner)], inner)
    kernel = kernel.reshape(*x.shape[:batch], inner, math.prod(result.shape[x.ndim - 1 :]))

    def multiply(x: jax.Array, kernel: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"axes": axes, "implementation": implementation}
        return lora_matmul(x, kernel, None, None, matmul_dtype=float8.DTYPE, **options)

    batched: Any = multiply
    for _ in range(batch):
        batched = jax.vmap(batched)
    y = batched(x.astype(wide), kernel).reshape(result.shape).astype(dtype)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def _others(array: jax.Array, *taken: Any) -> list[int]:
    return [at for at in range(array.ndim) if not any(at in each for each in taken)]
