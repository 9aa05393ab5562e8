"""A reference model's log-probabilities, which come for each token or summed over each row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import checks, tokens
from fusedjax._base.shard import Shard


def per_token_reference(
    shard: Shard, ref_log_probs: Any, mask: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """Returns an entry for each token, and 0 where it does not count.

    A row's sum is spread evenly. Subtracting before summing keeps the digits of a small change.
    """
    values = jax.lax.stop_gradient(checks.float_array("ref_log_probs", ref_log_probs)).astype(dtype)
    if values.shape == mask.shape[:-1]:
        values = values[..., None] / jnp.maximum(shard.row_sums(mask), 1)[..., None].astype(dtype)
    elif values.shape != mask.shape:
        raise ValueError(
            f"`ref_log_probs` must have one entry for each token, shape {mask.shape}, or each "
            f"row's sum, shape {mask.shape[:-1]}. Received shape {values.shape}."
        )
    return tokens.keep(mask, jnp.broadcast_to(values, mask.shape))
