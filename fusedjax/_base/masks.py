"""Attention masks that hold floats, as many data loaders give them."""

import jax
import jax.numpy as jnp
import numpy as np

# The id of a traced entry that would have raised. A model gives NaN for its token.
UNREADABLE = np.iinfo(np.int32).min


def as_segment_ids(mask: jax.Array) -> jax.Array:
    """Returns floats as int32 ids. Outside `jit`, raises if one is no id."""
    ids = mask.astype(jnp.int32)
    # A mask that is added to the scores has 0 on the real tokens, and would be read inside out.
    is_id = (ids >= 0) & (ids.astype(jnp.float32) == mask)
    if not isinstance(is_id, jax.core.Tracer) and not is_id.all():
        raise ValueError(
            "`segment_ids` must hold whole numbers, such as 1 on the tokens and 0 on padding. "
            f"Received {float(jnp.where(is_id, jnp.inf, mask).min()):g}. If this mask is one to "
            "add to attention's scores, pass `mask == 0`."
        )
    return jnp.where(is_id, ids, UNREADABLE)
