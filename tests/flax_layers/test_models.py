"""The Llama is built from the fused layers."""

import jax
import jax.numpy as jnp
from flax import nnx

from fusedjax import models
from tests.models.helpers import by_name, random_tokens, tiny_model
from tests.parity import assert_close

TOKENS = random_tokens(2, 9)


def hidden_and_gradients(model):
    def total(model):
        hidden = model(TOKENS)
        return jnp.sin(hidden).sum(), hidden

    gradients, hidden = jax.jit(jax.grad(total, has_aux=True))(model)
    return hidden, by_name(gradients)


def test_one_call_names_the_kernels_and_tiles_every_mlp(name_implementation):
    model = tiny_model(model_type="qwen3", head_dim=8)
    model.set_attributes(implementation="xla")
    expected = hidden_and_gradients(model)
    name_implementation("triton")
    model.set_attributes(implementation="triton", chunk_size=4)
    assert_close(hidden_and_gradients(model), expected)


def test_a_norm_of_flax_s_own_still_runs_and_saves(tmp_path):
    model = tiny_model()
    expected, layer = hidden_and_gradients(model), model.layers[0]
    stock = nnx.RMSNorm(24, rngs=nnx.Rngs(0))
    stock.scale, layer.post_attention_layernorm = layer.post_attention_layernorm.scale, stock
    assert_close(hidden_and_gradients(model), expected)
    models.save_pretrained(model, tmp_path / "saved")
    assert_close(by_name(models.from_pretrained(tmp_path / "saved")), by_name(model), 0)
