"""Calls the code of the Flax layer that one of ours extends."""

import inspect
from typing import Any

import flax.linen as nn
import jax


def call_stock(stock: type[nn.Module], layer: nn.Module, *args: Any, **kwargs: Any) -> jax.Array:
    """As `super().__call__`, which interceptors and `capture_intermediates` would count again."""
    return inspect.unwrap(stock.__call__)(layer, *args, **kwargs)
