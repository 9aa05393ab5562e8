"""The check of a layer's input."""

from typing import Any

import jax

from fusedjax._base import checks


def check_input(x: Any, features: int) -> jax.Array:
    """Returns `x` as an array with `features` on its last axis."""
    x = checks.as_array("x", x)
    if x.shape[-1:] != (features,):
        raise ValueError(
            f"`x` must be [..., {features}], the size that the layer was made with. Received shape "
            f"{x.shape}. Put the features last, or make the layer with their number."
        )
    return x
