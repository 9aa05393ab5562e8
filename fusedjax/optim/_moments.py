"""How Adam's two moments are stored.

In 32 and 16 bits they are two arrays of floats. In 8 bits they share one uint16:

| Bits | Hold |
|---|---|
| 15 to 6 | The second moment, as 7 bits of exponent and 3 of mantissa |
| 5 to 0 | The first over the root of the second, as a sign, 3 bits of exponent and 2 of mantissa |

That ratio is near 1 or below at any size of gradient, so neither number needs a scale. A scale for
each block would take a second pass, and let one large element round its neighbours to 0.
"""

import math

import jax
import jax.numpy as jnp

from fusedjax.optim._noise import Noise
from fusedjax.optim._rounding import from_leading_bits, leading_bits, round_to

DTYPES = {8: (jnp.uint16,), 16: (jnp.bfloat16,) * 2, 32: (jnp.float32,) * 2}

Stored = tuple[jax.Array, ...]

_SECOND_MANTISSA, _LEAST_SECOND, _MOST_SECOND = 3, 2.0**-80, 1.875 * 2.0**47
_RATIO_MANTISSA, _RATIO_LIFT, _MOST_RATIO = 2, 0.0625, 14 - 0.0625
_RATIO_BITS, _RATIO_SIGN = 6, 1 << 5


def load(stored: Stored, correction: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns both moments in float32. `correction` is the one that they were stored with."""
    if len(stored) == 2:
        return stored[0].astype(jnp.float32), stored[1].astype(jnp.float32)
    code = stored[0].astype(jnp.uint32)
    second = _decode_second(code >> _RATIO_BITS)
    return _decode_ratio(code) * jnp.sqrt(second * correction), second


def store(
    like: Stored, first: jax.Array, second: jax.Array, correction: jax.Array, noise: Noise
) -> Stored:
    """Rounds both moments to the form of `like`. `correction` takes the bias out of `second`."""
    first, second = first.astype(jnp.float32), second.astype(jnp.float32)
    if like[0].dtype == jnp.float32:
        return first, second
    if like[0].dtype == jnp.bfloat16:
        pairs = (first, noise.first), (second, noise.second)
        return tuple(round_to(jnp.bfloat16, *pair).astype(jnp.bfloat16) for pair in pairs)
    second_code = _encode_second(second, noise.second)
    # Dividing by what `load` will multiply by keeps the second's rounding out of the first.
    ratio = first * jax.lax.rsqrt(_decode_second(second_code) * correction)
    return ((second_code << _RATIO_BITS | _encode_ratio(ratio, noise.first)).astype(jnp.uint16),)


def _encode_second(second: jax.Array, noise: jax.Array) -> jax.Array:
    # No code means 0, so a tiny second moment is stored too large, which only shortens a step.
    second = _at_most(jnp.maximum(second, _LEAST_SECOND), _MOST_SECOND)
    return leading_bits(second, _SECOND_MANTISSA, noise) - _origin(_LEAST_SECOND, _SECOND_MANTISSA)


def _decode_second(code: jax.Array) -> jax.Array:
    return from_leading_bits(code + _origin(_LEAST_SECOND, _SECOND_MANTISSA), _SECOND_MANTISSA)


def _encode_ratio(ratio: jax.Array, noise: jax.Array) -> jax.Array:
    # Lifting it gives 0 a code, and spaces the codes near 0 evenly.
    lifted = _at_most(jnp.abs(ratio), _MOST_RATIO) + _RATIO_LIFT
    code = leading_bits(lifted, _RATIO_MANTISSA, noise)
    code -= _origin(_RATIO_LIFT, _RATIO_MANTISSA)
    return jnp.where(ratio < 0, code | _RATIO_SIGN, code)


def _decode_ratio(code: jax.Array) -> jax.Array:
    bits = (code & (_RATIO_SIGN - 1)) + _origin(_RATIO_LIFT, _RATIO_MANTISSA)
    size = from_leading_bits(bits, _RATIO_MANTISSA) - _RATIO_LIFT
    return jnp.where(code & _RATIO_SIGN, -size, size)


def _origin(power_of_two: float, mantissa_bits: int) -> int:
    """Returns the leading bits of the float32 that the code 0 stands for."""
    return (127 + round(math.log2(power_of_two))) << mantissa_bits


def _at_most(x: jax.Array, most: float) -> jax.Array:
    """Unlike `minimum`, it replaces NaN, whose bits would spill into the other moment's."""
    return jnp.where(x < most, x, most)
