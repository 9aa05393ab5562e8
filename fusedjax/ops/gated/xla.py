"""GELU's tanh approximation, in a form that both implementations share."""

import math

import jax
import jax.numpy as jnp

# (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative inputs.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# The sigmoid is exactly 0 or 1 from here on. Much further, the cubic's slope would overflow.
GELU_SATURATION = 30.0


def gelu(x: jax.Array) -> jax.Array:
    """Returns `jax.nn.gelu(x, approximate=True)`."""
    # The derivative of `jnp.clip` would spend time on ties.
    bounded = jnp.where(jnp.abs(x) < GELU_SATURATION, x, jnp.sign(x) * GELU_SATURATION)
    return x * jax.nn.sigmoid(bounded * (GELU_LINEAR + GELU_CUBIC * bounded * bounded))
