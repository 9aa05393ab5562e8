"""Makes a new model's parameters on a mesh, with the values that they would have on one device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer

from fusedjax.models._common.sharding import ModelMesh, SplitRules, parameters_of


@dataclasses.dataclass(frozen=True)
class _Undrawn:
    """Stands in for a random parameter until its name, and so its split, is known."""

    key: jax.Array
    shape: tuple[int, ...]
    dtype: Any
    stddev: float


def deferred_normal(stddev: float) -> Initializer:
    """As `nnx.initializers.normal`, but it leaves the drawing to `place`."""

    def initializer(
        key: Any, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None
    ) -> Any:
        return _Undrawn(key, tuple(shape), jnp.dtype(dtype), stddev)

    return initializer


def place(model: nnx.Module, mesh: ModelMesh, rules: SplitRules) -> None:
    """Draws the deferred parameters part by part, and moves the others, which are vectors."""
    for path, parameter in parameters_of(model):
        value = parameter.get_value()
        dims = mesh.parameter_dims(rules, path, value.shape)
        if isinstance(value, _Undrawn):
            stddev = jnp.array(value.stddev, value.dtype)
            parameter.set_value(
                mesh.create(_normal, value.shape, value.dtype, dims, value.key, stddev)
            )
        else:
            parameter.set_value(mesh.put(value, dims))


def _normal(key: jax.Array, stddev: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    # XLA would fold `stddev` into the draw's own factor, and round otherwise than eager code.
    return jax.lax.optimization_barrier(jax.random.normal(key, shape, dtype)) * stddev
