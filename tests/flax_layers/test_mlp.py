"""`GatedMLP`, whole and tiled, against a formula in float64."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from tests.flax_layers.helpers import (
    OURS,
    as_function,
    assert_identical,
    both_frameworks,
    dtypes,
    normal,
    output_and_gradients,
    randomised,
)
from tests.parity import assert_close


def make(framework, features=6, intermediate=10, **options):
    if framework == "nnx":
        return nnx.eval_shape(
            lambda: OURS["nnx"].GatedMLP(features, intermediate, **options, rngs=nnx.Rngs(0))
        )
    return OURS["linen"].GatedMLP(features, intermediate, **options)


def formula(parameters, x, activation="silu"):
    def project(layer, x):
        if "lora_a" in layer:
            return project(layer["base_module"], x) + x @ layer["lora_a"] @ layer["lora_b"]
        return x @ layer["kernel"] + layer.get("bias", 0)

    gate = project(parameters["gate_proj"], x)
    gate = jax.nn.silu(gate) if activation == "silu" else jax.nn.gelu(gate, approximate=True)
    return project(parameters["down_proj"], gate * project(parameters["up_proj"], x))


def reference(parameters, x, **options):
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda each: np.asarray(each, np.float64), (parameters, x))
        return output_and_gradients(functools.partial(formula, **options), *wide)


@pytest.mark.wide
@both_frameworks
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 6, 6), {"chunk_size": 4, "implementation": "xla"}),
        # With a bias, the padding's rows are not 0.
        (
            (13, 6),
            {"chunk_size": 5, "activation": "gelu", "use_bias": True, "implementation": "triton"},
        ),
        ((6,), {"chunk_size": 64, "activation": "gelu", "implementation": "xla"}),
    ],
)
def test_values_and_gradients(framework, name_implementation, shape, options):
    name_implementation(options["implementation"])
    x = normal(shape)
    apply, parameters = as_function(make(framework, **options), x)
    expected = reference(parameters, x, activation=options.get("activation", "silu"))
    assert_close(output_and_gradients(apply, parameters, x), expected)


@both_frameworks
def test_no_tokens(framework):
    x = normal((2, 0, 6))
    apply, parameters = as_function(make(framework, chunk_size=4), x)
    output, (gradients, _) = output_and_gradients(apply, parameters, x)
    assert output.shape == x.shape
    assert_identical(gradients, jax.tree.map(np.zeros_like, parameters))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("framework", "param_dtype"), [("nnx", "bfloat16"), ("linen", "bfloat16"), ("nnx", "float32")]
)
def test_bfloat16_gradients_are_summed_in_float32(framework, param_dtype):
    # Summed in bfloat16, these 1,024 chunks leave an error of 4%.
    x = normal((2048, 6), jnp.bfloat16)
    layer = make(framework, dtype=jnp.bfloat16, param_dtype=param_dtype, chunk_size=2)
    apply, parameters = as_function(layer, x)
    actual = output_and_gradients(apply, parameters, x)
    assert dtypes(actual) == dtypes((x, (parameters, x)))
    assert_close(actual, reference(parameters, x), 1.2e-2)


@both_frameworks
def test_tiling_never_holds_a_whole_intermediate_array(framework):
    # Only compiled, and large enough to dwarf a GPU's matmul workspace.
    tokens, intermediate = 65_539, 2048

    def scratch(chunk_size):
        x = jax.ShapeDtypeStruct((tokens, 8), jnp.float32)
        apply, parameters = as_function(make(framework, 8, intermediate, chunk_size=chunk_size), x)
        step = jax.value_and_grad(lambda *inputs: jnp.square(apply(*inputs)).sum(), (0, 1))
        return jax.jit(step).lower(parameters, x).compile().memory_analysis().temp_size_in_bytes

    whole = 4 * tokens * intermediate
    assert scratch(64) < whole / 4
    assert scratch(None) > whole


def test_lora_trains_alone_through_the_tiles(implementation):
    rngs, x = nnx.Rngs(0), normal((11, 6), jnp.bfloat16)
    options = {"param_dtype": jnp.bfloat16, "chunk_size": 4, "implementation": implementation}
    layer = OURS["nnx"].GatedMLP(6, 10, **options, rngs=rngs)
    # The float32 adapter widens `up`, and not `gate`.
    layer.up_proj = nnx.LoRA(6, 2, 10, base_module=layer.up_proj, rngs=rngs)
    nnx.update(layer, randomised(nnx.state(layer)))

    def loss(layer):
        return jnp.square(layer(x)).sum()

    actual = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(layer)
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, (nnx.to_pure_dict(nnx.state(layer)), x))
        expected = jax.jit(jax.grad(lambda *inputs: jnp.square(formula(*inputs)).sum()))(*wide)
    assert_close(actual, [expected["up_proj"][name] for name in ("lora_a", "lora_b")], 1e-2)


def test_a_frozen_layer_can_be_closed_over():
    layer, x = OURS["nnx"].GatedMLP(6, 10, chunk_size=4, rngs=nnx.Rngs(0)), normal((11, 6))
    _, (_, actual) = output_and_gradients(lambda _, x: layer(x), None, x)
    assert_close(actual, reference(nnx.to_pure_dict(nnx.state(layer)), x)[1][1])


def test_dropout_in_a_projection_differs_by_chunk_and_by_call_but_not_by_pass():
    layer = OURS["nnx"].GatedMLP(6, 6, chunk_size=8, rngs=nnx.Rngs(0))
    layer.down_proj = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    @nnx.jit
    @functools.partial(nnx.grad, argnums=1, has_aux=True)
    def run(layer, x):
        output = layer(x)
        return output[:, 0].sum(), output

    (gradient, first), (_, second) = (run(layer, jnp.ones((32, 6))) for _ in range(2))
    assert len(np.unique(first, axis=0)) > 8
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(gradient[:, 0] != 0, first[:, 0] != 0)


def test_other_state_in_a_tiled_projection_raises():
    layer = OURS["nnx"].GatedMLP(6, 6, chunk_size=8, rngs=nnx.Rngs(0))
    layer.down_proj = nnx.BatchNorm(6, rngs=nnx.Rngs(1))
    with pytest.raises(ValueError, match="may change no state"):
        layer(normal((32, 6)))


def test_linen_tiling_keeps_the_keys_the_metadata_and_an_interceptors_adapter():
    def add_adapter(call, args, kwargs, context):
        output = call(*args, **kwargs)
        if context.module.path == ("up_proj",) and context.method_name == "__call__":
            if not context.module.has_variable("params", "shift"):
                context.module.put_variable("params", "shift", normal(10))
            output += context.module.get_variable("params", "shift")
        return output

    def run(chunk_size):
        init = nn.with_partitioning(nn.initializers.normal(1.0), (None, "model"))
        layer, x = make("linen", kernel_init=init, chunk_size=chunk_size), normal((11, 6))
        with nn.intercept_methods(add_adapter):
            variables = jax.jit(layer.init)(jax.random.key(0, impl="rbg"), x)
            return variables, output_and_gradients(layer.apply, variables, x)

    (variables, actual), (expected_variables, expected) = run(4), run(None)
    assert "shift" in variables["params"]["up_proj"]
    assert_identical(variables, expected_variables)
    assert_close(actual, expected)


def test_tiling_under_vmap_and_second_derivatives():
    def curvature(chunk_size):
        x = normal((2, 7, 6), jnp.float16)
        layer = make("nnx", param_dtype=x.dtype, chunk_size=chunk_size, implementation="xla")
        apply, parameters = as_function(layer, x)
        gradient = jax.grad(lambda each: jax.vmap(apply, (None, 0))(each, x).mean())
        return jax.jit(lambda each: jax.jvp(gradient, [each], [each]))(parameters)

    assert_close(curvature(4), curvature(None), 4e-3)


@pytest.mark.parametrize(
    ("framework", "style"), [("nnx", "Auto"), ("linen", "Explicit"), ("nnx", "shard_map")]
)
def test_data_parallel_tiles_gather_nothing(framework, style):
    x = normal((4, 7, 6))
    apply, parameters = as_function(make(framework, chunk_size=8 if style != "shard_map" else 4), x)
    expected = reference(parameters, x)
    axis_type = AxisType.Auto if style == "Auto" else AxisType.Explicit
    with jax.set_mesh(Mesh(jax.devices("cpu")[:4], ("data",), axis_types=(axis_type,))):
        if style == "shard_map":
            apply = jax.shard_map(apply, in_specs=(P(), P("data")), out_specs=P("data"))
        cotangent = np.random.default_rng(1).integers(-64, 64, x.shape).astype(np.float32) / 32
        inputs = jax.device_put(parameters, P()), *jax.device_put((x, cotangent), P("data"))

        def step(parameters, x, cotangent):
            output, pull_back = jax.vjp(apply, parameters, x)
            return output, pull_back(cotangent)

        compiled = jax.jit(step).lower(*inputs).compile()
        assert_close(compiled(*inputs), expected)
    assert "all-gather" not in compiled.as_text()


@both_frameworks
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "relu"}, ValueError, "`activation` must be one of 'silu', 'gelu'"),
        ({"chunk_size": 0}, ValueError, "`chunk_size` must be at least 1"),
        ({"intermediate": 8 / 3}, TypeError, "`intermediate_features` .* Python int"),
        ({"implementation": "cuda"}, ValueError, "`implementation` must be one of"),
    ],
)
def test_a_bad_option_raises(framework, options, error, message):
    with pytest.raises(error, match=message):
        make(framework, **options)


@both_frameworks
def test_a_wrong_width_raises(framework):
    apply, parameters = as_function(make(framework), normal((2, 6)))
    with pytest.raises(ValueError, match=r"must be \[\.\.\., 6\].*\(6, 2\)"):
        apply(parameters, normal((6, 2)))
