"""Logits so far below the rest that float16 cannot hold them, as a bias that bans tokens gives."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.losses.distillation.problems import WITH_LABELS, make_distillation_problem
from tests.losses.distillation.test_parity import linear_call
from tests.parity import assert_parity


def problem_with_bans(model, bias):
    inputs, constants = make_distillation_problem(jnp.bfloat16)
    biased = inputs if model == "student" else constants["teacher"]
    biased["bias"] = biased["bias"].astype(np.float32)
    # A few among others in their tile, and then a whole tile
    biased["bias"][[3, 77, *range(256, 300)]] = bias
    return inputs, constants | {"labels": np.minimum(constants["labels"], 2)}


@pytest.mark.wide
@pytest.mark.parametrize("bias", [-1e5, -1e9, -1e30])
@pytest.mark.parametrize(
    ("name", "model", "terms"),
    [
        ("forward_kl", "student", {}),
        ("forward_kl", "student", WITH_LABELS),
        ("reverse_kl", "teacher", WITH_LABELS),
    ],
)
def test_a_kl_to_tokens_that_one_model_bans(api, name, model, terms, bias):
    assert_parity(api, linear_call(name, **terms), *problem_with_bans(model, bias))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "model"),
    [("forward_kl", "teacher"), ("reverse_kl", "student"), ("jsd", "student"), ("tvd", "teacher")],
)
def test_divergences_that_bans_cannot_make_large(api, name, model):
    assert_parity(api, linear_call(name), *problem_with_bans(model, -1e9))


def test_a_kl_to_a_teacher_whose_scale_spreads_its_logits(api):
    call = linear_call("reverse_kl", teacher_head={"scale": 1e5})
    assert_parity(api, call, *make_distillation_problem(jnp.bfloat16))
