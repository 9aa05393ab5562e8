"""The layers as a Flax user has them today, under the names and signatures of fusedjax's."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen


def geglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.gelu(gate) * up


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def rms_norm(x: jax.Array, scale: jax.Array) -> Any:
    return linen.RMSNorm().apply({"params": {"scale": scale}}, x)


def add_rms_norm(x: jax.Array, residual: jax.Array, scale: jax.Array) -> Any:
    total = x + residual
    return rms_norm(total, scale), total


def gated_rms_norm(x: jax.Array, gate: jax.Array, scale: jax.Array) -> Any:
    return rms_norm(x, scale) * jax.nn.silu(gate)


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    return linen.LayerNorm().apply({"params": {"scale": scale, "bias": bias}}, x)


def group_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, *, num_groups: int, channel_axis: int = -1
) -> Any:
    if channel_axis == -1:
        return linen.GroupNorm(num_groups).apply({"params": {"scale": scale, "bias": bias}}, x)
    # Flax has no such layout. This takes the same one-pass variance, of [batch, channels, length].
    normed = jax.nn.standardize(x.reshape(len(x), num_groups, -1).astype(jnp.float32), epsilon=1e-6)
    return (normed.reshape(x.shape) * scale[:, None] + bias[:, None]).astype(x.dtype)


def rope(x: jax.Array, positions: jax.Array) -> jax.Array:
    radians = positions[..., None, None] * 1e4 ** -(jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
    cos, sin = jnp.cos(radians), jnp.sin(radians)
    first, second = jnp.split(x, 2, axis=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)
