"""The dtypes that ops compute in."""

import jax.numpy as jnp
from jax.typing import DTypeLike


def wide_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype of statistics and accumulators for activations of `dtype`."""
    return jnp.promote_types(dtype, jnp.float32)
