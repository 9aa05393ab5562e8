"""`LMHead`: its whole logits and its `Head` describe one projection."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.flax_layers.helpers import (
    OURS,
    as_function,
    assert_identical,
    both_frameworks,
    normal,
    output_and_gradients,
)
from tests.parity import assert_close

HIDDEN, VOCAB = (2, 5, 8), 19
LABELS = np.arange(10).reshape(2, 5) * 2


def make(framework, **options):
    if framework == "nnx":
        return OURS["nnx"].LMHead(HIDDEN[-1], VOCAB, **options, rngs=nnx.Rngs(0))
    return OURS["linen"].LMHead(VOCAB, **options)


def head_of(layer, parameters, hidden):
    if isinstance(layer, nn.Module):
        return layer.apply({"params": parameters}, hidden, method="head")
    return nnx.merge(nnx.graphdef(layer), parameters).head


@pytest.mark.wide
@both_frameworks
@pytest.mark.parametrize(
    ("name", "options"),
    [("triton", {"scale": 0.7}), ("xla", {"use_bias": True, "scale": 2, "softcap": 3})],
)
def test_logits_and_losses_match_the_formula(name_implementation, framework, name, options):
    api = name_implementation(name)

    def logits(parameters, hidden):
        scores = options["scale"] * (hidden @ parameters["kernel"] + parameters.get("bias", 0))
        return 3 * jnp.tanh(scores / 3) if "softcap" in options else scores

    def plain(parameters, hidden):
        log_probs = jax.nn.log_softmax(logits(parameters, hidden))
        return -jnp.take_along_axis(log_probs, LABELS[..., None], -1).mean()

    def fused(parameters, hidden):
        return api.linear_cross_entropy(hidden, head_of(layer, parameters, hidden), LABELS)

    layer, hidden = make(framework, **options), normal(HIDDEN)
    apply, parameters = as_function(layer, hidden)
    assert set(parameters) == ({"kernel", "bias"} if "use_bias" in options else {"kernel"})
    assert_close(jax.jit(apply)(parameters, hidden), jax.jit(logits)(parameters, hidden))
    actual, expected = (output_and_gradients(each, parameters, hidden) for each in (fused, plain))
    assert_close(actual, expected)


@both_frameworks
def test_logits_keep_the_layers_dtype(framework):
    apply, parameters = as_function(make(framework, dtype=jnp.bfloat16, softcap=3), normal(HIDDEN))
    assert jax.eval_shape(apply, parameters, normal(HIDDEN)).dtype == jnp.bfloat16


OPTIONS = {
    "use_bias": True,
    "bias_init": nn.initializers.normal(),
    "kernel_init": nn.with_partitioning(nn.initializers.normal(1.0), (None, "vocab")),
}


def both_ways(layer, hidden):
    head = layer.head(hidden)
    return hidden @ head.kernel + head.bias, layer(hidden)


class Compact(nn.Module):
    @nn.compact
    def __call__(self, hidden):
        return both_ways(OURS["linen"].LMHead(VOCAB, **OPTIONS, name="lm_head"), hidden)


class WithSetup(nn.Module):
    def setup(self):
        self.lm_head = OURS["linen"].LMHead(VOCAB, **OPTIONS)

    def __call__(self, hidden):
        return both_ways(self.lm_head, hidden)


class Stock(nn.Module):
    @nn.compact
    def __call__(self, hidden):
        return nn.Dense(VOCAB, **OPTIONS, name="lm_head")(hidden)


@pytest.mark.parametrize("model", [Compact, WithSetup])
def test_a_linen_head_initialises_as_dense_does_in_either_style(model):
    key, hidden = jax.random.key(0, impl="rbg"), normal(HIDDEN)
    variables = jax.jit(model().init)(key, hidden)
    assert_identical(variables, jax.jit(Stock().init)(key, hidden))
    assert_close(*jax.jit(model().apply)(variables, hidden))


@both_frameworks
@pytest.mark.parametrize("hook", ["dot_general", "promote_dtype"])
def test_a_head_that_the_losses_would_not_follow_raises(framework, hook):
    layer = make(framework, **{hook: lambda *args, **kwargs: None})
    with pytest.raises(ValueError, match=f"custom `{hook}`"):
        head_of(layer, {"kernel": normal((HIDDEN[-1], VOCAB))}, normal(HIDDEN))


@both_frameworks
def test_a_bad_option_raises(framework):
    with pytest.raises(ValueError, match="`softcap` must be finite and above 0"):
        make(framework, softcap=0)
    with pytest.raises(TypeError, match="`scale` must be a number"):
        make(framework, scale=None)
