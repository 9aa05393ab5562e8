"""The layers give one device's results on a mesh, split as their inputs are."""

import itertools

import jax
import numpy as np
import pytest

from fusedjax import Axes
from fusedjax.parallel import _placement
from tests.ops.layers.problems import OPS, PARAMETERS, caller, make_problem
from tests.parallel.collectives import collectives
from tests.parallel.meshes import (
    LAYOUTS,
    WAYS,
    layout,
    needs_eight_devices,
    place,
    program,
    run,
    with_gradients,
)
from tests.parity import Api, assert_close

SHAPE = (4, 6, 4, 12)


def problem(api, op, letters):
    inputs, constants = make_problem(op, shape=SHAPE)
    by_name = dict.fromkeys(PARAMETERS, "") | {"positions": letters[:2]}
    by_name = {name: by_name.get(name, letters) for name in inputs | constants}

    def call(axes, **arrays):
        return caller(op, axes=axes)(api, **arrays)

    return call, inputs, constants, by_name, letters


@pytest.mark.wide
@pytest.mark.parametrize(("op", "way"), list(zip(OPS, itertools.cycle(WAYS))))
def test_nothing_but_a_parameter_s_gradient_crosses_devices(name_implementation, op, way):
    where, letters = LAYOUTS["all"], "bsh."
    if op == "group_norm":
        where, letters = layout(Axes(batch=("x", "y")), x=2, y=2), "b..."
    expected = jax.device_get(run(*problem(Api("xla"), op, letters)))
    for implementation in ("xla", "triton"):
        call, *arrays, by_name, _ = problem(name_implementation(implementation), op, letters)
        arrays = [place(each, way, where, by_name) for each in arrays]
        function = with_gradients(program(call, way, where, by_name, letters))
        compiled = function.lower(*arrays).compile()
        gradients, outputs = compiled(*arrays)
        assert_close((gradients, outputs), expected)
        assert {each.size for each in collectives(compiled)} <= {SHAPE[-1]}
        sharding = jax.NamedSharding(where.mesh(way), where.spec(letters))
        assert all(each.sharding.is_equivalent_to(sharding, 4) for each in jax.tree.leaves(outputs))


@needs_eight_devices
@pytest.mark.parametrize("op", ["add_rms_norm", "layer_norm", "group_norm", "rope"])
def test_a_split_of_the_axes_that_a_kernel_needs_whole_goes_to_xla(op):
    given, where = problem(Api(None), op, "bs.h"), LAYOUTS["all"]
    gradients, outputs = run(*given, "explicit", where)
    assert_close((gradients, outputs), run(*given))
    assert jax.typeof(jax.tree.leaves(outputs)[0]).sharding.spec == where.spec("bs.h")


@needs_eight_devices
@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_inside_a_shard_map_over_part_of_the_mesh(way):
    call, *rest = problem(Api(None), "add_rms_norm", "bsh.")
    where = LAYOUTS["all"]

    def over_batch(axes, x, residual, scale):
        specs = {"in_specs": (jax.P("x"), jax.P("x"), jax.P()), "out_specs": jax.P("x")}

        @jax.shard_map(axis_names={"x"}, **specs)
        def norm(x, residual, scale):
            return call(axes, x=x, residual=residual, scale=scale)

        return norm(x, residual, scale)

    expected = run(call, *rest)
    with jax.set_mesh(where.mesh(way)):
        assert_close(run(over_batch, *rest, way, where), expected)


def test_an_axis_that_does_not_divide_stays_whole(api):
    x = np.linspace(-1, 1, 3 * 8, dtype=np.float32).reshape(3, 1, 8)
    axes = Axes(batch="x", sequence="y", heads="z", mesh=LAYOUTS["all"].mesh("auto"))
    assert_close(jax.jit(api.swiglu)(x, x, axes=axes), x * x / (1 + np.exp(-x)))


@needs_eight_devices
def test_a_named_kernel_on_an_auto_mesh_warns_and_splits_the_tokens(name_implementation):
    _placement._warn_once.cache_clear()
    x = place({"x": np.ones((8, 4), np.float32)}, "auto", LAYOUTS["data"], {"x": "b"})["x"]
    with pytest.warns(UserWarning, match="a layer's kernel splits its tokens"):
        compiled = jax.jit(name_implementation("triton").rms_norm).lower(x, None).compile()
    assert not collectives(compiled)
    assert_close(compiled(x, None), x)
