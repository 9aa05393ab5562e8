"""Small checkpoints that transformers writes, with published ones' kinds of setting."""

import copy
import json

import numpy as np
import pytest

from tests.models.helpers import TINY, random_tokens, random_values

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FULL, SLIDING = "full_attention", "sliding_attention"
# Without a mask, `generate` would take the pad id for padding.
TOKENS = np.maximum(random_tokens(2, 13), 1)
_BASE = TINY | {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": None}
_CONTEXT = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "factor": 8.0, _CONTEXT: 16}
_GEMMA = _BASE | {"head_dim": 8, "sliding_window": 4}
_GEMMA3 = _GEMMA | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 5,
    "sliding_window_pattern": 2,
    "rope_theta": 500.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
_EDGE = {"num_hidden_layers": 4, "layer_types": 2 * [SLIDING, FULL], "num_kv_shared_layers": 2}
_EDGE |= {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 140}
_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_FACTORS = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 9.0]}
PHI4 = _BASE | {"model_type": "phi3", "hidden_size": 32, "partial_rotary_factor": 0.75}
PHI4 |= {"rope_scaling": {"type": "longrope", **_FACTORS}, "max_position_embeddings": 256}
FAMILIES = {
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
    | {"query_pre_attn_scalar": 5},
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _GEMMA3,
        "vision_config": _TOWER | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma4_text": _GEMMA4 | _EDGE | {"use_double_wide_mlp": True},
    "gemma4_experts": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 10}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4": {
        "model_type": "gemma4",
        "text_config": _GEMMA4,
        "vision_config": _TOWER,
        "audio_token_id": int(TOKENS[0, 2]),
    },
    "gpt_oss": _BASE
    | {"model_type": "gpt_oss", "hidden_size": 32, "intermediate_size": 32, "head_dim": 6}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}
    | {"rope_scaling": _YARN | {"truncate": False}, "max_position_embeddings": 128},
    "olmo3": _BASE
    | {"model_type": "olmo3", "layer_types": [SLIDING, FULL], "sliding_window": 4}
    | {"rope_scaling": _YARN | {"attention_factor": 1.2}, "max_position_embeddings": 128},
    "phi3": _BASE | {"model_type": "phi3", "sliding_window": 5, "num_key_value_heads": 4},
    "phi4": PHI4 | {_CONTEXT: 32, "tie_word_embeddings": True},
    "smollm3": _BASE
    | {"model_type": "smollm3", "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 4},
    "qwen3 with windows": _BASE
    | {"model_type": "qwen3", "head_dim": 8, "use_sliding_window": True}
    | {"sliding_window": 4, "max_window_layers": 1},
}
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}


def _auto_class(settings):
    is_nested = "text_config" in settings
    return getattr(transformers, "AutoModelFor" + ("ImageTextToText" if is_nested else "CausalLM"))


def written(settings, folder, keeps_settings=False):
    """Returns transformers' model, saved. Its config is as transformers writes it, or as given."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = _auto_class(settings).from_config(config, **_EAGER)
    rng = np.random.default_rng(0)
    for name, tensor in model.state_dict(keep_vars=True).items():
        values = random_values(rng, name, tensor.shape) + name.endswith(("scale", "scalar"))
        # Gemma 4 leaves it to this norm to scale the scores down.
        values *= 0.3 if "q_norm" in name and "gemma4" in config.model_type else 1
        tensor.data = torch.tensor(values).float()
    model.save_pretrained(folder)
    if keeps_settings:
        (folder / "config.json").write_text(json.dumps(settings))
    return model.eval()


def reopened(settings, folder):
    model, report = _auto_class(settings).from_pretrained(
        folder, **_EAGER, output_loading_info=True
    )
    assert not any(report.values())
    return model


def their_log_probs(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor(tokens)).logits.log_softmax(-1).numpy()
