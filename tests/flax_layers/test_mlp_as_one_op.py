"""When `GatedMLP` hands its three projections to `gated_mlp`, and when it must call them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fusedjax.ops.mlp import api as op
from tests.flax_layers.helpers import (
    as_function,
    both_frameworks,
    dtypes,
    normal,
    output_and_gradients,
)
from tests.flax_layers.test_mlp import make, reference
from tests.parity import assert_close

OPTIONS = {"dtype": jnp.bfloat16, "implementation": "triton"}
TOKENS, FEATURES, WIDTH = 24, 16, 40


@pytest.fixture(autouse=True)
def calls(monkeypatch, name_implementation):
    """Lowers the op's least size, and lists its calls."""
    name_implementation("triton")
    found, run = [], op.run
    monkeypatch.setattr(op, "_LEAST_TOKENS", 8)
    monkeypatch.setattr(op, "run", lambda *arguments: found.append(1) or run(*arguments))
    return found


def traced(layer, tokens=TOKENS):
    x = normal((tokens, FEATURES))
    apply, parameters = as_function(layer, x)
    return lambda: jax.make_jaxpr(lambda *inputs: apply(*inputs))(parameters, x)


@pytest.mark.wide(2)
@both_frameworks
@pytest.mark.parametrize("options", [{}, {"chunk_size": 12, "activation": "gelu"}])
def test_values_and_gradients(framework, options, calls):
    x = normal((2, TOKENS // 2, FEATURES), jnp.bfloat16)
    apply, parameters = as_function(make(framework, FEATURES, WIDTH, **OPTIONS, **options), x)
    actual = output_and_gradients(apply, parameters, x)
    assert calls
    assert dtypes(actual) == dtypes((x, (parameters, x)))
    expected = reference(parameters, x, activation=options.get("activation", "silu"))
    assert_close(actual, expected, 1.2e-2)


@both_frameworks
def test_two_wide_arrays_are_kept(framework):
    x = normal((TOKENS, FEATURES))
    apply, parameters = as_function(make(framework, FEATURES, WIDTH, **OPTIONS), x)
    kept = jax.tree.leaves(jax.eval_shape(lambda *each: jax.vjp(apply, *each)[1], parameters, x))
    assert [each.shape for each in kept].count((TOKENS, WIDTH)) == 2


@both_frameworks
@pytest.mark.parametrize(
    ("options", "tokens"), [({"use_bias": True}, TOKENS), ({"dtype": None}, TOKENS), ({}, 7)]
)
def test_a_bias_float32_or_few_tokens_take_the_projections(framework, options, tokens, calls):
    traced(make(framework, FEATURES, WIDTH, **OPTIONS | options), tokens)()
    assert not calls


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dot_general", lambda *args, **kwargs: 2 * jax.lax.dot_general(*args, **kwargs)),
        ("promote_dtype", lambda arrays, dtype: arrays),
        ("precision", "highest"),
        ("preferred_element_type", jnp.float32),
        ("dtype", jnp.float16),
    ],
)
def test_a_projection_that_was_changed_is_called(name, value, calls):
    layer = make("nnx", FEATURES, WIDTH, **OPTIONS)
    setattr(layer.up_proj, name, value)
    traced(layer)()
    assert not calls


@both_frameworks
def test_a_library_that_swaps_the_code_of_dot_general_is_not_skipped(framework, monkeypatch):
    """Qwix adds its adapters and its rounding in this way."""

    def intercepted(*args, **kwargs):
        raise LookupError("intercepted")

    trace = traced(make(framework, FEATURES, WIDTH, **OPTIONS))
    monkeypatch.setattr(jax.lax.dot_general, "__code__", intercepted.__code__)
    with pytest.raises(LookupError, match="intercepted"):
        trace()


def test_linens_interceptors_see_each_projection():
    seen, trace = set(), traced(make("linen", FEATURES, WIDTH, **OPTIONS))

    def record(call, args, kwargs, context):
        seen.update(context.module.path * (context.method_name == "__call__"))
        return call(*args, **kwargs)

    with nn.intercept_methods(record):
        trace()
    assert seen == {"gate_proj", "up_proj", "down_proj"}


def test_linen_records_each_projections_output():
    layer, x = make("linen", FEATURES, WIDTH, **OPTIONS), normal((TOKENS, FEATURES))
    variables = {"params": as_function(layer, x)[1]}
    _, state = jax.eval_shape(lambda: layer.apply(variables, x, capture_intermediates=True))
    assert {"gate_proj", "up_proj", "down_proj"} <= set(state["intermediates"])


def test_nnx_records_each_projections_output():
    layer, x = make("nnx", FEATURES, WIDTH, **OPTIONS), normal((TOKENS, FEATURES))

    def record(layer):
        return nnx.capture(layer, nnx.Intermediate, method_outputs=nnx.Intermediate)(x)[1]

    assert {"gate_proj", "up_proj", "down_proj"} <= set(nnx.eval_shape(record, layer))


@pytest.mark.parametrize("shape", [(FEATURES, WIDTH - 8), (FEATURES + 8, WIDTH)])
def test_nnx_refuses_a_kernel_of_the_wrong_shape(shape):
    layer = make("nnx", FEATURES, WIDTH, **OPTIONS)
    layer.up_proj = nnx.Linear(*shape, use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    with pytest.raises((TypeError, ValueError), match="shape"):
        traced(layer)()


def test_linen_refuses_a_kernel_of_the_wrong_shape():
    x = normal((TOKENS, FEATURES))
    parameters = as_function(make("linen", FEATURES, WIDTH + 8, **OPTIONS), x)[1]
    with pytest.raises(nn.module.errors.ScopeParamShapeError):
        make("linen", FEATURES, WIDTH, **OPTIONS).apply({"params": parameters}, x)
