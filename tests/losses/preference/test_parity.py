"""Preference losses, their metrics and their gradients against the float64 reference."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.losses.preference.problems import (
    OBJECTIVES,
    make_preference_problem,
    objective_and_reference,
)
from tests.parity import Api, assert_parity


def linear_call(name, **options):
    def call(lib, hidden, kernel, bias, labels, mask, reference):
        rest = objective_and_reference(lib, name, reference) | options
        return lib.linear_preference_loss(
            hidden, lib.Head(kernel, bias), labels, where=mask, **rest
        )

    return call


@pytest.mark.wide(2)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_preference_loss_under_each_reduction(name):
    def call(lib, log_probs, labels, mask, reference):
        rest = objective_and_reference(lib, name, reference)
        options = [{"reduction": each} for each in ("mean", "sum", "none")] + [{"denominator": 7.0}]
        return [lib.preference_loss(log_probs, mask, **rest, **each) for each in options]

    _, constants, log_probs = make_preference_problem()
    assert_parity(Api(None), call, {"log_probs": log_probs}, constants)


# DPO's loss types differ only in a function of the two rewards, which the implementations share.
@pytest.mark.wide(4)
@pytest.mark.parametrize(
    ("api", "name"),
    [
        (implementation, name)
        for turn, (name, (_, options)) in enumerate(OBJECTIVES.items())
        for side, implementation in enumerate(("xla", "triton"))
        if "loss_type" not in options or turn % 2 == side
    ],
    indirect=["api"],
)
def test_linear_preference_loss(api, name):
    """A chunk of 32 holds one pair, or two where few of their tokens count."""
    assert_parity(api, linear_call(name, chunk_size=32), *make_preference_problem()[:2])


@pytest.mark.wide
@pytest.mark.parametrize("chunk_size", [None, 22, 9], ids=["default", "one_pair", "part_of_a_row"])
def test_any_chunk_with_a_summed_reference_and_an_empty_row(api, chunk_size):
    inputs, constants, _ = make_preference_problem()
    constants["reference"] = np.nansum(constants["reference"], axis=-1)
    constants["mask"][3, 0], constants["reference"][3, 0] = False, np.nan
    assert_parity(api, linear_call("conservative", chunk_size=chunk_size), inputs, constants)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bits(api, dtype):
    inputs, constants, _ = make_preference_problem(dtype)
    call = linear_call("conservative", chunk_size=32)
    assert_parity(api, call, inputs, constants, output_tolerance=1e-4)


def test_float64_stays_float64():
    with jax.enable_x64(True):
        problem = make_preference_problem(np.float64)[:2]
        assert (
            assert_parity(Api(None), linear_call("orpo"), *problem)["output"][0].dtype == "float64"
        )


@pytest.mark.wide
def test_the_objective_s_numbers_get_their_gradients(api):
    def call(lib, hidden, kernel, bias, numbers, labels, mask, reference):
        beta, gamma, smoothing, weight = numbers
        objective = lib.objectives.simpo(beta, gamma, label_smoothing=smoothing, nll_weight=weight)
        head = lib.Head(kernel, bias)
        return lib.linear_preference_loss(
            hidden, head, labels, objective, where=mask, chunk_size=32
        )

    inputs, constants, _ = make_preference_problem()
    inputs["numbers"] = np.array([2, 0.5, 0.1, 0.3], np.float32)
    assert np.all(assert_parity(api, call, inputs, constants)["gradient"]["numbers"] != 0)


@pytest.mark.slow
@hypothesis.given(
    pairs=st.lists(st.integers(1, 4), min_size=1, max_size=2),
    length=st.integers(1, 8),
    chunk=st.integers(1, 40),
    seed=st.integers(0),
)
def test_any_shape_mask_and_chunk(pairs, length, chunk, seed):
    problem = make_preference_problem(shape=(*pairs, 2, length), features=8, seed=seed)
    call = linear_call("cpo", chunk_size=chunk)
    assert_parity(Api(None), lambda *args, **arrays: call(*args, **arrays)[0], *problem[:2])


@pytest.mark.parametrize("is_summed", [False, True])
@pytest.mark.parametrize("kl", [-1.0, 5.0])
def test_kto_loss(is_summed, kl):
    def call(lib, log_probs, mask, reference, desirable):
        options = {"kl": kl, "beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
        return [
            lib.kto_loss(log_probs, mask, desirable, ref_log_probs=reference, **options, **each)
            for each in ({}, {"denominator": 7.0})
        ]

    _, constants, log_probs = make_preference_problem()
    reference = np.nansum(constants["reference"], -1) if is_summed else constants["reference"]
    desirable = np.array([[1, 0], [1, 0], [1, 0], [1, 1], [1, 0]], bool)
    constants = {"mask": constants["mask"], "reference": reference, "desirable": desirable}
    assert_parity(Api(None), call, {"log_probs": log_probs}, constants)
