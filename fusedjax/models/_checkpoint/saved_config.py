"""The config.json of a save, which must mean to transformers what the model does."""

import functools
import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedjax.models._common.origin import Origin
from fusedjax.models.llama.config import LlamaConfig


def saved_config(origin: Origin, config: LlamaConfig, dtypes: set[np.dtype]) -> dict[str, Any]:
    """Returns the config as it came, brought up to date with the weights that are being saved."""
    settings = json.loads(origin.config_json)
    settings["architectures"] = [config.architecture]
    # transformers casts the weights to this as it loads them. Older versions read `torch_dtype`.
    dtype = functools.reduce(jnp.promote_types, dtypes).name
    settings["dtype"] = settings["torch_dtype"] = dtype
    settings["tie_word_embeddings"] = config.tie_word_embeddings
    if settings["model_type"] == "mistral" and "layer_types" in settings:
        # transformers takes that for Ministral, which has no default for this.
        settings["head_dim"] = config.head_dim
    if settings["model_type"] != "qwen3_5":
        return settings

    # transformers' multimodal class reads the outer keys, and its text class the inner ones.
    text, vision = settings["text_config"], settings.get("vision_config")
    text["tie_word_embeddings"] = config.tie_word_embeddings
    if vision:
        vision["out_hidden_size"] = config.hidden_size
    for section in filter(None, (text, vision)):
        section["dtype"] = dtype
        if "torch_dtype" in section:
            section["torch_dtype"] = dtype
    return settings
