"""Checks of the values in arrays that are not traced.

They use NumPy on the caller's own arguments, since under `jit` any JAX operation would turn an
array that is closed over into a tracer. So they add nothing to a compiled program.
"""

from typing import Any

import jax
import numpy as np


def values(array: Any) -> np.ndarray | None:
    """Returns an argument on the host, or `None` if it is traced or lies on other hosts."""
    if hasattr(type(array), "__jax_array__") and not isinstance(array, jax.Array):
        array = array.__jax_array__()
    if isinstance(array, jax.core.Tracer):
        array = array.to_concrete_value()  # `grad` alone knows what it differentiates at.
    if array is None or not all(map(_is_readable, jax.tree.leaves(array))):
        return None
    return np.asarray(jax.device_get(array))


def counted(*masks: Any) -> np.ndarray | None:
    """Returns where each of the given masks is not 0, or `None` if one of them is not known."""
    result = np.asarray(True)
    for mask in masks:
        if mask is not None:
            if (known := values(mask)) is None:
                return None
            result = result & (known != 0)
    return result


def first(array: np.ndarray, is_wrong: np.ndarray) -> str:
    """Returns the first wrong entry and its place, for an error message."""
    place = tuple(np.argwhere(is_wrong)[0].tolist())
    return f"{np.broadcast_to(array, is_wrong.shape)[place]} at {list(place)}"


def check_labels(labels: Any, where: Any, vocab_size: int) -> None:
    """Checks that no label that counts is past the vocabulary. Their shapes must be right."""
    ids = values(labels)
    if ids is None or ids.size == 0 or int(ids.max()) < vocab_size:
        return
    is_counted = counted(where)
    if is_counted is not None and (is_wrong := is_counted & (ids >= vocab_size)).any():
        raise ValueError(
            f"`labels` must be below the vocabulary's size, {vocab_size}. Received "
            f"{first(ids, is_wrong)}. Use the model's own tokenizer, and give a token that should "
            "not count the label -100."
        )


def _is_readable(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
