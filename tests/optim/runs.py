"""Runs many steps of an optimizer, and of the reference, on given gradients."""

import jax
import numpy as np
import optax
import pytest
import torch

import torch_ref

every_width = pytest.mark.parametrize("bits", [8, 16, 32])
narrow_widths = pytest.mark.parametrize("bits", [8, 16])


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def wide(array):
    return np.asarray(array, np.float64)


def stepper(optimizer):
    def step(weights, state, gradients):
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    return step


def run(optimizer, weights, gradients, state=None):
    """Returns the weights and the state after a step for each row of `gradients`."""
    step = stepper(optimizer)

    @jax.jit
    def steps(weights, state, gradients):
        start = weights, optimizer.init(weights) if state is None else state
        return jax.lax.scan(lambda carry, each: (step(*carry, each), None), start, gradients)[0]

    return steps(weights, state, gradients)


def reference(weight, gradients, *args, **options):
    """Returns the weight that float64 would reach."""
    weight, gradients = (torch.tensor(wide(each)) for each in (weight, gradients))
    return torch_ref.optim.adamw(weight, gradients, *args, **options).numpy()


def assert_same_bits(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(wide(got), wide(want))
