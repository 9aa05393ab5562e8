"""Which role splits each axis of a model's parameters."""

from fusedjax.models._common.sharding import ModelMesh, Rules
from fusedjax.models.llama.config import LlamaConfig

_WIDENING = (
    *("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "linear_fc1"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"),
)
_NARROWING = ("o_proj", "down_proj", "out_proj", "linear_fc2")

RULES: Rules = {
    "embed_tokens.embedding": ("vocab", "features"),
    "lm_head.kernel": ("features", "vocab"),
    **{f"{name}.kernel": ("features", "heads") for name in _WIDENING},
    **{f"{name}.bias": ("heads",) for name in _WIDENING},
    **{f"{name}.kernel": ("heads", "features") for name in _NARROWING},
    "conv1d.kernel": (None, None, "heads"),
    "qkv.kernel": ("features", None),
}


def rules_on(mesh: ModelMesh, config: LlamaConfig) -> Rules:
    """Returns the rules for a mesh, having checked that it can split this model."""
    # A vocabulary that does not divide is stored whole. The losses pad it to split their work.
    mesh.check_divides("hidden_size", config.hidden_size, "features")
    mesh.check_divides("num_attention_heads", config.num_attention_heads, "heads")
    mesh.check_divides("intermediate_size", config.intermediate_size, "heads")
    if config.num_key_value_heads % mesh.devices("heads") == 0:
        return RULES
    # No head is cut in two. Each device makes them all, and keeps those of its own queries.
    whole: Rules = {
        **{f"{name}.kernel": ("features", None) for name in ("k_proj", "v_proj")},
        **{f"{name}.bias": (None,) for name in ("k_proj", "v_proj")},
    }
    return {**RULES, **whole}
