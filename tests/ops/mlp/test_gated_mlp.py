"""The gated MLP as one op, in 16 and 32 bits and in float8."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fusedjax
from fusedjax._runtime import hardware
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.mlp import passes
from tests.models.meshes import AXES, make_mesh, needs_eight_devices
from tests.parity import assert_close, assert_parity, assert_stacked_parity

FLOAT8 = jnp.float8_e4m3fn
both_precisions = pytest.mark.parametrize("matmul_dtype", [None, FLOAT8], ids=["wide", "float8"])
# A value at the edge between two of float8's can round the other way in float64.
TOLERANCES = {None: None, FLOAT8: 4e-3}


def problem(tokens, features, width, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {"gate": (features, width), "up": (features, width), "down": (width, features)}
    weights = {name: rng.standard_normal(x) / max(x[0], 1) ** 0.5 for name, x in shapes.items()}
    arrays = {"x": rng.standard_normal((*tokens, features))} | weights
    return {name: each.astype(dtype) for name, each in arrays.items()}


def mlp(lib, x, gate, up, down, **options):
    return lib.gated_mlp(x, gate, up, down, **options)


def both_passes(function, arrays):
    y, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
    return y, pull_back(jnp.cos(arrays["x"]))[0]


@both_precisions
@pytest.mark.wide(4)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize("sizes", [((2, 37), 45, 131), ((), 16, 8)], ids=["odd", "one token"])
def test_values_and_gradients(api, sizes, activation, matmul_dtype):
    call = functools.partial(mlp, activation=activation, matmul_dtype=matmul_dtype)
    assert_parity(api, call, problem(*sizes), {}, TOLERANCES[matmul_dtype])


@pytest.mark.parametrize(("activation", "frozen"), [("silu", ()), ("gelu", ("down",))])
def test_the_separate_passes_that_few_features_take_by_default(
    name_implementation, activation, frozen, monkeypatch
):
    api, options = name_implementation("triton"), passes.Options
    monkeypatch.setattr(passes, "Options", lambda *given: options(*given[:-1], False))
    monkeypatch.delattr("fusedjax.ops.mlp.kernel.activate")
    monkeypatch.delattr("fusedjax.ops.mlp.kernel.pull_back")
    arrays = problem((2, 37), 45, 131)
    constants = {name: arrays.pop(name) for name in frozen}
    assert_parity(api, functools.partial(mlp, activation=activation), arrays, constants)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "kernel"), [(1152, "gated_kernel"), (2048, "mlp_pull_back_kernel")]
)
def test_the_default_in_bfloat16_on_either_side_of_its_threshold(features, kernel):
    arrays = problem((1024,), features, 384, jnp.bfloat16)
    passes_of = functools.partial(both_passes, functools.partial(mlp, fusedjax))
    if hardware.find_gpu().capability >= 80:
        assert kernel in str(jax.make_jaxpr(passes_of)(arrays))
    with jax.enable_x64(True):
        expected = both_passes(
            lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down,
            jax.tree.map(np.float64, arrays),
        )
    assert_close(passes_of(arrays), expected, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [((4, 1024), 512, 2816), ((1001,), 333, 520), ((700,), 576, 332)])
def test_real_tiles(api, sizes):
    assert_parity(api, mlp, problem(*sizes, jnp.bfloat16), {})


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    "sizes",
    [((70,), 48, 80), pytest.param(((4, 1001), 512, 2816), marks=pytest.mark.gpu)],
    ids=["small", "real tiles"],
)
def test_float8_in_bfloat16_rounds_as_its_three_products_do(api, sizes):
    def one_by_one(x, gate, up, down):
        def multiply(left, weights):
            return api.float8_dot_general(left, weights, (((left.ndim - 1,), (0,)), ((), ())))

        return multiply(api.swiglu(multiply(x, gate), multiply(x, up)), down)

    arrays, fused = problem(*sizes, jnp.bfloat16), functools.partial(mlp, api, matmul_dtype=FLOAT8)
    assert_close(both_passes(fused, arrays), both_passes(one_by_one, arrays), 4e-3)


def test_wider_weights_are_cast_and_get_gradients_in_their_own_dtype(api):
    arrays = problem((40,), 32, 48)
    assert_parity(api, mlp, arrays | {"x": arrays["x"].astype(jnp.bfloat16)}, {}, 8e-3)


@both_precisions
@pytest.mark.wide(4)
@pytest.mark.parametrize("trained", ["x", "gate", "up", "down"])
def test_any_one_array_gets_its_gradient_alone(api, trained, matmul_dtype):
    arrays, call = problem((40,), 32, 48), functools.partial(mlp, matmul_dtype=matmul_dtype)
    assert_parity(api, call, {trained: arrays.pop(trained)}, arrays, TOLERANCES[matmul_dtype])


@both_precisions
def test_only_the_pre_activations_are_kept_and_the_input_for_its_weights(api, matmul_dtype):
    arrays = problem((40,), 32, 48)

    def kept(trained):
        def call(array):
            return mlp(api, **arrays | {trained: array}, matmul_dtype=matmul_dtype)

        pull_back = jax.eval_shape(lambda array: jax.vjp(call, array)[1], arrays[trained])
        shapes = (each.shape for each in jax.tree.leaves(pull_back) if each.ndim == 2)
        return sorted(sorted(each) for each in shapes if 40 in each)

    assert kept("gate") == [[32, 40], [40, 48], [40, 48]]
    assert kept("x") == kept("down") == [[40, 48], [40, 48]]


@both_precisions
@pytest.mark.wide(2)
@pytest.mark.parametrize("transform", ["vmap", "scan and checkpoint"])
def test_stacked_layers_under_transformations(api, transform, matmul_dtype):
    stacked = {name: np.stack([x, x[::-1]]) for name, x in problem((24,), 16, 32).items()}
    assert_stacked_parity(
        api, functools.partial(mlp, matmul_dtype=matmul_dtype), stacked, transform
    )


@both_precisions
def test_a_token_that_is_not_finite_reaches_no_other(api, matmul_dtype):
    arrays, call = problem((3,), 32, 48), functools.partial(mlp, api, matmul_dtype=matmul_dtype)
    expected = call(**arrays)
    arrays["x"][1, 5] = np.nan
    actual = call(**arrays)
    assert not np.isfinite(actual[1]).any()
    np.testing.assert_array_equal(actual[::2], expected[::2])


@pytest.mark.parametrize("sizes", [((0,), 8, 8), ((3,), 0, 8), ((3,), 8, 0)])
def test_empty_arrays(api, sizes):
    arrays = problem(*sizes)
    y, gradients = both_passes(functools.partial(mlp, api), arrays)
    np.testing.assert_array_equal(y, np.zeros_like(arrays["x"]))
    assert all(
        gradients[name].shape == x.shape and not gradients[name].any() for name, x in arrays.items()
    )


def by_default_on_a_gpu(is_float8, **arrays):
    """Takes the kernels' route unnamed. On a CPU, each of its passes then falls back to XLA."""
    choice = Choice(hardware.find_gpu() or hardware.INTERPRETER, "a test says so")
    options = passes.Options(choice, Gated(False), is_float8, has_epilogues=True)
    return passes.apply(options, passes.Arrays(**arrays))


