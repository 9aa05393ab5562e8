"""cuDNN's flash attention, for rows that are each one causal sequence."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from fusedjax._runtime import default_device
from fusedjax._runtime.implementation import Objection


def objections(query: jax.Array, is_masked: bool) -> Iterator[Objection]:
    """Yields the reasons not to give cuDNN this call."""
    _, length, _, head_dim = query.shape
    if is_masked:
        # JAX's public call could express these only as a [length, length] mask.
        yield Objection("cuDNN takes no packing, padding, window or image", ValueError)
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        yield Objection("cuDNN takes only bfloat16 and float16", TypeError, query.dtype)
    if not default_device.is_ampere_or_newer():
        yield Objection("cuDNN needs an NVIDIA GPU from Ampere on", RuntimeError)
    widest = 256 if default_device.is_hopper() else 128
    if head_dim % 8 or head_dim > widest:
        reason = f"cuDNN needs a `head_dim` that is a multiple of 8, up to {widest} on this GPU"
        yield Objection(reason, ValueError, head_dim)
    if length < 64:
        yield Objection("rows this short gain nothing from cuDNN")


def causal_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Attends from each token to itself and all the earlier tokens of its row."""
    # Its backward pass needs an even length, and no token attends to a later one.
    length = query.shape[1]
    widths = ((0, 0), (0, length % 2), (0, 0), (0, 0))
    query, key, value = (jnp.pad(each, widths) for each in (query, key, value))
    output = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")
    return output[:, :length]
