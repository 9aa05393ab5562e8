"""The rotation in plain JAX."""

import jax
import jax.numpy as jnp

from fusedjax.ops.rope.rotary import Angles


def rotate(x: jax.Array, angles: Angles, amplitude: float) -> jax.Array:
    """Turns the first pairs of features, and passes the rest through."""
    radians, pairs = angles.radians()[..., None, :], len(angles.frequencies)
    cos, sin = jnp.cos(radians) * amplitude, jnp.sin(radians) * amplitude
    first, second, rest = jnp.split(x, (pairs, 2 * pairs), axis=-1)
    first, second = first.astype(cos.dtype), second.astype(cos.dtype)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*(each.astype(x.dtype) for each in turned), rest], axis=-1)
