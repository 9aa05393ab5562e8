"""Experts in float8, against a reference that rounds alike."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fusedjax
from fusedjax import Axes
from fusedjax._runtime import hardware
from fusedjax.ops.moe import float8
from tests.ops.moe import test_experts
from tests.ops.moe.test_experts import problem
from tests.parity import assert_close, assert_parity, relative_error, run_both

FLOAT8 = jnp.float8_e4m3fn
mixture = functools.partial(test_experts.mixture, matmul_dtype=FLOAT8)
# Hopper sums up to 128 terms in about 14 bits, which leaves one product up to about 3e-4 off. A
# few of its results then round the other way in the next, as more do after a rounding to bfloat16.
# Both bounds are well below the 4% by which one product in float8 differs from the exact one.
ONE_PRODUCT, CHAINED = (2e-3, 0.02) if hardware.find_gpu() else (1e-5, 1e-5)
CHAINED_IN_BFLOAT16 = 0.03


@pytest.mark.wide
def test_values_and_gradients(api):
    inputs, ids = problem((30,), features=80, width=48, experts=3, k=2)
    # Each expert's weights need scales of their own.
    inputs["down"] *= np.float32([1, 2**-20, 1])[:, None, None]
    call = functools.partial(mixture, activation="gpt_oss")
    actual = assert_parity(api, call, inputs, {"ids": ids}, CHAINED)
    exact = call(api, **inputs, ids=ids, matmul_dtype=None)
    assert 0.03 < relative_error(actual["output"], exact) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("has_float8", [True, False])
def test_odd_sizes_in_bfloat16_with_an_idle_expert(name_implementation, monkeypatch, has_float8):
    api = name_implementation("triton")
    if not has_float8:
        monkeypatch.setattr(float8, "_FIRST_WITH_FLOAT8", 1000)
    inputs, ids = problem((2, 37), features=45, width=131, experts=4, dtype=jnp.bfloat16)
    assert_parity(api, mixture, inputs, {"ids": np.where(ids == 2, 0, ids)}, CHAINED_IN_BFLOAT16)


@pytest.mark.slow
def test_grouped_matmul_has_scales_for_each_row_and_each_expert(api):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((150, 144), np.float32) * np.float32([1e-6, 1, 1e6] * 50)[:, None]
    kernel = rng.standard_normal((3, 144, 40), np.float32)
    kernel *= np.float32([1e-6, 1, 1e6])[:, None, None]
    x[140:] = np.nan

    def call(lib, x, kernel, sizes):
        return lib.grouped_matmul(x, kernel, sizes, matmul_dtype=FLOAT8)

    actual, expected = run_both(
        api, call, {"x": x, "kernel": kernel}, {"sizes": np.array([97, 0, 43])}
    )
    assert_close(actual, expected, ONE_PRODUCT)
    assert_close(actual["output"][:97:3], expected["output"][:97:3], ONE_PRODUCT)
    assert_close(actual["gradient"]["x"][:97], expected["gradient"]["x"][:97], ONE_PRODUCT)


@pytest.mark.slow
def test_adapters_on_four_bits_stay_out_of_float8(api):
    inputs, ids = problem((20,), features=64, width=64, experts=3, biased=False)
    stacks = {name: inputs.pop(name) for name in ("gate_up", "down")}
    rng = np.random.default_rng(1)
    shapes = {"a": (64, 4), "b": (4, 128), "c": (64, 4), "d": (4, 64)}
    inputs |= {x: rng.standard_normal((3, *shapes[x]), np.float32) / 4 for x in shapes}

    def call(lib, a, b, c, d, stacks, **arrays):
        packed = {name: lib.quantize_nf4(each) for name, each in stacks.items()}
        return mixture(lib, **arrays, **packed, gate_up_lora=(a, b), down_lora=(c, d))

    assert_parity(api, call, inputs, {"ids": ids, "stacks": stacks}, CHAINED)


@pytest.mark.slow
def test_padding_reaches_no_scale(api):
    inputs, ids = problem(features=32)
    ids[::3] = -1
    dirty = {name: each.copy() for name, each in inputs.items()}
    dirty["x"][::3], dirty["x"][::6], dirty["weights"][ids < 0] = np.nan, 1e30, np.inf

    @jax.jit
    def both(inputs):
        output, pull_back = jax.vjp(lambda each: mixture(api, **each, ids=ids), inputs)
        return output, pull_back(inputs["x"])

    got = both(dirty)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(got))
    jax.tree.map(np.testing.assert_array_equal, got, both(inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [((3000,), 512, 384, 16, 4), ((700,), 360, 360, 32, 4), ((16,), 512, 256, 64, 8)],
    ids=str,
)
def test_real_tiles_give_the_same_bits_twice(name_implementation, sizes):
    inputs, ids = problem(*sizes, dtype=jnp.bfloat16)
    api = name_implementation("triton")
    first = assert_parity(api, mixture, inputs, {"ids": ids}, CHAINED_IN_BFLOAT16)
    again = run_both(api, mixture, inputs, {"ids": ids})[0]
    jax.tree.map(np.testing.assert_array_equal, first, again)


@pytest.mark.gpu
def test_long_sums_of_one_sign_are_added_in_float32(name_implementation):
    """Hopper's own running sum would drop the low bits of each later term."""
    api, rng = name_implementation("triton"), np.random.default_rng(0)
    x, kernel, cotangent = (
        jnp.asarray(rng.integers(8, 16, shape, np.int8), jnp.bfloat16)  # float8 holds these.
        for shape in ((16_384, 16_384), (1, 16_384, 256), (16_384, 256))
    )
    call = functools.partial(api.grouped_matmul, group_sizes=[len(x)], matmul_dtype=FLOAT8)
    output, pull_back = jax.vjp(call, x, kernel)
    assert_close(output[:64], np.float64(x[:64]) @ np.float64(kernel[0]), 6e-3)
    assert_close(
        pull_back(cotangent)[1][0, :64], np.float64(x[:, :64].T) @ np.float64(cotangent), 6e-3
    )


