"""The arrays that go into Flax's layers and between them: their size, and their split."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from fusedjax._base import checks
from fusedjax._base.axes import Dims
from fusedjax.parallel._placement import Placement


def check_input(x: Any, features: int) -> jax.Array:
    x = checks.as_array("x", x)
    if x.shape[-1:] != (features,):
        raise ValueError(
            f"`x` must be [..., {features}], the size that the layer was made with. Received shape "
            f"{x.shape}. Put the features last, or make the layer with their number."
        )
    return x


def constrain(placement: Placement, array: jax.Array, dims: Dims) -> jax.Array:
    """Returns `array` split as `dims` and in no other way. So is its gradient."""
    mesh = placement.mesh
    if mesh.empty or mesh.manual_axes:
        return array
    if mesh.explicit_axes:
        # A constraint cannot name an Explicit axis, and a reshard cannot name an Auto one.
        return placement.map(lambda part: part, [array], [dims], placement.spec(dims))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, placement.spec(dims)))
