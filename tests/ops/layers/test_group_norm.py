"""GroupNorm in each layout, and in each of its kernels' modes."""

import dataclasses

import jax
import jax.extend
import numpy as np
import pytest

from fusedjax.ops.group_norm.kernel_tile import GroupTiles
from tests.ops.layers.problems import caller, compiled, make_problem
from tests.parity import assert_parity


@pytest.mark.wide(4)
@pytest.mark.parametrize(
    ("shape", "channel_axis", "num_groups"),
    [
        ((3, 12), -1, 4),
        ((2, 13, 7), -1, 7),
        ((2, 7, 13), 1, 7),
        ((2, 12, 5, 7), 1, 4),
        ((1, 5, 7, 12), 3, 4),
        ((1, 12, 5, 7), -3, 4),
        ((1, 3, 2, 2, 150), -1, 15),
        ((2, 30, 3, 2, 5), 1, 3),
        ((2, 5, 30, 7), 2, 3),
        ((1, 3, 6, 2, 5), -3, 2),
        ((2, 3, 130), -1, 1),
        ((1, 262, 5), 1, 2),
        ((2, 300), 1, 1),
    ],
    ids=str,
)
def test_layouts_and_group_sizes(api, shape, channel_axis, num_groups):
    inputs, constants = make_problem("group_norm", shape=shape, channel_axis=channel_axis)
    call = caller("group_norm", num_groups=num_groups, channel_axis=channel_axis)
    assert_parity(api, call, inputs, constants)


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [((2, 131, 50), -1), ((2, 20, 523), 1), ((2, 15, 20, 37), 2)],
    ids=str,
)
@pytest.mark.parametrize("is_whole", [True, False])
def test_both_modes_with_several_samples_spans_and_tiles(
    name_implementation, monkeypatch, is_whole, shape, channel_axis
):
    """The mode depends on the card, and the interpreter splits only a lone program's work."""
    natural, plans = GroupTiles.of, []

    def forced(*args):
        tiles = natural(*args)
        count = -(-tiles.positions // tiles.block_positions)
        steps = count if is_whole else 2
        plans.append(
            dataclasses.replace(tiles, is_whole=is_whole, steps=steps, splits=-(-count // steps))
        )
        return plans[-1]

    monkeypatch.setattr(GroupTiles, "of", forced)
    api = name_implementation("triton")
    inputs, constants = make_problem("group_norm", shape=shape, channel_axis=channel_axis)
    # A drift gives each tile a mean of its own.
    inputs["x"] += np.linspace(-9, 9, inputs["x"].size, dtype=np.float32).reshape(shape)
    call = caller("group_norm", num_groups=shape[channel_axis] // 10, channel_axis=channel_axis)
    assert_parity(api, call, inputs, constants)
    assert plans
    assert all(each.spans > 1 and (is_whole or each.splits > 1) for each in plans)


def test_a_nan_stays_in_a_group_that_is_wider_than_a_block(api):
    inputs, constants = make_problem("group_norm", shape=(1, 3, 262))
    inputs["x"][0, 1, 130] = np.nan
    output, gradients = compiled(api, caller("group_norm", num_groups=2))(inputs, constants)
    for array in (output, gradients["x"], gradients["scale"]):
        assert (np.isnan(array) == (np.arange(262) < 131)).all()


def equations(jaxpr):
    for equation in jaxpr.eqns:
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        if not inner:
            yield equation
        for each in inner:
            yield from equations(each)


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("channel_axis", [1, 2, -1])
def test_only_the_kernels_touch_arrays_as_large_as_x(name_implementation, channel_axis, samples):
    problem = make_problem("group_norm", shape=(samples, 36, 36, 36), channel_axis=channel_axis)
    run = compiled(name_implementation("triton"), caller("group_norm", channel_axis=channel_axis))
    names = [
        each.primitive.name
        for each in equations(jax.make_jaxpr(run)(*problem).jaxpr)
        if any(out.aval.size >= problem[0]["x"].size for out in each.outvars)
    ]
    # One launch writes the result and one the gradient, so there is no transpose and no cast.
    assert ["triton" in name or name == "pure_callback" for name in names] == [True, True], names