@pytest.mark.slow
def test_split_experts_give_one_devices_gradients():
    axes = Axes(batch=("a", "b"), experts=("b", "c"))
    inputs, ids = problem((8, 24), features=8, width=4, experts=8)
    tokens = jax.P(axes.batch)
    specs = {name: tokens if name in ("x", "weights") else jax.P(axes.experts) for name in inputs}

    @functools.partial(jax.jit, static_argnums=2)
    def both(inputs, ids, axes=None):
        options = {"ids": ids, "axes": axes, "implementation": "xla"}
        output, pull_back = jax.vjp(lambda each: mixture(fusedjax, **each, **options), inputs)
        return output, pull_back(inputs["x"])

    cpus = jax.devices("cpu")
    want = both(*jax.device_put((inputs, ids), cpus[0]))
    with jax.set_mesh(jax.make_mesh((2, 2, 2), tuple("abc"), 3 * (AxisType.Auto,), devices=cpus)):
        got = both(*jax.device_put((inputs, ids), (specs, tokens)), axes)
    # In the weights' gradients each device has its own scales, which round tiny values otherwise.
    assert_close(got, want, 1e-4)


def test_another_dtype_is_refused():
    inputs, ids = problem()
    with pytest.raises(ValueError, match=r"`matmul_dtype` must be jnp\.float8_e4m3fn or None"):
        mixture(fusedjax, **inputs, ids=ids, matmul_dtype=jnp.bfloat16)


def test_float16s_largest_values_stay_finite(api):
    x, kernel = jnp.array([[64_000, 0]], jnp.float16), jnp.full((1, 2, 1), 2**-4, jnp.float16)
    y = api.grouped_matmul(x, kernel, jnp.array([1]), matmul_dtype=jnp.float8_e4m3fn)
    assert_close(y, np.array([[4096.0]]), 1e-3)