@both_precisions
def test_the_default_also_compiles_for_the_cpu_of_a_machine_with_a_gpu(matmul_dtype):
    arrays = problem((40,), 32, 48)
    with jax.default_device(jax.devices("cpu")[0]):
        actual = both_passes(functools.partial(by_default_on_a_gpu, bool(matmul_dtype)), arrays)
        plain = functools.partial(mlp, fusedjax, matmul_dtype=matmul_dtype, implementation="xla")
        assert_close(actual, both_passes(plain, arrays))


def test_second_derivatives_come_from_xla_or_raise():
    def penalty(function, arrays):
        def gradients(arrays):
            return jax.grad(lambda arrays: jnp.sin(function(**arrays)).sum())(arrays)

        return jax.grad(lambda x: sum(jnp.square(g).sum() for g in gradients(x).values()))(arrays)

    arrays = problem((5,), 16, 24)
    expected = penalty(lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down, arrays)
    assert_close(penalty(functools.partial(by_default_on_a_gpu, False), arrays), expected, 1e-4)
    assert_close(penalty(functools.partial(mlp, fusedjax), arrays), expected, 1e-4)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        penalty(functools.partial(mlp, fusedjax, implementation="triton"), arrays)
    with pytest.raises(NotImplementedError, match="float8 product cannot be differentiated"):
        penalty(functools.partial(mlp, fusedjax, matmul_dtype=FLOAT8), arrays)


@pytest.mark.wide
@needs_eight_devices
@both_precisions
@pytest.mark.parametrize(
    ("kind", "wide"), [*itertools.product(["Auto", "Explicit"], [None, "tensor"])]
)
def test_on_a_mesh(api, kind, wide, matmul_dtype):
    arrays, call = problem((4, 6), 32, 48), functools.partial(mlp, api, matmul_dtype=matmul_dtype)
    expected = both_passes(call, arrays)
    specs = {"gate": P("fsdp", wide), "up": P("fsdp", wide), "down": P(wide, "fsdp")}
    with jax.set_mesh(make_mesh(kind, fsdp=2, sequence=2, tensor=2 if wide else 1)):
        split = jax.device_put(arrays, specs | {"x": P(("data", "fsdp"), "sequence")})
        run = jax.jit(functools.partial(both_passes, functools.partial(call, axes=AXES)))
        assert_close(run(split), expected, TOLERANCES[matmul_dtype] or 1e-5)


def test_errors():
    arrays = problem((3,), 8, 16)
    for name in ("gate", "up", "down"):
        with pytest.raises(ValueError, match=rf"must be \[features, width\].* {name} \(\d+, \d+\)"):
            mlp(fusedjax, **arrays | {name: arrays[name].T})
    with pytest.raises(TypeError, match="`up`"):
        mlp(fusedjax, **arrays | {"up": np.int32(arrays["up"])})
    with pytest.raises(ValueError, match="`activation` must be one of 'silu', 'gelu'"):
        mlp(fusedjax, **arrays, activation="relu")
    with pytest.raises(ValueError, match="`matmul_dtype` must be"):
        mlp(fusedjax, **arrays, matmul_dtype=jnp.bfloat16)
