"""Bad input raises at trace time, and the message names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import add_rms_norm, gated_rms_norm, geglu, layer_norm, rms_norm, swiglu
from tests.ops.layers.problems import OPS, caller, make_problem
from tests.parity import Api

X, SCALE = np.ones((2, 3, 4, 8), np.float32), np.ones(8, np.float32)
POSITIONS = np.zeros((2, 3), np.int32)


def group_norm(x=X, scale=SCALE, num_groups=2, **options):
    return fusedjax.group_norm(x, scale, None, num_groups=num_groups, **options)


def rope(x=X, positions=POSITIONS, **options):
    return fusedjax.rope(x, positions, **options)


def gradient(function, name, value):
    return jax.grad(lambda value: function(**{name: value}).sum())(value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: geglu(X, SCALE), ValueError, r"shape of `gate`, \(2, 3, 4, 8\).*shape \(8,\)"),
        (lambda: swiglu(X.astype(int), X), TypeError, "`gate` must be float"),
        (lambda: swiglu(X, None), TypeError, "`up` must be an array"),
        (lambda: geglu(X, X, implementation="cuda"), ValueError, "None, 'xla', 'triton'"),
        (lambda: rms_norm(1.0, None), ValueError, r"`x` must be \[..., features\]"),
        (lambda: rms_norm(X, SCALE[:1]), ValueError, r"shape \(8,\). Received shape \(1,\)"),
        (lambda: rms_norm(X, SCALE, epsilon=-1), ValueError, "`epsilon` must be finite and at"),
        (lambda: rms_norm(X, SCALE, epsilon=SCALE), ValueError, "`epsilon` must be a single"),
        (lambda: rms_norm(X, SCALE, dtype=int), TypeError, "`dtype` must be float16"),
        (lambda: jax.jit(rms_norm)(X, SCALE, offset=1.0), TypeError, "`offset` is compiled in"),
        (lambda: add_rms_norm(X, X[:1], SCALE), ValueError, "`residual` must have the shape"),
        (lambda: add_rms_norm(X, None, SCALE), TypeError, "`residual` must be an array"),
        (lambda: gated_rms_norm(X, SCALE, X), ValueError, "`scale` must have one entry"),
        (lambda: gated_rms_norm(X, X[0], SCALE), ValueError, "`gate` must have the shape"),
        (lambda: layer_norm(X, SCALE, SCALE[None]), ValueError, "`bias` must have one entry"),
        (lambda: group_norm(SCALE), ValueError, r"pass `x\[None\]`"),
        (lambda: group_norm(num_groups=3), ValueError, "Received 3, and 8 channels on axis 3"),
        (lambda: group_norm(num_groups=0), ValueError, "`num_groups` must be at least 1"),
        (lambda: jax.jit(group_norm)(num_groups=2), TypeError, "make it a static argument"),
        (lambda: group_norm(channel_axis=2), ValueError, r"along axis 2 of `x`, shape \(4,\)"),
        (lambda: group_norm(channel_axis=0), ValueError, "after the first, which is the batch"),
        (lambda: group_norm(channel_axis=-4), ValueError, "after the first, which is the batch"),
        (lambda: group_norm(channel_axis=4), ValueError, "`channel_axis` must be a Python int"),
        (lambda: gradient(group_norm, "epsilon", 0.1), NotImplementedError, "`epsilon` cannot be"),
        (lambda: rope(X[0, 0]), ValueError, "For a single head"),
        (lambda: rope(X.swapaxes(1, 2)), ValueError, r"shape \(2, 4\) or \(4,\)"),
        (lambda: rope(positions=POSITIONS[:, :1]), ValueError, r"Received shape \(2, 1\)"),
        (lambda: rope(positions=0), ValueError, "`positions` must have shape"),
        (lambda: rope(positions=POSITIONS > 0), TypeError, "must be integers or floats"),
        (lambda: rope(positions=np.zeros((3, 2, 3))), ValueError, "need `sections`"),
        (lambda: rope(sections=(2, 1, 1)), ValueError, r"must have shape \(3, 2, 3\)"),
        (lambda: rope(sections=(4, 4)), ValueError, "must add up to the 4 pairs"),
        (lambda: rope(sections=4), TypeError, "`sections` must be a list or tuple"),
        (lambda: rope(interleave_sections=True), ValueError, "needs `sections`"),
        (lambda: rope(X[..., :7]), ValueError, "must be even.*Received 7"),
        (lambda: rope(rotary_dim=10), ValueError, "no larger than that axis. Received 10"),
        (lambda: rope(theta=0), ValueError, "`theta` must be finite and above 0"),
        (lambda: rope(frequencies=SCALE), ValueError, r"at most 4. Received shape \(8,\)"),
        (lambda: rope(frequencies=SCALE[:3], rotary_dim=4), ValueError, "one entry for each pair"),
        (lambda: rope(frequencies=SCALE[:4], theta=5), ValueError, "Pass one or the other"),
        (lambda: rope(scaling="yarn"), TypeError, "`rope_scaling` dictionary"),
        (lambda: rope(scaling={"rope_type": "dynamic"}), ValueError, "Received .dynamic."),
        (lambda: rope(scaling={"rope_type": "linear"}), ValueError, "`factor`"),
        (lambda: rope(scaling={"type": "yarn", "factor": 2}), ValueError, "original_max_position"),
        (lambda: rope(scaling={"rope_theta": 5e5}), ValueError, "Pass that as `theta`"),
        (lambda: rope(scaling={"mrope_section": [2, 2]}), ValueError, "pass `sections` instead"),
        (lambda: gradient(rope, "frequencies", SCALE[:4]), NotImplementedError, "`frequencies` "),
        (lambda: gradient(rope, "positions", jnp.ones(3)), NotImplementedError, "`positions` can"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize("op", OPS)
def test_a_named_triton_refuses_float64(op):
    inputs, constants = make_problem(op, up=np.float64, scale=np.float64)
    if op == "rope":
        inputs["x"] = inputs["x"].astype(np.float64)
    with jax.enable_x64(True), pytest.raises(TypeError, match="Received float64"):
        caller(op)(Api("triton"), **inputs, **constants)
