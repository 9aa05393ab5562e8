"""Inputs that break a careless layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.layers.problems import PARAMETERS, SHAPE, caller, compiled, make_problem
from tests.parity import assert_parity


def test_a_variance_that_cancels(api):
    x = jnp.array([4097.0, 4097.0, 4097.0, 4098.0])

    @jax.jit
    def every_way(x):
        return [
            api.layer_norm(x, None, None),
            api.group_norm(x.reshape(1, 4), None, None, num_groups=1),
            api.group_norm(x.reshape(1, 4, 1), None, None, num_groups=1),
            api.group_norm(x.reshape(1, 2, 2), None, None, num_groups=1, channel_axis=1),
        ]

    for normed in every_way(x):
        np.testing.assert_allclose(np.ravel(normed), [-0.577, -0.577, -0.577, 1.732], atol=1e-3)


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("layer_norm", SHAPE),
        ("layer_norm", (2, 16_385)),
        ("group_norm", SHAPE),
        ("group_norm", (1, 4500, 18)),
    ],
)
def test_a_large_mean(api, op, shape):
    inputs, constants = make_problem(op, shape=shape)
    inputs["x"] += 1000
    # Neighbouring float32 means are 6e-5 apart here. Taking E[x²] - E[x]² would be off by 1e-2.
    assert_parity(api, caller(op), inputs, constants, 2e-4)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "group_norm"])
def test_inputs_as_small_as_the_default_epsilon_and_zeros(api, op):
    inputs, constants = make_problem(op)
    inputs["x"] *= np.array([1e-3, 0], np.float32)[:, None, None, None]
    assert_parity(api, caller(op), inputs, constants)


@pytest.mark.parametrize("op", ["rms_norm", "group_norm"])
def test_squares_that_overflow_float16(api, op):
    inputs, constants = make_problem(op, np.float16)
    inputs["x"] *= 300
    assert_parity(api, caller(op), inputs, constants)


@pytest.mark.parametrize("op", ["geglu", "swiglu", "gated_rms_norm"])
def test_huge_gates(api, op):
    inputs, constants = make_problem(op)
    inputs["gate"][..., :6] = [1e4, -1e4, 1e30, -1e30, 100, -100]
    actual = assert_parity(api, caller(op), inputs, constants)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(actual))
    # Beside 1e30, a norm would miss whatever came through a closed gate.
    assert not np.asarray(actual["output"])[..., [1, 3]].any()


@pytest.mark.parametrize("op", ["geglu", "swiglu", "gated_rms_norm"])
def test_an_input_that_also_feeds_a_residual(api, op):
    inputs, constants = make_problem(op)

    def call(lib, **arrays):
        result = caller(op)(lib, **arrays)
        # The squares' gradients read the inputs, so a kernel must not have overwritten them.
        return result + sum(arrays[name] ** 2 for name in inputs if name not in PARAMETERS)

    assert_parity(api, call, inputs, constants)


@pytest.mark.wide(3)
@pytest.mark.parametrize(
    ("op", "reach"),
    [
        ("geglu", np.s_[1, 2, 3, 4]),
        ("add_rms_norm", np.s_[1, 2, 3]),
        ("gated_rms_norm", np.s_[1, 2, 3]),
        ("layer_norm", np.s_[1, 2, 3]),
        ("group_norm", np.s_[1, :, :, 3:6]),
        ("rope", np.s_[1, 2, 3, 4::9]),
    ],
)
def test_a_nan_stays_where_it_is_and_the_rest_repeats_bit_for_bit(api, op, reach):
    inputs, constants = make_problem(op, jnp.bfloat16, scale=np.float32, bias=np.float32)
    run = compiled(api, caller(op))
    clean = jax.device_get(run(inputs, constants))
    first = next(iter(inputs))
    poisoned = inputs | {first: inputs[first].copy()}
    poisoned[first][1, 2, 3, 4] = np.nan
    actual = jax.device_get(run(poisoned, constants))

    is_reached = np.zeros(SHAPE, bool)
    is_reached[reach] = True
    np.testing.assert_array_equal(np.isnan(jax.tree.leaves(actual)[0]), is_reached)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(clean), strict=True):
        is_spared = ~(is_reached if got.shape == SHAPE else is_reached.any((0, 1, 2)))
        assert np.isfinite(want).all()
        assert got[is_spared].tobytes() == want[is_spared].tobytes()
    repeated = jax.device_get(run(inputs, constants))
    assert jax.tree.map(np.ndarray.tobytes, repeated) == jax.tree.map(np.ndarray.tobytes, clean)
