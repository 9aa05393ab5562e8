import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import optim
from tests.optim.runs import (
    assert_same_bits,
    every_width,
    narrow_widths,
    normal,
    reference,
    run,
    stepper,
    wide,
)
from tests.parity import assert_close


@every_width
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_steps_do_not_vanish(dtype, bits):
    ones = np.ones((1000, 4096), dtype)
    end, _ = run(optim.adamw(1e-5, moment_bits=bits), ones[0], ones)
    assert wide(end).mean() == pytest.approx(0.99, abs=3e-4)


def test_steps_below_float16s_least_number_do_not_vanish():
    start = np.repeat(np.array([[0], [3e-5], [-3e-5], [2.0**-14]], np.float16), 4096, 1)
    end, _ = run(optim.adamw(1e-8), start, np.ones((100, *start.shape), np.float16))
    np.testing.assert_allclose((wide(end) - wide(start)).mean(1), -1e-6, rtol=0.02)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.12), (16, 0.01)])
def test_the_second_moment_does_not_stick(bits, tolerance):
    sizes = np.logspace(-5, 3, 256, dtype=np.float32)
    gradients = np.repeat(np.float32([1, 0.1]), [1000, 3000])[:, None] * sizes
    start = np.zeros_like(sizes)
    # Only the last 100 steps move the weights. A stuck moment would make them 4 times too short.
    options = {"learning_rate": lambda count: 1.0 * (count >= 3900), "weight_decay": 0}
    end, _ = run(optim.adamw(**options, moment_bits=bits), start, gradients)
    assert_close(end, reference(start, gradients, **options), tolerance)


@narrow_widths
def test_rare_small_gradients_beside_large_ones_take_steps_of_the_right_size(bits):
    gradients = normal(300, 2048)
    is_seen = np.random.default_rng(1).random((300, 1024)) < 0.01
    gradients[:, ::2] *= 1e4
    gradients[:, 1::2] *= 1e-6 * is_seen
    start = np.zeros(2048, np.float32)
    end, _ = run(optim.adamw(1.0, moment_bits=bits), start, gradients)
    rare, expected = wide(end)[1::2], reference(start, gradients, 1.0)[1::2]
    assert rare @ expected / (expected @ expected) == pytest.approx(1, abs=0.03)
    assert_close(rare, expected, {8: 0.3, 16: 0.01}[bits])
    assert not rare[~is_seen.any(0)].any()


@every_width
def test_no_size_of_gradient_blows_up_a_step(bits):
    sizes = np.logspace(-37, 37, 1024, dtype=np.float32)
    gradients = np.float32([1] * 10 + [0] * 10)[:, None] * sizes
    end, _ = run(optim.adamw(1.0, moment_bits=bits), np.zeros_like(sizes), gradients)
    # Past 8 bits' largest second moment, only the clipped ratio bounds the momentum.
    most = np.where((sizes > 1e7) & (bits == 8), 200, 25)
    assert ((-most < end) & (end <= 0)).all()


@every_width
def test_zero_gradients_change_no_bit(bits):
    start = [normal(99, dtype=dtype) for dtype in (jnp.bfloat16, jnp.float16, np.float32)]
    gradients = [np.zeros((50, 99), each.dtype) for each in start]
    assert_same_bits(
        run(optim.adamw(1, weight_decay=0, moment_bits=bits), start, gradients)[0], start
    )


@every_width
def test_a_nan_reaches_its_own_weight_alone(bits):
    # The second is the NaN that a GPU makes.
    nans = np.uint32([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    gradients = np.float32([[*nans, np.inf, 1]])
    start = [np.ones(5, dtype) for dtype in (jnp.bfloat16, jnp.float16)]
    for end in run(optim.adamw(0.5, moment_bits=bits), start, [gradients] * 2)[0]:
        np.testing.assert_allclose(wide(end), [np.nan] * 4 + [0.5], rtol=0.01)


@every_width
def test_any_shapes_and_mixed_dtypes(bits):
    start = {
        "scalar": normal(dtype=jnp.bfloat16),
        "empty": normal(3, 0, dtype=jnp.bfloat16),
        "odd": normal(3, 1, 7, 5, dtype=np.float16),
        "wide": normal(11),
        "nothing": None,
    }
    gradients = jax.tree.map(lambda each: normal(*each.shape, seed=1), start)
    gradients["wide"] = gradients["wide"].astype(jnp.bfloat16)
    optimizer = optim.adamw(0.5, moment_bits=bits)
    state = optimizer.init(start)
    updates, after = jax.jit(optimizer.update)(gradients, state, start)

    def types(tree):
        return jax.tree.map(lambda each: (each.shape, each.dtype), tree)

    assert types(updates) == types(start)
    assert types(after) == types(state)
    expected = jax.tree.map(lambda w, g: reference(w, g[None], 0.5) - wide(w), start, gradients)
    assert_close(updates, expected, 0.01)
    count = sum(each.size for each in jax.tree.leaves(start))
    assert sum(each.nbytes for each in jax.tree.leaves(state.moments)) == count * 2 * bits // 8
    assert optimizer.update({}, optimizer.init({}), {})[0] == {}


def test_arrays_elements_and_steps_round_independently():
    # Each step is half of the gap between the weights, so each rounding is a coin's toss.
    weights, optimizer = [jnp.full((256, 256), 1.5, jnp.bfloat16)] * 2, optim.adamw(2.0**-8)
    update = jax.jit(optimizer.update)
    (first, other), state = update(weights, optimizer.init(weights), weights)
    (second, _), _ = update(weights, state, weights)
    tosses = [first, other, second, first.T, np.roll(first, 1, 0), np.roll(first, 1, 1)]
    correlations = np.corrcoef([wide(each).ravel() for each in tosses])
    np.testing.assert_allclose(correlations, np.eye(6), atol=0.02)


@every_width
def test_a_leaf_of_over_four_billion_elements_compiles(bits):
    weight = jax.ShapeDtypeStruct((3, 2**16, 2**16), jnp.bfloat16)
    optimizer = optim.adamw(1e-5, moment_bits=bits)
    jax.jit(stepper(optimizer)).lower(
        weight, jax.eval_shape(optimizer.init, weight), weight
    ).compile()
