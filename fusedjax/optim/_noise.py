"""The random bits that one step rounds one array with.

They are a hash of the step, the array's number and each element's place in the whole array. So XLA
makes them in registers, there is no key to save, and a mesh draws the bits that one device does.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base.hashing import mix

# 2^32 over the golden ratio, and over the plastic ratio. The multiples of each, wrapped round,
# cover the range evenly, and never fall into step with the other's.
_STEP_TURN, _ELEMENT_TURN = 0x9E3779B9, 0xC13FA9A9


class Noise(NamedTuple):
    """Three arrays of uint32, of which the top 16 bits are uniform."""

    weight: jax.Array
    first: jax.Array
    second: jax.Array


def draw(like: jax.Array, count: jax.Array, seed: jax.Array) -> Noise:
    """Returns the noise of step `count` for an array. `seed` is that array's own, in every step."""
    phase = _counters(like, seed) * jnp.uint32(_ELEMENT_TURN)
    # The second moment changes by a small part of a rounding step, for thousands of steps. Fresh
    # draws would let it wander. These sweep the range, so it moves at even intervals. That costs a
    # slight bias: in 8 bits it decays 5% too fast, but strays a third as far from float32's.
    swept = phase + count.astype(jnp.uint32) * jnp.uint32(_STEP_TURN)
    fresh = mix(swept)
    return Noise(weight=fresh, first=fresh << 16, second=swept)


def seed_of(number: int) -> int:
    """Returns a seed that is far from those of the other arrays."""
    return (number + 1) * _STEP_TURN % 2**32


def _counters(like: jax.Array, seed: jax.Array) -> jax.Array:
    """Returns a number for each element. A reshaped range would not be split as the array is."""
    sharding = jax.typeof(like).sharding
    options = {"out_sharding": sharding} if any(sharding.spec) else {}
    places = [
        jax.lax.broadcasted_iota(jnp.uint32, like.shape, axis, **options)
        for axis in range(like.ndim)
    ]
    # XLA would give a term of one axis a kernel of its own, so this starts from a term of them all.
    counters = functools.reduce(jnp.add, [*places, seed])
    for size, place in zip(like.shape[1:], places[1:], strict=True):
        # An even factor would shift the seed's bits out.
        counters = counters * jnp.uint32(size % 2**32 | 1) + place
    return counters
