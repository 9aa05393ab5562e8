"""Random bits from a counter, cheap enough to compute wherever they are used."""

import jax
import jax.numpy as jnp

# Chris Wellons's "lowbias32", a bijection in which each input bit flips half of the output's
MULTIPLIERS, SHIFTS = (0x7FEB352D, 0x846CA68B), (16, 15, 16)


def mix(bits: jax.Array) -> jax.Array:
    """Returns the hash of each uint32."""
    for multiplier, shift in zip(MULTIPLIERS, SHIFTS, strict=False):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(multiplier)
    return bits ^ (bits >> SHIFTS[-1])
