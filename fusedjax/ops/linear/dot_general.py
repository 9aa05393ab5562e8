"""The float8 product, in the form that Flax's layers take."""

import functools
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
        implementation: `"triton"`, `"xla"`, or `None` for the fastest that can run.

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
    operands = lhs.astype(wide), rhs.astype(wide)
    exact = functools.partial(
        jax.lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding
    )
    # This refuses what `dot_general` would, in its own words, and says how the result is split.
    result = jax.eval_shape(exact, *operands)
    options = {"axes": axes, "implementation": implementation}
    multiply = functools.partial(_as_projection, dimension_numbers, result.shape, options)
    if not any(any(jax.typeof(each).sharding.spec) for each in operands):
        y = multiply(*operands)
    elif implementation == "triton":
        y = multiply(*_with_only_tokens_split(dimension_numbers, *operands))
        y = jax.reshard(y, jax.typeof(y).sharding.spec)  # So that its cotangent is gathered too
    else:  # XLA can then leave split weights where they are.
        split = result.sharding.update(spec=jax.P(*result.sharding.spec.partitions))
        y = jax.sharding.auto_axes(multiply, out_sharding=split)(*operands)
    is_typed = result.sharding is not None and result.sharding.mesh.explicit_axes
    return (jax.reshard(y, result.sharding) if is_typed else y).astype(dtype)


def _as_projection(
    numbers: Any, shape: tuple[int, ...], options: dict[str, Any], lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Arranges the operands as `[..., inner] @ [inner, columns]`, mapped over any batch axes."""
    (left_inner, right_inner), (left_batch, right_batch) = numbers
    x = lhs.transpose(*left_batch, *_others(lhs, left_batch, left_inner), *left_inner)
    kernel = rhs.transpose(*right_batch, *right_inner, *_others(rhs, right_batch, right_inner))
    batch, inner = len(left_batch), math.prod(lhs.shape[at] for at in left_inner)
    x = x.reshape(*x.shape[: x.ndim - len(left_inner)], inner)
    kernel = kernel.reshape(*x.shape[:batch], inner, math.prod(shape[x.ndim - 1 :]))

    def multiply(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return lora_matmul(x, kernel, None, None, matmul_dtype=float8.DTYPE, **options)

    batched: Any = multiply
    for _ in range(batch):
        batched = jax.vmap(batched)
    return batched(x, kernel).reshape(shape)


def _with_only_tokens_split(numbers: Any, lhs: jax.Array, rhs: jax.Array) -> Any:
    """Gathers the rest, since a kernel takes whole weights."""
    tokens, sharding = _others(lhs, numbers[0][0], numbers[1][0]), jax.typeof(lhs).sharding
    spec = jax.P(*(each if at in tokens else None for at, each in enumerate(sharding.spec)))
    return jax.reshard((lhs, rhs), (spec, jax.P()))


def _others(array: jax.Array, *taken: Any) -> list[int]:
    return [at for at in range(array.ndim) if not any(at in each for each in taken)]
