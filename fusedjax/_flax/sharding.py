"""Tells the compiler how an array between two of Flax's layers lies on the mesh."""

import jax
from jax.sharding import NamedSharding

from fusedjax._base.axes import Dims
from fusedjax.parallel._placement import Placement


def constrain(placement: Placement, array: jax.Array, dims: Dims) -> jax.Array:
    """Returns `array` split as `dims` and in no other way. So is its gradient."""
    mesh = placement.mesh
    if mesh.empty or mesh.manual_axes:
        return array
    if mesh.explicit_axes:
        # A constraint cannot name an Explicit axis, and a reshard cannot name an Auto one.
        return placement.map(lambda part: part, [array], [dims], placement.spec(dims))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, placement.spec(dims)))
