"""Keys that repeat make a chunk's updates nearly cancel, while their roundings do not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax.nnx import GatedDeltaNet
from tests.ops.delta_rule.problems import delta_problem, delta_rule, segments
from tests.parity import Api, assert_close, assert_parity

TOLERANCES = {"xla": 6e-3, "triton": 0.05}


def repeating(names, beta, log_decay, period=1, **options):
    inputs = delta_problem((1, 256), (1, 1), (32, 80), jnp.bfloat16, **options)
    inputs["key"] = (0.995 * unit(inputs["key"])).astype(jnp.bfloat16)
    for name in names:
        inputs[name] = np.tile(inputs[name][:, :period], (1, 256 // period, 1, 1))
    inputs["beta"][:], inputs["log_decay"][:] = beta, log_decay
    return inputs


def unit(x):
    return x / np.linalg.norm(np.float32(x), axis=-1, keepdims=True)


def output_alone(lib, **inputs):
    """The last state's cotangent, like a first state, would swamp the small gradients."""
    return delta_rule(lib, **inputs)[0]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("names", "beta", "log_decay", "period"),
    [
        pytest.param(["key"], 0.99, -0.01, 1, id="a key"),
        pytest.param(["key"], 0.99, -50, 1, id="a key that is soon forgotten"),
        pytest.param(["query", "key", "value"], 0.99, -0.01, 1, id="a token"),
        pytest.param(["query", "key", "value"], 0.6, -0.001, 2, id="two tokens in turn"),
    ],
)
def test_the_small_gradient_of_the_decays(api, names, beta, log_decay, period):
    inputs = repeating(names, beta, log_decay, period, has_state=False)
    assert_parity(api, output_alone, inputs, {}, TOLERANCES[api.implementation])


@pytest.mark.wide
def test_unnormalised_keys_in_packed_rows(api):
    inputs = repeating(["key"], 0.99, -0.01, has_state=False)
    ids = segments([(0, 3), (1, 100), (0, 2), (2, 140), (0, 11)])
    call = functools.partial(output_alone, normalize_qk=False)
    assert_parity(api, call, inputs, {"segment_ids": ids}, TOLERANCES[api.implementation])


@pytest.mark.wide
def test_queries_that_equal_their_keys_under_a_strong_decay(api):
    inputs = repeating([], 0.99, -5.0, has_state=False)
    inputs["query"] = inputs["key"]
    constants = {name: inputs.pop(name) for name in ("query", "key")}
    assert_parity(api, output_alone, inputs, constants, TOLERANCES[api.implementation])


@pytest.mark.wide
@pytest.mark.parametrize("normalize", [True, False])
def test_a_beta_near_two(api, normalize):
    """A chunk's inverse rounded to bfloat16 would make the state diverge."""
    call = functools.partial(delta_rule, normalize_qk=normalize)
    assert_parity(api, call, repeating(["key"], 1.99, 0), {}, TOLERANCES[api.implementation])


def test_one_cotangent_for_all_tokens():
    inputs = repeating(["query", "key", "value"], 0.99, -0.01, has_state=False)

    def gradients(implementation):
        def total(inputs):
            return output_alone(Api(implementation), **inputs).sum(dtype=jnp.float32)

        return jax.jit(jax.grad(total))(inputs)

    assert_close(gradients("triton"), gradients("xla"), TOLERANCES["triton"])


@pytest.mark.slow
def test_a_layer_on_one_token_repeated():
    sizes = {"num_key_heads": 1, "key_dim": 32, "value_dim": 32, "dtype": jnp.bfloat16}
    rng = np.random.default_rng(0)
    token, cotangent = rng.standard_normal(16, np.float32), rng.standard_normal((256, 16))

    def results(implementation):
        layer = GatedDeltaNet(16, **sizes, implementation=implementation, rngs=nnx.Rngs(0))
        layer.in_proj_b.kernel[...] = 4.6 * token[:, None] / (token @ token)  # beta is 0.99.
        total = nnx.grad(lambda layer: (layer(np.tile(token, (256, 1))) * cotangent).sum())
        return nnx.jit(total)(layer)

    assert_close(results("triton"), results("xla"), TOLERANCES["triton"])
