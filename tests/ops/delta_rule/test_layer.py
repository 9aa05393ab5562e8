"""`nnx.GatedDeltaNet` by itself. The Qwen3.5 tests compare it with transformers'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax import Axes
from fusedjax.nnx import GatedDeltaNet
from tests.models.helpers import randomised
from tests.parallel.meshes import layout
from tests.parity import assert_close

SIZES = {"num_key_heads": 2, "num_value_heads": 4, "key_dim": 3, "value_dim": 5}
X = np.random.default_rng(0).standard_normal((2, 12, 8), np.float32)


def make(**options):
    return randomised(
        nnx.eval_shape(lambda: GatedDeltaNet(8, **SIZES, **options, rngs=nnx.Rngs(0))), 0
    )


@jax.jit
@nnx.value_and_grad
def step(layer, x, segment_ids=None):
    return jnp.sin(layer(x, segment_ids=segment_ids)).sum()


@pytest.mark.slow
def test_padding_may_hold_anything():
    padded = np.pad(X, ((0, 0), (2, 1), (0, 0)), constant_values=np.nan)
    assert_close(step(make(), padded, np.isfinite(padded[..., 0])), step(make(), X))


def test_a_state_keeps_its_types_in_a_scan_of_single_tokens():
    layer, x = make(dtype=jnp.bfloat16), X.astype(jnp.bfloat16)

    def decode(state, token):
        return layer(token[:, None], state=state)[::-1]

    _, outputs = jax.lax.scan(decode, layer.init_state(2), x.swapaxes(0, 1))
    assert outputs.dtype == jnp.bfloat16
    assert_close(outputs[:, :, 0].swapaxes(0, 1), jax.jit(lambda x: layer(x))(x), 1e-2)


def test_an_explicit_mesh_needs_no_axes():
    want, mesh = step(make(), X), layout(Axes(), x=2, y=2).mesh("explicit")
    with jax.set_mesh(mesh):
        assert_close(step(make(), jax.device_put(X, jax.P("x", "y"))), want)


def test_new_heads_remember_from_one_token_to_a_thousand():
    layer = jax.jit(
        lambda: GatedDeltaNet(2, num_key_heads=64, key_dim=1, value_dim=1, rngs=nnx.Rngs(0))
    )()
    memories = 1 / (np.exp(layer.A_log[...]) * np.logaddexp(layer.dt_bias[...], 0))
    assert 0.6 < memories.min() < 3
    assert 100 < memories.max() < 1000


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"multiple of `num_key_heads`, 2\. Received 3"):
        GatedDeltaNet(8, num_key_heads=2, num_value_heads=3, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="`state` must be from `init_state`"):
        make()(X, state=X)
