"""Products in float8, against a reference that rounds alike and against the exact product."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import fusedjax
from tests.models.helpers import shapes_in
from tests.models.meshes import AXES, make_mesh, moved, needs_eight_devices
from tests.parity import assert_close, assert_parity, assert_stacked_parity, relative_error

FLOAT8 = jnp.float8_e4m3fn
PLAIN = ((1,), (0,)), ((), ())
# Each operand is rounded by up to one part in 16.
FROM_EXACT = 0.06


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def multiply(lib, x, kernel, **options):
    return lib.float8_dot_general(x, kernel, (((x.ndim - 1,), (0,)), ((), ())), **options)


def both_passes(function, x, kernel, cotangent):
    y, pull_back = jax.vjp(function, x, kernel)
    return y, *pull_back(cotangent)


@pytest.mark.wide(6)
@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((2, 37, 45), (45, 131), (((2,), (0,)), ((), ()))),
        ((5, 7, 3, 8), (3, 8, 20), (((2, 3), (0, 1)), ((), ()))),
        ((9, 24), (24, 3, 8), PLAIN),
        ((16, 2, 9), (5, 16, 2), (((0,), (1,)), ((1,), (2,)))),
        ((33,), (33,), (((0,), (0,)), ((), ()))),
        ((4,), (3,), (((), ()), ((), ()))),
    ],
    ids=["odd", "two summed", "two kept", "batched", "vectors", "outer"],
)
def test_any_dimension_numbers(api, left, right, numbers):
    inputs = {"lhs": normal(*left), "rhs": normal(*right)[::-1].copy()}
    assert_parity(api, lambda lib, lhs, rhs: lib.float8_dot_general(lhs, rhs, numbers), inputs, {})


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(4096, 2048, 768), (1001, 333, 520), (65_536, 256, 128)])
def test_real_tiles_and_long_sums(api, sizes):
    tokens, features, width = sizes
    x = normal(tokens, features, dtype=jnp.bfloat16) + 1  # Its sums grow, and would lose bits.
    assert_parity(api, multiply, {"x": x, "kernel": normal(features, width, dtype=x.dtype)}, {})


def test_rows_and_columns_of_any_size_are_each_close(api):
    sizes = np.float32([1e-4, 1e4, 1e-15, 1e15, 1, 0])
    x, kernel = normal(6, 256) * sizes[:, None], normal(256, 6 * 64) * sizes.repeat(64)
    exact = (np.float64(x) @ kernel).reshape(6, 6, 64)
    actual = np.asarray(multiply(api, x, kernel)).reshape(exact.shape)
    errors = [relative_error(actual[i, j], exact[i, j]) for i in range(6) for j in range(6)]
    assert 0.01 < max(errors) < FROM_EXACT


def test_every_value_rounds_to_the_nearest_and_ties_to_even(api):
    every = np.arange(2**15, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    values = every[(every > 2**-12) & (every < 256)]
    values = np.concatenate([values, np.nextafter(values, 256), -values])
    x = np.stack([values, np.full_like(values, 128)], axis=1)  # Every row's scale is then 1.
    actual = multiply(api, x, np.float32([[1], [0]]))[:, 0]
    np.testing.assert_array_equal(actual, np.float32(values.astype(FLOAT8)))


def test_a_tiny_cotangent_needs_no_loss_scaling(api):
    arrays = normal(200, 64), normal(64, 48), 1e-20 * normal(200, 48)
    exact = both_passes(jnp.matmul, *arrays)
    assert_close(both_passes(functools.partial(multiply, api), *arrays), exact, FROM_EXACT)


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_a_row_that_is_not_finite_shows_and_reaches_no_other(api, wrong):
    x, kernel = normal(3, 32), normal(32, 8)
    expected = multiply(api, x, kernel)
    x[1, 5] = wrong
    actual = multiply(api, x, kernel)
    assert not np.isfinite(actual[1]).any()
    np.testing.assert_array_equal(actual[::2], expected[::2])


def test_the_result_has_the_preferred_dtype_and_gradients_their_inputs(api):
    x, kernel = normal(5, 32, dtype=jnp.bfloat16), normal(32, 8, dtype=jnp.bfloat16)
    wide = functools.partial(multiply, api, preferred_element_type=jnp.float32)
    found = both_passes(wide, x, kernel, normal(5, 8))
    assert [each.dtype for each in found] == [jnp.float32, jnp.bfloat16, jnp.bfloat16]
    assert_close(found[0], multiply(api, np.float32(x), np.float32(kernel)))


@pytest.mark.parametrize("shape", [(0, 32, 8), (3, 0, 8), (3, 32, 0)])
def test_empty_arrays(api, shape):
    arrays = normal(*shape[:2]), normal(*shape[1:]), normal(*shape[::2])
    found = both_passes(functools.partial(multiply, api), *arrays)
    jax.tree.map(np.testing.assert_array_equal, found, both_passes(jnp.matmul, *arrays))


def test_frozen_weights_cost_no_product_and_keep_no_input():
    x, kernel = normal(50, 32), normal(32, 8)

    def passes(x):
        y, pull_back = jax.vjp(lambda x: multiply(fusedjax, x, kernel), x)
        assert [each.shape for each in jax.tree.leaves(pull_back) if each.size] == [kernel.shape]
        return pull_back(y)

    assert sorted(shapes_in(jax.make_jaxpr(passes)(x).jaxpr, "dot_general")) == [(50, 8), (50, 32)]


def test_trained_weights_and_their_input_are_rounded_once_and_kept_in_float8(api):
    pull_back = jax.eval_shape(
        lambda *arrays: jax.vjp(functools.partial(multiply, api), *arrays)[1],
        *(normal(50, 32), normal(32, 8)),
    )
    kept = (each for each in jax.tree.leaves(pull_back) if each.size and each.dtype == FLOAT8)
    assert sorted(each.shape for each in kept) == [(32, 8), (32, 50)]


def test_adapters_on_4_bit_weights_are_not_rounded(api):
    inputs = {"x": normal(2, 9, 64), "lora_a": normal(64, 3), "lora_b": normal(3, 24)}

    def call(lib, x, lora_a, lora_b, kernel):
        weights = lib.quantize_nf4(kernel)
        if lib.xp is jnp:
            return lib.lora_matmul(x, weights, lora_a, lora_b, scale=0.5, matmul_dtype=FLOAT8)
        return multiply(lib, x, weights) + 0.5 * x @ lora_a @ lora_b

    assert_parity(api, call, inputs, {"kernel": normal(64, 24)})


@pytest.mark.wide(2)
@pytest.mark.parametrize("transform", ["vmap", "scan and checkpoint"])
def test_stacked_layers_under_transformations(api, transform):
    stacked = {"x": normal(2, 40, 32), "kernel": normal(2, 32, 16)}
    assert_stacked_parity(api, multiply, stacked, transform)


def test_second_derivatives_raise():
    def loss(x):
        return jnp.square(multiply(fusedjax, x, normal(32, 8))).sum()

    with pytest.raises(NotImplementedError, match="float8 product cannot be differentiated"):
        jax.grad(lambda x: jax.grad(loss)(x).sum())(normal(3, 32))


def test_flaxs_layers_take_it():
    x, options = normal(2, 6, 32), {"dot_general": fusedjax.float8_dot_general}
    linear = nnx.Linear(32, 8, **options, rngs=nnx.Rngs(0))
    assert_close(linear(x), multiply(fusedjax, x, linear.kernel[...]))
    dense = nn.DenseGeneral((2, 4), **options)
    y, variables = dense.init_with_output(jax.random.key(0), x)
    assert_close(y, multiply(fusedjax, x, variables["params"]["kernel"]))


@needs_eight_devices
@pytest.mark.wide(3)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("kernel_spec", [P("fsdp"), P("fsdp", "tensor"), P("tensor")], ids=str)
def test_on_a_mesh(api, kind, kernel_spec):
    arrays = normal(4, 6, 32), normal(32, 8), normal(4, 6, 8)
    tokens = P(("data", "fsdp"), "sequence")
    expected = both_passes(functools.partial(multiply, api), *arrays)
    with jax.set_mesh(make_mesh(kind, fsdp=2, sequence=2, tensor=1 + ("tensor" in kernel_spec))):
        call = functools.partial(multiply, api, axes=AXES)
        split = jax.device_put(arrays, (tokens, kernel_spec, P(*tokens, *kernel_spec[1:])))
        assert_close(jax.jit(functools.partial(both_passes, call))(*split), expected, 1e-4)


@needs_eight_devices
@pytest.mark.wide(3)
@pytest.mark.parametrize(
    ("left", "right", "specs", "numbers"),
    [
        ((4, 16), (16, 8), (P("data"), P(None, "tensor")), PLAIN),
        ((4, 16), (16, 3, 8), (P("data"), P(None, None, "tensor")), PLAIN),
        ((2, 4, 16), (2, 16, 8), (P("data"), P("data")), (((2,), (1,)), ((0,), (0,)))),
    ],
    ids=["columns", "heads", "batch"],
)
def test_an_explicit_mesh_splits_the_result_as_dot_general_does(api, left, right, specs, numbers):
    call = functools.partial(api.float8_dot_general, dimension_numbers=numbers)
    arrays = normal(*left), normal(*right)
    y = call(*arrays)
    expected = both_passes(call, *arrays, y)
    with jax.set_mesh(make_mesh("Explicit", data=2, tensor=2)):
        split = jax.device_put(arrays, specs)
        forward, like = jax.jit(call).lower(*split).compile(), jax.lax.dot_general(*split, numbers)
        assert jax.typeof(forward(*split)) == jax.typeof(like)
        assert api.implementation == "triton" or set(moved(forward, "all-gather")) <= {right}
        found = both_passes(call, *split, jax.device_put(np.asarray(y), like.sharding))
        assert_close(found, expected)


def test_a_huge_operand_may_meet_a_tiny_one(api):
    x, kernel = jnp.full((1, 16), 2.0**123), jnp.full((16, 1), 2.0**-100)
    assert multiply(api, x, kernel) == 2.0**27


def test_errors():
    x, kernel = normal(3, 32), normal(32, 8)
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        fusedjax.float8_dot_general(x, kernel.T, PLAIN)
    with pytest.raises(TypeError, match="`rhs`"):
        fusedjax.float8_dot_general(x, np.int32(kernel), PLAIN)
    for wrong in (jnp.bfloat16, jnp.float8_e5m2, "fp8", True):
        with pytest.raises(ValueError, match=r"must be jnp\.float8_e4m3fn or None"):
            fusedjax.lora_matmul(x, kernel, None, None, matmul_dtype=wrong)
