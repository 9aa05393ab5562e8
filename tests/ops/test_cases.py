"""The sample calls of every `cases.py`, against the reference in float64."""

import pytest

import fusedjax
from fusedjax._self_check.discovery import CASES
from tests.parity import assert_parity, assert_same_values


@pytest.mark.wide(36)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(case, dtype, id=f"{name}-{dtype}")
        for name, case in CASES.items()
        for dtype in case.parity_dtypes
    ],
)
def test_values_and_gradients(api, case, dtype):
    check = assert_parity if case.has_gradients else assert_same_values
    check(api, case.run, case.sample(dtype), dict(case.constants))


def test_no_public_op_opts_out():
    unchecked = {name.partition(",")[0] for name, case in CASES.items() if not case.parity_dtypes}
    assert not unchecked & set(fusedjax.__all__)
