"""Inputs on which preference losses overflow, or count what they should not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import objectives
from tests.losses.preference.problems import OBJECTIVES, objective_and_reference
from tests.parity import assert_parity


def is_finite(tree):
    return all(np.isfinite(each).all() for each in jax.tree.leaves(tree))


@pytest.mark.wide(4)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_huge_margins_certainty_and_empty_rows_stay_finite(name):
    log_probs = jnp.array([[-2000.0, -1.0], [-1.0, -2000.0], [0.0, 0.0], [-1.0, jnp.nan]])[
        ..., None
    ]
    rest = objective_and_reference(fusedjax, name, jnp.zeros((4, 2)))

    def loss(log_probs):
        return fusedjax.preference_loss(log_probs, ~jnp.isnan(log_probs), **rest)

    assert is_finite(jax.jit(jax.value_and_grad(loss, has_aux=True))(log_probs))


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(2, 2, 3), (0, 2, 3), (2, 2, 0)])
def test_no_counted_token_gives_zero(api, shape):
    def loss(hidden, kernel):
        labels, objective = jnp.full(shape, -100), objectives.dpo(nll_weight=1.0)
        reference = jnp.full(shape[:2], jnp.nan)
        return api.linear_preference_loss(
            hidden, kernel, labels, objective, ref_log_probs=reference
        )

    differentiate = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
    results = differentiate(jnp.full((*shape, 4), jnp.nan), jnp.ones((4, 5)))
    assert not any(np.any(each) for each in jax.tree.leaves(results))


def test_a_traced_label_past_the_vocabulary_gives_nan(api):
    arrays = jnp.ones((1, 2, 1, 4)), jnp.ones((4, 3)), jnp.array([[[0], [3]]])
    hinge, reference = objectives.dpo(loss_type="hinge"), jnp.zeros((1, 2))
    assert jnp.isnan(
        jax.jit(api.linear_preference_loss)(*arrays, hinge, ref_log_probs=reference)[0]
    )


def test_long_rows_keep_the_digits_of_a_small_change():
    """Each row sums to about -20,000, where float32's step is 0.002."""
    reference = np.random.default_rng(0).uniform(-7, -3, (1, 2, 4096)).astype(np.float32)
    log_probs = reference.copy()
    log_probs[0, 0, 0] += 2.0**-14
    _, metrics = fusedjax.preference_loss(
        log_probs, 1, objectives.dpo(1.0), ref_log_probs=reference
    )
    assert float(metrics["margin"]) == pytest.approx(2.0**-14, rel=0.01)


def test_discopop_with_a_wide_blend_stays_finite():
    def call(lib, log_probs, mask):
        objective = lib.objectives.dpo(loss_type="discopop", discopop_tau=2.0)
        return lib.preference_loss(log_probs, mask, objective, ref_log_probs=0 * mask)[0]

    inputs = {"log_probs": np.array([[[-2000.0], [-1.0]]], np.float32)}
    assert is_finite(assert_parity(fusedjax, call, inputs, {"mask": np.ones((1, 2, 1))}))


def test_minus_one_is_undesirable():
    def loss(desirable):
        zeros, ones = jnp.zeros((2, 1)), jnp.ones((2, 1))
        return fusedjax.kto_loss(ones, ones, jnp.array(desirable), ref_log_probs=zeros)[0]

    assert loss([1, -1]) == loss([True, False]) != loss([True, True])
