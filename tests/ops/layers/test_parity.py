"""What all the layer ops have in common, and the gates and row norms, against float64."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fusedjax
import torch_ref
from tests.ops.layers.problems import (
    ARGUMENTS,
    NORMS,
    OPS,
    RMS_NORMS,
    ROW_NORMS,
    caller,
    make_problem,
    outputs_and_gradients,
)
from tests.parity import TOLERANCES, Api, assert_close, assert_parity


@pytest.mark.wide(4)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(api, op, dtype):
    actual = assert_parity(api, caller(op), *make_problem(op, dtype))
    assert {each.dtype for each in jax.tree.leaves(actual["output"])} == {jnp.dtype(dtype)}


@pytest.mark.parametrize("op", OPS)
def test_float64_stays_float64(op):
    with jax.enable_x64(True):
        assert_parity(Api(None), caller(op), *make_problem(op, np.float64))


@pytest.mark.parametrize("op", NORMS)
def test_float32_parameters_get_float32_gradients_from_bfloat16_activations(api, op):
    problem = make_problem(op, jnp.bfloat16, scale=np.float32, bias=np.float32)
    # `add_rms_norm` rounds the sum before it normalises it.
    actual = assert_parity(api, caller(op), *problem, rounds_once=op != "add_rms_norm")
    assert {each.dtype.name for each in jax.tree.leaves(actual["output"])} == {"bfloat16"}


@pytest.mark.parametrize(
    ("op", "narrow", "options", "results"),
    [
        ("geglu", "gate", {}, ["float32"]),
        ("swiglu", "up", {}, ["float32"]),
        ("rms_norm", "x", {"dtype": jnp.float32}, ["float32"]),
        ("add_rms_norm", "x", {}, ["bfloat16", "float32"]),
        ("add_rms_norm", "residual", {"dtype": jnp.float16}, ["float16", "float32"]),
        ("gated_rms_norm", "gate", {}, ["float32"]),
        ("layer_norm", "bias", {"dtype": jnp.bfloat16}, ["bfloat16"]),
        ("group_norm", "x", {"dtype": jnp.float32}, ["float32"]),
    ],
)
def test_one_input_in_bfloat16(api, op, narrow, options, results):
    problem = make_problem(op, **{narrow: jnp.bfloat16})
    actual = assert_parity(api, caller(op, **options), *problem, rounds_once=True)
    assert [each.dtype.name for each in jax.tree.leaves(actual["output"])] == results


@pytest.mark.parametrize(
    ("op", "absent"),
    [
        *((op, ["scale"]) for op in NORMS),
        ("layer_norm", ["bias"]),
        ("group_norm", ["scale", "bias"]),
    ],
)
def test_absent_parameters(api, op, absent):
    inputs, constants = make_problem(op)
    inputs = {name: array for name, array in inputs.items() if name not in absent}
    # Without a scale there is nothing to offset.
    options = {"offset": 1.0} if op in RMS_NORMS else {}
    assert_parity(api, caller(op, **options), inputs, constants)


@pytest.mark.parametrize("op", NORMS)
def test_an_offset_and_a_traced_epsilon(api, op):
    inputs, _ = make_problem(op, scale=jnp.bfloat16)
    # Added in bfloat16, the offset would round most of such a scale away.
    inputs["scale"] = (inputs["scale"] / 64).astype(jnp.bfloat16)
    call = caller(op, **{"offset": 1.0} if op in RMS_NORMS else {})
    assert_parity(api, call, inputs, {"epsilon": np.float32(0.7)}, rounds_once=True)


@pytest.mark.parametrize(
    ("op", "shape"),
    [("geglu", ()), ("swiglu", (4096,)), ("rms_norm", (3,)), ("layer_norm", (16, 64))],
)
def test_few_axes_and_full_blocks(api, op, shape):
    assert_parity(api, caller(op), *make_problem(op, shape=shape))


@pytest.mark.wide
@pytest.mark.parametrize("op", ROW_NORMS)
def test_a_row_wider_than_a_block(api, op):
    inputs, constants = make_problem(op, shape=(2, 131_073))
    # The blocks differ in mean and in spread, and the last one, of one feature, matters.
    inputs["x"] *= np.linspace(0, 3, 131_073, dtype=np.float32)
    inputs["x"][:, -1] = 100
    assert_parity(api, caller(op), inputs, constants)


@pytest.mark.parametrize("op", OPS)
def test_empty_arrays(api, op):
    shapes = [(0, 7, 5, 18), (3, 0, 5, 18)] + [(3, 7, 5, 0)] * (op != "rope")
    problems = [make_problem(op, jnp.bfloat16, shape, scale=np.float32) for shape in shapes]
    run = jax.jit(lambda all_: [outputs_and_gradients(api, caller(op), *each) for each in all_])
    for shape, (inputs, _), (outputs, gradients) in zip(
        shapes, problems, run(problems), strict=True
    ):
        described = [(each.shape, each.dtype) for each in jax.tree.leaves(outputs)]
        assert described == [(shape, jnp.bfloat16)] * (2 if op == "add_rms_norm" else 1)
        for name, array in inputs.items():
            np.testing.assert_array_equal(gradients[name], np.zeros_like(array), strict=True)


@pytest.mark.parametrize("op", OPS)
def test_the_reference_has_the_same_arguments(op):
    def arguments(lib):
        parameters = inspect.signature(getattr(lib, op)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    ours = [each for each in arguments(fusedjax) if each[0] not in ("axes", "implementation")]
    assert ours == arguments(torch_ref)
    assert tuple(name for name, *_ in arguments(fusedjax)[: len(ARGUMENTS[op])]) == ARGUMENTS[op]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", OPS)
def test_the_reference_takes_narrow_dtypes(op, dtype):
    inputs, constants = jax.tree.map(torch.from_numpy, make_problem(op))
    narrow = {name: each.to(getattr(torch, dtype)) for name, each in inputs.items()}
    wide = {name: each.double() for name, each in narrow.items()}
    actual, expected = (caller(op)(torch_ref, **each, **constants) for each in (narrow, wide))
    assert {each.dtype for each in jax.tree.leaves(actual)} == {getattr(torch, dtype)}
    assert_close(jax.tree.map(torch.Tensor.double, actual), expected, TOLERANCES[dtype])
