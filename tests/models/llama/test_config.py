import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax import models
from tests.models.helpers import TINY


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "`model_type`.*'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "`architectures`"),
        ({"hidden_act": "gelu"}, "`hidden_act`.*'gelu'"),
        ({"is_causal": False}, "`is_causal`"),
        ({"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "`layer_types`"),
        ({"model_type": "mistral", "layer_types": []}, "`layer_types`"),
        ({"num_hidden_layers": 10**12}, "`num_hidden_layers`.*up to"),
        ({"head_dim": 10**12}, "`head_dim`.*up to"),
        ({"rope_interleaved": True}, "`rope_interleaved`"),
        ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor`"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "`rope_type`.*'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "must set `factor`"),
        ({"rope_scaling": "yarn"}, "`rope_scaling` must be a dictionary"),
        ({"rope_theta": 0}, "`rope_theta` must be a positive number"),
        ({"vocab_size": None}, "must set `vocab_size`"),
        ({"hidden_size": "24"}, "`hidden_size` must be a positive integer"),
        ({"tie_word_embeddings": "false"}, "`tie_word_embeddings` must be true or false"),
        ({"num_key_value_heads": 3}, "`num_attention_heads`.*`num_key_value_heads`"),
        ({"hidden_size": 26}, "`hidden_size`.*`num_attention_heads`"),
        ({"head_dim": 7}, "`head_dim`.*7"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        models.from_config(TINY | settings, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "config.json"}, "`config` must be a dictionary"),
        ({"config": TINY | {"vocab_size": np.int64(5)}}, "only what JSON can"),
        ({"rngs": 0}, "`rngs` must be"),
        ({"dtype": jnp.int8}, "`dtype` must be"),
        ({"dtype": "auto"}, "`dtype` must be"),
        ({"param_dtype": jnp.int8}, "`param_dtype` must be"),
        ({"param_dtype": jnp.float64}, "enable_x64"),
        ({"remat": "full"}, "`remat` must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.from_config(**{"config": TINY, "rngs": nnx.Rngs(0)} | arguments)
