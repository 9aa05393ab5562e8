"""The convolution in plain JAX, as a sum of shifted rows."""

from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import tokens
from fusedjax._base.dtypes import wide_dtype


def convolve(arrays: Any, constants: Any, is_silu: bool) -> jax.Array:
    """Takes the arrays and constants that `CausalConv` describes."""
    (x, kernel, bias, lead), (offsets, lead_entries) = arrays, constants
    wide, (width, _) = wide_dtype(jnp.result_type(*jax.tree.leaves(arrays))), kernel.shape
    padded = jnp.pad(x.astype(wide), ((0, 0), (width - 1, 0), (0, 0)))
    total = jnp.zeros((), wide) if bias is None else bias.astype(wide)[None, None]
    for tap in range(width):
        shifted = tokens.keep(offsets >= width - 1 - tap, padded[:, tap : tap + x.shape[1]])
        total += shifted * kernel[tap].astype(wide)[None, None]
    for entry in range(0 if lead is None else width - 1):
        total += tokens.keep(lead_entries == entry, lead[:, entry, None])
    return tokens.keep(offsets >= 0, jax.nn.silu(total) if is_silu else total).astype(x.dtype)
