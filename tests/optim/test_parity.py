"""The way that the weights travel, beside float64's. Comparing the weights would hide it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from fusedjax import optim
from tests.optim.runs import every_width, normal, reference, run, wide
from tests.parity import assert_close, relative_error

OPTIONS = {"b1": 0.8, "b2": 0.99, "eps": 0.01, "weight_decay": 0.3}


def test_the_reference_is_pytorchs_adamw():
    weight, gradients = torch.tensor(wide(normal(9)), requires_grad=True), wide(normal(5, 9))
    optimizer = torch.optim.AdamW([weight], 0.1, (0.8, 0.99), 0.01, 0.3)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert_close(reference(normal(9), gradients, 0.1, **OPTIONS), weight.detach().numpy(), 1e-14)


@pytest.mark.parametrize("options", [{}, OPTIONS, {"b1": 0.0, "b2": 0.0}], ids=str)
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.15), (16, 6e-3), (32, 1e-5)])
def test_float32_weights_follow_float64(bits, tolerance, options):
    sizes = np.logspace(-6, 3, 37, dtype=np.float32)[:, None]
    start, gradients = normal(37, 45) / 8, (normal(40, 37, 45, seed=1) + 0.3) * sizes
    rate = optax.linear_schedule(0.02, 0.005, 40)
    end, _ = run(optim.adamw(rate, **options, moment_bits=bits), start, gradients)
    expected = reference(start, gradients, lambda count: 0.02 - 0.015 * count / 40, **options)
    assert_close(end - start, expected - start, tolerance)


@every_width
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_weights_follow_float64_on_average(dtype, bits):
    # Each row is one problem, rounded 4,096 ways. The last two lie among float16's subnormals.
    start = np.array([0.5, -0.11, 0.0312, 0.02, -3e-3, 2e-5, 0], dtype)
    gradients = np.asarray(normal(100, 7) + np.array([1, 1, -1, 1, -1, 1, -1]), dtype)
    copies = (np.repeat(each[..., None], 4096, -1) for each in (start, gradients))
    end, _ = run(optim.adamw(1e-4, weight_decay=0.5, moment_bits=bits), *copies)
    expected = reference(start, gradients, 1e-4, weight_decay=0.5)
    assert end.dtype == dtype
    np.testing.assert_allclose(wide(end).mean(1) - wide(start), expected - wide(start), rtol=0.03)


def test_float64_weights_keep_steps_that_float32_would_lose():
    start, gradients = wide(normal(33)), wide(normal(5, 33, seed=1))
    with jax.enable_x64(True):
        end, _ = run(optim.adamw(1e-9, moment_bits=32), start, gradients)
    assert end.dtype == np.float64
    assert_close(wide(end) - start, reference(start, gradients, 1e-9) - start)


@pytest.mark.parametrize(
    "mask",
    [{"a": {"x": True, "y": True}, "b": False}, {"a": True, "b": np.False_}, "function"],
    ids=["tree", "prefix", "function"],
)
def test_the_mask_chooses_what_decays(mask):
    if mask == "function":

        def mask(params):
            return jax.tree.map(lambda weight: weight.ndim > 1, params)

    start = {"a": {"x": normal(2, 3), "y": normal(3, 2)}, "b": normal(3)}
    gradients = jax.tree.map(lambda each: np.zeros((2, *each.shape), np.float32), start)
    decay = optax.linear_schedule(0.5, 0.25, 1)
    end, _ = run(optim.adamw(1.0, weight_decay=decay, mask=mask), start, gradients)
    assert_close(end["a"], jax.tree.map(lambda each: each * 0.5 * 0.75, start["a"]))
    assert relative_error(end["b"], start["b"]) == 0
