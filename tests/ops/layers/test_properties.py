"""Seeded searches over shapes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.layers.problems import ROW_NORMS, caller, make_problem
from tests.parity import assert_parity

few = settings(max_examples=3)
axes = st.lists(st.integers(1, 6), max_size=3).map(tuple)
sizes = st.integers(1, 5)
# A norm of one or two numbers has a gradient of nearly 0, which no relative error can judge.
widths = st.integers(3, 70)


@few
@given(st.sampled_from([*ROW_NORMS, "geglu", "swiglu"]), axes, widths)
def test_gates_and_row_norms(api, op, leading, features):
    assert_parity(api, caller(op), *make_problem(op, shape=(*leading, features)))


@pytest.mark.wide
@few
@given(sizes, axes, sizes, widths, st.integers(0, 3))
def test_group_norm(api, samples, spatial, groups, group_size, place):
    axis = 1 + min(place, len(spatial))
    shape = (samples, *spatial[: axis - 1], groups * group_size, *spatial[axis - 1 :])
    call = caller("group_norm", num_groups=groups, channel_axis=axis)
    assert_parity(api, call, *make_problem("group_norm", shape=shape, channel_axis=axis))


@few
@given(axes, sizes, sizes, st.integers(1, 20), st.integers(0, 9))
def test_rope(api, leading, length, heads, pairs, rest):
    problem = make_problem("rope", shape=(*leading, length, heads, 2 * pairs + rest))
    assert_parity(api, caller("rope", rotary_dim=2 * pairs), *problem)
