"""Values and every gradient against the token-by-token form in float64."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedjax
import torch_ref
from fusedjax.ops.delta_rule import xla as chunked_form
from tests.ops.delta_rule.problems import OPS, conv, conv_problem, delta_problem, delta_rule, ragged
from tests.parity import TOLERANCES, Api, assert_parity


def tolerance(api, op, dtype):
    """The delta rule's kernels round to 16 bits before each matmul, of which six are in a row."""
    is_chained = api.implementation == "triton" and op == "delta_rule" and dtype != jnp.float32
    return TOLERANCES[jnp.dtype(dtype).name] * (2 if is_chained else 1)


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_packed_rows_with_a_state(api, op):
    call, problem = OPS[op]
    assert_parity(api, call, problem((3, 150)), {"segment_ids": ragged(150)})


@pytest.mark.wide
def test_whole_rows_with_more_key_heads_and_several_blocks_of_values(api):
    inputs = delta_problem((1, 131), heads=(2, 4), dims=(5, 70), has_state=False)
    assert_parity(api, functools.partial(delta_rule, normalize_qk=False, scale=0.7), inputs, {})


@pytest.mark.wide
def test_a_few_tokens_as_in_decoding(api):
    assert_parity(api, delta_rule, delta_problem((3, 8)), {"segment_ids": ragged(8)})


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_one_token_with_no_batch_axis(api, op):
    call, problem = OPS[op]
    assert_parity(api, call, problem((1,)), {})


def test_xla_across_its_outer_steps_with_a_chunk_of_filling(monkeypatch):
    monkeypatch.setattr(chunked_form, "_CHUNK", 4)
    monkeypatch.setattr(chunked_form, "_CHUNKS_A_STEP", 3)
    assert_parity(Api("xla"), delta_rule, delta_problem((3, 25)), {"segment_ids": ragged(25)})


@pytest.mark.wide
@pytest.mark.parametrize("width", [1, 2, 7])
def test_other_widths_with_no_bias_or_activation(api, width):
    inputs = conv_problem((3, 1, 9), width=width, has_state=width > 1)
    del inputs["bias"]
    call = functools.partial(conv, activation=None)
    assert_parity(api, call, inputs, {"segment_ids": ragged(9)[:, None]})


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("op", OPS)
def test_narrow_dtypes(api, op, dtype):
    call, problem = OPS[op]
    results = assert_parity(api, call, problem((1, 70), dtype=dtype), {}, tolerance(api, op, dtype))
    assert [each.dtype for each in results["output"]] == [
        dtype,
        dtype if op == "conv" else "float32",
    ]


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_float64_stays_float64(op):
    call, problem = OPS[op]
    with jax.enable_x64(True):
        inputs = {name: each.astype(np.float64) for name, each in problem((3, 70)).items()}
        assert_parity(Api("xla"), call, inputs, {"segment_ids": ragged(70)})


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_any_packing(api, op):
    call, problem = OPS[op]
    runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 40)), min_size=1, max_size=9)

    @settings(max_examples=3)
    @given(runs)
    def check(runs):
        ids = np.resize(np.repeat(*np.array([*runs, (1, 1)], np.int32).T), 70)
        assert_parity(api, call, problem((70,)), {"segment_ids": ids})

    check()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_heads_of_a_real_model(api, dtype):
    constants = {"segment_ids": ragged(300)}
    inputs = delta_problem((3, 300), (2, 4), (128, 128), dtype)
    assert_parity(api, delta_rule, inputs, constants, tolerance(api, "delta_rule", dtype))
    assert_parity(api, conv, conv_problem((3, 300), channels=1024, dtype=dtype), constants)


@pytest.mark.parametrize("name", ["causal_conv1d", "gated_delta_rule"])
def test_the_reference_has_the_same_arguments(name):
    ours, theirs = (
        inspect.signature(getattr(lib, name)).parameters for lib in (fusedjax, torch_ref)
    )
    assert list(ours) == [*theirs, "axes", "implementation"]
    assert all(ours[each].default == theirs[each].default for each in theirs)
