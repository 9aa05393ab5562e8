"""Stochastic rounding: up or down, with the odds that make the mean exact."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MANTISSA_BITS = 23


def to_bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def leading_bits(x: jax.Array, mantissa_bits: int, noise: jax.Array) -> jax.Array:
    """Returns the sign, the exponent and a shorter mantissa of a finite float32, as one integer."""
    dropped = MANTISSA_BITS - mantissa_bits
    # The noise carries into the kept bits as often as the dropped ones are large.
    return (to_bits(x) + (noise >> (32 - dropped))) >> dropped


def from_leading_bits(bits: jax.Array, mantissa_bits: int) -> jax.Array:
    return from_bits(bits << (MANTISSA_BITS - mantissa_bits))


def round_to(dtype: DTypeLike, x: jax.Array, noise: jax.Array) -> jax.Array:
    """Returns a float32 that bfloat16 or float16 holds exactly, and whose mean is `x`."""
    info = jnp.finfo(dtype)

    def shorten(x: jax.Array) -> jax.Array:
        return from_leading_bits(leading_bits(x, info.nmant, noise), info.nmant)

    if dtype == jnp.float16:
        # Its subnormal numbers are spaced as the least normal ones are, so they round among those.
        least = float(info.tiny)
        lift = jnp.where(jnp.abs(x) < least, jnp.copysign(least, x), 0)
        rounded = shorten(x + lift) - lift
    else:
        rounded = shorten(x)
    # A GPU's NaN has every bit of its mantissa set, and the carry would turn it into -0.
    return jnp.where(jnp.isnan(x), x, rounded)
