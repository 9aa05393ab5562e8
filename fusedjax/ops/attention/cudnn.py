"""Causal attention: cuDNN where it can run, and our own otherwise."""

import jax
import jax.numpy as jnp

from fusedjax._runtime import default_device
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.attention.api import packed_attention


def causal_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    choice: Choice,
    *,
    starts: jax.Array | None = None,
    ends: jax.Array | None = None,
    window: int | None = None,
) -> jax.Array:
    """Attends from each token to itself and the earlier tokens of its sequence.

    Args:
        query: `[batch, length, heads, head_dim]`.
        key: `[batch, length, key_heads, head_dim]`. Neighbouring heads share a key head.
        value: Like `key`.
        choice: What runs where cuDNN cannot.
        starts: The index at which each token's sequence begins, `[batch, length]`. `None` means
            that each row is one sequence.
        ends: The index of that sequence's last token, to attend to later tokens too.
        window: The most tokens to attend to, the token itself included.
    """
    if query.size == 0:
        return query
    batch, length = query.shape[:2]
    window = min(window or length, length)
    # JAX's public cuDNN call could express packing only as a [length, length] mask.
    if starts is None and ends is None and window == length and _suits_cudnn(query):
        # Its backward pass needs an even length, and no token attends to a later one.
        widths = ((0, 0), (0, length % 2), (0, 0), (0, 0))
        query, key, value = (jnp.pad(each, widths) for each in (query, key, value))
        output = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation="cudnn"
        )
        return output[:, :length]
    if starts is None:
        starts = jnp.zeros((batch, length), jnp.int32)
    return packed_attention(query, key, value, starts, ends, window, choice)


def _suits_cudnn(query: jax.Array) -> bool:
    _, length, _, head_dim = query.shape
    # Rows this short gain nothing from cuDNN.
    return (
        query.dtype in (jnp.bfloat16, jnp.float16)
        and head_dim % 8 == 0
        and head_dim <= (256 if default_device.is_hopper() else 128)
        and length >= 64
        and default_device.is_ampere_or_newer()
    )
