"""cuDNN's flash attention, for rows that are each one sequence."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from fusedjax._runtime import default_device
from fusedjax._runtime.implementation import Objection
from fusedjax.ops.attention.ranges import Options


def objections(query: jax.Array, options: Options, has_extras: bool) -> Iterator[Objection]:
    """Yields the reasons not to give cuDNN this call. The extras are a layout or sinks."""
    length, _, head_dim = query.shape[-3:]
    if has_extras or options.softcap:
        # JAX's public call could express a layout only as a [length, length] mask.
        yield Objection("cuDNN takes no `segment_ids`, `packing`, `softcap` or `sinks`", ValueError)
    if not options.causal and (options.window or length % 2):
        yield Objection("unless it is causal, cuDNN needs an even length and no window", ValueError)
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


def slower_than_kernels(query: jax.Array, options: Options) -> Iterator[Objection]:
    """Yields the reasons to prefer our kernels, where they can run."""
    length, _, head_dim = query.shape[-3:]
    if options.window:
        yield Objection("the kernels are faster with a window")
    if default_device.is_hopper() and options.causal and head_dim == 64 and length <= 4096:
        yield Objection("the kernels are faster for heads of 64 on rows this short")


def attention(*arrays: jax.Array, options: Options) -> jax.Array:
    """Takes queries, keys and values of `[batch, length, heads, head_dim]`."""
    # Its backward pass needs an even length, and no causal token attends to a later one.
    length = arrays[0].shape[1]
    query, key, value = (jnp.pad(x, ((0, 0), (0, length % 2), (0, 0), (0, 0))) for x in arrays)
    output = jax.nn.dot_product_attention(
        query,
        key,
        value,
        scale=options.scale,
        is_causal=options.causal,
        local_window_size=None if options.window is None else (options.window - 1, 0),
        implementation="cudnn",
    )
    return output[:, :length]
