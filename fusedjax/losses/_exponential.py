"""An exponential for formulas that nothing else bounds."""

import jax
import jax.numpy as jnp

# The square of its exponential, which an optimizer takes of a gradient, is finite in float32.
HIGHEST_EXPONENT = 40.0


def finite_exp(x: jax.Array) -> jax.Array:
    """Returns `exp(x)`, and its tangent above `HIGHEST_EXPONENT`.

    A cap would stay finite too, but would leave no gradient to bring `x` back.
    """
    is_high = x > HIGHEST_EXPONENT
    excess = jnp.where(is_high, x - HIGHEST_EXPONENT, 0)
    return jnp.exp(jnp.where(is_high, HIGHEST_EXPONENT, x)) * (1 + excess)
