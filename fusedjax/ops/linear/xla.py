"""The products of projections with adapters, in plain JAX and for any leading axes."""

import functools

import jax
import jax.numpy as jnp

from fusedjax._base.dtypes import wide_dtype
from fusedjax.ops.gated.api import Gated, Pair


class Products:
    """The kernels' class of this name has the same methods."""

    def sum(self, terms: list[tuple[jax.Array, jax.Array]], is_transposed: bool) -> jax.Array:
        """Returns the sum of `left @ right`, or of `left @ right.T`."""
        first, *rest = (left @ (right.T if is_transposed else right) for left, right in terms)
        return sum(rest, first)

    def factor_gradients(
        self, wide: jax.Array, low: jax.Array, factor: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns `low.T @ wide` unrounded, and `wide @ factor.T` if there is a factor."""
        return outer(low, wide), None if factor is None else wide @ factor.T

    def gated_gradients(
        self, gated: Gated, halves: Pair, d_product: jax.Array, low: jax.Array, factor: jax.Array
    ) -> tuple[Pair, jax.Array, jax.Array | None]:
        """Returns the halves' gradients, and then the `factor_gradients` of their gated product."""
        product, gradients = gated.product_and_gradients(halves, d_product)
        return gradients, *self.factor_gradients(product, low, factor)


def outer(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left.T @ right` over all the tokens, unrounded."""
    wide = wide_dtype(left.dtype)
    product = functools.partial(jnp.einsum, "...i,...j->ij", preferred_element_type=wide)

    def widened(*arrays: jax.Array) -> jax.Array:
        """A CPU has no such product of bfloat16 in some layouts."""
        return product(*(each.astype(wide) for each in arrays))

    return jax.lax.platform_dependent(left, right, cpu=widened, default=product)
