"""Runs a layer of either framework, Flax's or ours, in one way."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fusedjax.linen
import fusedjax.nnx

STOCK = {"nnx": nnx, "linen": nn}
OURS = {"nnx": fusedjax.nnx, "linen": fusedjax.linen}

both_frameworks = pytest.mark.parametrize("framework", ["nnx", "linen"])


def normal(shape, dtype=np.float32, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def randomised(parameters):
    """Scales of 1 and biases of 0 would hide a layer that ignores or confuses them."""
    leaves, structure = jax.tree.flatten(parameters)
    return structure.unflatten(
        normal(each.shape, each.dtype, seed) for seed, each in enumerate(leaves, 10)
    )


def as_function(layer, x):
    """Returns `apply(parameters, x, **options)`, and random parameters as nested dictionaries."""
    if isinstance(layer, nn.Module):

        def apply(parameters, x, **options):
            return layer.apply({"params": parameters}, x, **options)

        shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
        return apply, randomised(shapes.get("params", {}))

    graph, state = nnx.split(layer)

    def apply(parameters, x, **options):
        return nnx.merge(graph, parameters)(x, **options)

    return apply, randomised(nnx.to_pure_dict(state))


def output_and_gradients(apply, parameters, x):
    """Returns the output, and the gradients of the parameters and `x` under a random cotangent."""

    @jax.jit
    def run(parameters, x):
        output, pull_back = jax.vjp(apply, parameters, x)
        # Exact in bfloat16, so that every dtype gets the same numbers.
        cotangent = np.random.default_rng(1).integers(-64, 64, output.shape) / 32
        return output, pull_back(cotangent.astype(output.dtype))

    return jax.device_get(run(parameters, x))


def dtypes(tree):
    return jax.tree.map(lambda each: each.dtype, tree)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.leaves(actual)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
