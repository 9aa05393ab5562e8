import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fusedjax import Axes, optim
from tests.optim.runs import assert_same_bits, normal, stepper, wide
from tests.parallel.collectives import collectives
from tests.parallel.meshes import layout

LAYOUT = layout(Axes(), x=2, y=4)
SPECS = [P("x", "y"), P(None, "y"), P(("x", "y")), P(), P()]
SHAPES = [(16, 24), (5, 64), (128,), (33,), ()]
START, GRADIENTS = (
    [normal(*shape, dtype=jnp.bfloat16, seed=seed) for shape in SHAPES] for seed in (0, 1)
)


def assert_replicas_agree(tree):
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            np.testing.assert_array_equal(wide(shard.data), wide(leaf)[shard.index])


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("way", "is_set", "bits"), [("auto", True, 8), ("explicit", True, 8), ("explicit", False, 16)]
)
def test_a_mesh_gives_one_devices_bits_and_sends_nothing(way, is_set, bits):
    optimizer, mesh = optim.adamw(1e-3, moment_bits=bits), LAYOUT.mesh(way)
    step, shardings = jax.jit(stepper(optimizer)), [NamedSharding(mesh, spec) for spec in SPECS]
    expected = step(*step(START, optimizer.init(START), GRADIENTS), GRADIENTS)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        weights, gradients = (jax.device_put(each, shardings) for each in (START, GRADIENTS))
        state = optimizer.init(weights)
        assert not collectives(step.lower(weights, state, gradients).compile())
        actual = step(*step(weights, state, gradients), gradients)
    for tree in (actual[0], *state.moments, *actual[1].moments):
        for leaf, sharding in zip(tree, shardings, strict=True):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    assert_same_bits(actual, expected)
    assert_replicas_agree(actual)


def test_replicas_agree_inside_shard_map():
    optimizer, mesh = optim.adamw(1e-3, moment_bits=8), LAYOUT.mesh("manual")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(SPECS, SPECS), out_specs=SPECS)
    def step(weights, gradients):
        return stepper(optimizer)(weights, optimizer.init(weights), gradients)[0]

    shardings = [NamedSharding(mesh, spec) for spec in SPECS]
    end = step(*(jax.device_put(each, shardings) for each in (START, GRADIENTS)))
    assert (wide(end[1]) != wide(START[1])).any()
    assert_replicas_agree(end)
