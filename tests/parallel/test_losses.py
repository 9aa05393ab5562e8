"""Every loss gives one device's values and gradients, on every kind of mesh."""

import functools
import itertools
import os

import jax
import pytest

from tests.parallel.losses import CASES, LETTERS
from tests.parallel.meshes import LAYOUTS, WAYS, run
from tests.parity import Api, assert_close

IMPLEMENTATIONS = ("xla", "triton")


def selection():
    """Each loss meets all the splits at once. The rest of the product is shared out in turn.

    With FUSEDJAX_ALL_MESHES=1, the whole product runs.
    """
    if os.environ.get("FUSEDJAX_ALL_MESHES"):
        return list(itertools.product(CASES, LAYOUTS, WAYS, IMPLEMENTATIONS))
    ways = itertools.cycle(WAYS)
    others = itertools.cycle(name for name in LAYOUTS if name != "all")
    chosen = []
    for number, name in enumerate(CASES):
        first, second = IMPLEMENTATIONS[:: (-1) ** number]
        chosen += [(name, "all", next(ways), first), (name, next(others), next(ways), second)]
    return chosen


def result(api, name, way=None, where=None):
    case = CASES[name]
    call = functools.partial(case.call, api)
    return run(call, case.inputs, case.constants, LETTERS, case.outputs, way, where)


@functools.cache
def on_one_device(name):
    return jax.device_get(result(Api("xla"), name))


@pytest.mark.wide(3)
@pytest.mark.parametrize(("name", "layout", "way", "implementation"), selection())
def test_values_and_gradients(name_implementation, name, layout, way, implementation):
    expected = on_one_device(name)
    gradients, outputs = result(name_implementation(implementation), name, way, LAYOUTS[layout])
    assert_close((gradients, outputs), expected)
    if way == "explicit":
        where = LAYOUTS[layout]
        specs = jax.tree.map(where.spec, jax.tree.broadcast(CASES[name].outputs, outputs))
        assert jax.tree.map(lambda each: jax.typeof(each).sharding.spec, outputs) == specs
