"""Policy losses, their metrics and their gradients against the float64 reference."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import fusedjax
import torch_ref
from fusedjax._base import sequences
from tests.losses.policy.problems import (
    OBJECTIVES,
    SEGMENTS,
    make_objective,
    make_policy_problem,
    make_rollout,
)
from tests.parity import Api, assert_close, assert_parity

PACKING = pytest.mark.parametrize("is_packed", [False, True], ids=["rows", "packed"])


def linear_call(name, **options):
    def call(lib, hidden, kernel, bias, labels, fields):
        arguments = (labels, make_rollout(lib, fields), make_objective(lib, name))
        return lib.linear_policy_loss(hidden, lib.Head(kernel, bias), *arguments, **options)

    return call


def given_log_probs(is_packed):
    _, constants, log_probs = make_policy_problem(is_packed=is_packed)
    entropy = np.random.default_rng(2).uniform(0, 3, log_probs.shape)
    inputs = {"log_probs": log_probs, "entropy": entropy}
    mask = constants["fields"]["mask"]
    inputs = {key: np.where(mask, each, np.nan).astype("float32") for key, each in inputs.items()}
    return inputs, {"fields": constants["fields"]}


@pytest.mark.wide
@PACKING
def test_the_rollouts_are_clipped_on_both_sides(is_packed):
    inputs, constants = given_log_probs(is_packed)
    rollout = make_rollout(fusedjax, constants["fields"])
    advantages = np.broadcast_to(rollout.advantages.reshape(4, -1), rollout.mask.shape)
    for name in ("grpo", "gspo"):
        _, metrics = fusedjax.policy_loss(
            inputs["log_probs"], rollout, make_objective(fusedjax, name), reduction="none"
        )
        is_clipped = np.asarray(metrics["clip_ratio"]) > 0
        assert set(np.sign(advantages[is_clipped])) == {-1, 1}
        assert is_clipped.sum() < 0.8 * rollout.mask.sum()


@pytest.mark.wide(3)
@PACKING
@pytest.mark.parametrize("name", OBJECTIVES)
def test_policy_loss_under_each_reduction(name, is_packed):
    def call(lib, log_probs, entropy, fields):
        arguments = (log_probs, make_rollout(lib, fields), make_objective(lib, name))
        options = [{"reduction": each} for each in ("mean", "sum", "none")] + [{"denominator": 7.0}]
        return [lib.policy_loss(*arguments, entropy=entropy, **each) for each in options]

    assert_parity(Api(None), call, *given_log_probs(is_packed))


@pytest.mark.wide(4)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_linear_policy_loss(api, name):
    """A chunk of 40 holds two rows, or more where few of their tokens count."""
    is_packed = list(OBJECTIVES).index(name) % 2 == (api.implementation == "triton")
    inputs, constants, _ = make_policy_problem(is_packed=is_packed, temperature=0.7)
    # VESPO's weight is the cube of a whole row's ratio, so it magnifies the logits' rounding.
    # `torch_ref` in float32 is up to 6e-5 from itself in float64 on such problems.
    tolerance = 5e-5 if name == "vespo" else None
    # LUSPO's loss here is 0.2, from terms whose sizes add up to 7.7. A GPU's is off by 1.1e-5.
    of_loss = 2e-5 if name == "luspo" else None
    call = linear_call(name, temperature=0.7, chunk_size=40)
    assert_parity(api, call, inputs, constants, tolerance=tolerance, output_tolerance=of_loss)


@pytest.mark.wide
@pytest.mark.parametrize("chunk_size", [None, 19, 7], ids=["default", "one_row", "part_of_a_row"])
def test_sequence_level_with_any_chunk(api, chunk_size):
    inputs, constants, _ = make_policy_problem(is_packed=True)
    call = linear_call("gspo", chunk_size=chunk_size, return_entropy=True)
    assert "entropy" in assert_parity(api, call, inputs, constants)["output"][1]


def test_the_copies_that_fill_a_chunk_do_not_join_its_only_sequence():
    inputs, constants, _ = make_policy_problem(shape=(1, 19))
    assert not constants["fields"]["mask"].all()
    assert_parity(Api(None), linear_call("sapo_sequence"), inputs, constants)


def test_long_packed_rows_sum_their_sequences_by_a_scan(monkeypatch):
    monkeypatch.setattr(sequences, "MOST_COMPARISONS", 0)
    inputs, constants, _ = make_policy_problem(is_packed=True)
    assert_parity(Api(None), linear_call("gspo", chunk_size=41), inputs, constants)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bits(api, dtype):
    inputs, constants, _ = make_policy_problem(dtype)
    call = linear_call("gspo", chunk_size=40, return_entropy=True)
    assert_parity(api, call, inputs, constants, output_tolerance=1e-4)


def test_float64_stays_float64():
    with jax.enable_x64(True):
        inputs, constants, _ = make_policy_problem(np.float64, is_packed=True)
        results = assert_parity(Api(None), linear_call("luspo"), inputs, constants)
    assert results["output"][0].dtype == np.float64


def test_on_policy_with_no_optional_field(api):
    inputs, constants, _ = make_policy_problem()
    constants["fields"] = {name: constants["fields"][name] for name in ("mask", "advantages")}
    assert_parity(api, linear_call("gspo_token"), inputs, constants)


@pytest.mark.wide
def test_the_objective_s_numbers_get_their_gradients(api):
    def call(lib, hidden, kernel, bias, numbers, labels, fields):
        low, high, beta, coefficient, divisor = numbers
        objective = lib.objectives.grpo(low, high, beta=beta, entropy_coef=coefficient)
        arguments = (lib.Head(kernel, bias), labels, make_rollout(lib, fields), objective)
        return lib.linear_policy_loss(hidden, *arguments, denominator=divisor, chunk_size=32)

    inputs, constants, _ = make_policy_problem()
    inputs["numbers"] = np.array([0.2, 0.3, 0.1, 0.05, 6], np.float32)
    assert np.all(assert_parity(api, call, inputs, constants)["gradient"]["numbers"] != 0)


@pytest.mark.slow
@hypothesis.given(
    rows=st.integers(1, 6), length=st.integers(1, 12), chunk=st.integers(1, 30), seed=st.integers(0)
)
def test_any_shape_mask_and_chunk(rows, length, chunk, seed):
    inputs, constants, _ = make_policy_problem(shape=(rows, length), features=8, seed=seed)
    hypothesis.assume(constants["fields"]["mask"].any())
    assert_parity(Api(None), linear_call("luspo", chunk_size=chunk), inputs, constants)


@PACKING
@pytest.mark.parametrize("scope", ["token", "sequence"])
@pytest.mark.parametrize("action", ["truncate", "mask"])
def test_sampler_ratio(scope, action, is_packed):
    fields = make_policy_problem(is_packed=True)[1]["fields"]
    old = fields["old_log_probs"]
    arrays = (old, old + (fields["sampler_log_probs"] - old) / 4, fields["mask"])
    options = {"mode": f"{scope}_{action}", "low": 0.85, "high": 1.1}
    actual = fusedjax.sampler_ratio(*arrays, segment_ids=SEGMENTS if is_packed else None, **options)
    segments = torch.tensor(SEGMENTS) if is_packed else None
    tensors = (torch.tensor(each.astype(float)) for each in arrays)
    assert_close(actual, torch_ref.sampler_ratio(*tensors, segment_ids=segments, **options).numpy())


@pytest.mark.parametrize("scale", ["group", "batch", None])
def test_group_advantages(scale):
    rewards = np.random.default_rng(0).standard_normal((2, 12)).astype(np.float32) + 100
    rewards[0, 1] = rewards[1, :3] = np.nan
    options = {"group_size": 4, "scale": scale}
    expected = torch_ref.group_advantages(torch.tensor(rewards).double(), **options).numpy()
    assert_close(fusedjax.group_advantages(rewards, **options), expected)


@PACKING
def test_shift(is_packed):
    fields = make_policy_problem(is_packed=is_packed)[1]["fields"]
    actual = vars(make_rollout(fusedjax, fields).shift())
    expected = vars(make_rollout(torch_ref, jax.tree.map(torch.tensor, fields)).shift())
    for name in fields:
        np.testing.assert_array_equal(actual[name], expected[name], name)
