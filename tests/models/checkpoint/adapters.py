"""Small models with adapters that are not 0, and their log-probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax import models
from tests.models.helpers import TINY, random_tokens, randomised, whole_logits
from tests.models.qwen3_5 import helpers as qwen

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
_QWEN_MOE = {x: qwen.TEXT[x] for x in qwen.TEXT if x != "intermediate_size"} | EXPERTS
_QWEN_MOE |= {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 14}
FAMILIES = {
    "llama": TINY | {"num_hidden_layers": 2},
    "tied": TINY | {"model_type": "qwen2", "tie_word_embeddings": True},
    "mixtral": TINY | {"model_type": "mixtral", "num_local_experts": 4},
    # Its dense layer's projections have the same names as an expert's.
    "qwen3_moe": TINY
    | EXPERTS
    | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "mlp_only_layers": [0]},
    "qwen3_5_text": qwen.TEXT,
    "qwen3_5": qwen.MULTIMODAL,
    "qwen3_5_moe_text": _QWEN_MOE,
    "qwen3_5_moe": qwen.MULTIMODAL | {"model_type": "qwen3_5_moe", "text_config": _QWEN_MOE},
}
# Sizes that 4 bits can hold, but for the inputs of `o_proj` and of a dense `down_proj`
WIDE = {"hidden_size": 128, "head_dim": 8, "moe_intermediate_size": 64}
TOKENS = random_tokens(2, 9) % 100


def base_model(family, seed=0, **settings):
    config = FAMILIES[family] | settings
    model = nnx.eval_shape(lambda: models.from_config(config, rngs=nnx.Rngs(0), dtype="float32"))
    return randomised(model, seed)


def saved_base(family, folder, seed=0, **settings):
    models.save_pretrained(base_model(family, seed, **settings), folder)
    return load(folder)


def load(source, **options):
    return models.from_pretrained(source, **{"dtype": jnp.float32} | options)


def trained(model, seed=1):
    """Moves every `LoRAParam`, as training would."""
    rng = np.random.default_rng(seed)
    for _, each in nnx.iter_graph(model):
        if isinstance(each, nnx.LoRAParam):
            step = (0.1 * rng.standard_normal(each.shape)).astype(each.dtype)
            each.set_value(jax.device_put(np.asarray(each[...]) + step, each[...].sharding))
    return model


def with_lora(model, seed=1, **options):
    models.add_lora(model, **{"rank": 3, "alpha": 5} | options, rngs=nnx.Rngs(seed))
    model.eval()
    return trained(model, seed)


@jax.jit
def _log_probs(model, inputs):
    return jax.nn.log_softmax(whole_logits(model, **inputs))


def log_probs(model, inputs=None):
    return np.asarray(_log_probs(model, inputs or {"tokens": TOKENS}))


def assert_same_log_probs(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)


def assert_differ(first, second):
    assert np.abs(first - second).max() > 0.01
