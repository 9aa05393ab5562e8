import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fusedjax import optim

WEIGHTS = {"w": np.ones(3, jnp.bfloat16)}


def take_a_step(optimizer, gradients=WEIGHTS, params=WEIGHTS):
    optimizer.update(gradients, optimizer.init(WEIGHTS), params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moment_bits": 4}, "`moment_bits` must be 8, 16 or 32. Received 4. Pass 8"),
        ({"moment_bits": 8.0}, "must be 8, 16 or 32. Received 8.0"),
        ({"moment_bits": "8"}, "must be 8, 16 or 32. Received '8'"),
        ({"b1": -0.1}, "`b1` must be at least 0 and below 1. Received -0.1"),
        ({"b2": 1}, "`b2` must be at least 0 and below 1. Received 1. To average"),
        ({"b1": (0.9, 0.999)}, "`b1` must be a single number"),
        ({"eps": -1}, "`eps` must be finite and at least 0. Received -1"),
        ({"learning_rate": None}, "`learning_rate` must be a number. Received None"),
        ({"learning_rate": -1}, "`learning_rate` must be finite and at least 0"),
        ({"weight_decay": np.nan}, "`weight_decay` must be finite"),
        ({"mask": {"v": True}}, "`mask` must have the structure .* Received .*'v'.* A function"),
        ({"mask": {"w": np.ones(3, bool)}}, r"one boolean for each array. .* shape \(3,\)"),
        ({"mask": {"w": "decay"}}, "one boolean for each array. .*'decay'"),
    ],
    ids=str,
)
def test_wrong_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        take_a_step(optim.adamw(**{"learning_rate": 1e-3} | options))


def test_wrong_arrays():
    optimizer = optim.adamw(1e-3)
    with pytest.raises(ValueError, match=r"needs the parameters.*`update\(gradients, state, par"):
        take_a_step(optimizer, params=None)
    with pytest.raises(ValueError, match=r"`updates\['w'\]` must have the shape of `params\['w'"):
        take_a_step(optimizer, gradients={"w": np.ones((2, 3), np.float32)})
    with pytest.raises(TypeError, match=r"Received int32 .* at `params\['ids'\]`. Leave out"):
        optimizer.init({"ids": np.ones(3, np.int32)})


def test_injecting_says_what_to_pass():
    # Optax would round `b2` to 1, and every weight would become NaN.
    with pytest.raises(TypeError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(optim.adamw)(1e-3).init(WEIGHTS)
    optimizer = optax.inject_hyperparams(optim.adamw, hyperparam_dtype=jnp.float32)(1e-3)
    with pytest.raises(TypeError, match='static_args="moment_bits"'):
        jax.jit(optimizer.init)(WEIGHTS)
    optimizer = optax.inject_hyperparams(optim.adamw, "moment_bits", jnp.float32)(1e-3)
    jax.eval_shape(optimizer.init, WEIGHTS)
