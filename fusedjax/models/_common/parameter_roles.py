"""Which role splits each axis of a model's parameters."""

from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.sharding import ModelMesh, SplitRules


def widening(*names: str, role: str | None = "heads") -> SplitRules:
    """Returns the roles of projections from the hidden states to heads, or to an MLP's width."""
    kernels = {f"{name}.kernel": ("features", role) for name in names}
    return {**kernels, **{f"{name}.bias": (role,) for name in names}}


def narrowing(*names: str) -> SplitRules:
    """Returns the roles of projections back to the hidden states."""
    return {f"{name}.kernel": ("heads", "features") for name in names}


SHARED: SplitRules = {
    "embed_tokens.embedding": ("vocab", "features"),
    "lm_head.kernel": ("features", "vocab"),
    **widening("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"),
    **narrowing("o_proj", "down_proj"),
}


def on_mesh(rules: SplitRules, mesh: ModelMesh, config: DecoderConfig) -> SplitRules:
    """Returns the rules for a mesh, having checked that it can split this model."""
    # A vocabulary that does not divide is stored whole. The losses pad it to split their work.
    mesh.check_divides("hidden_size", config.hidden_size, "features")
    mesh.check_divides("num_attention_heads", config.num_attention_heads, "heads")
    mesh.check_divides("intermediate_size", config.intermediate_size, "heads")
    if config.num_key_value_heads % mesh.devices("heads") == 0:
        return rules
    # No head is cut in two. Each device makes them all, and keeps those of its own queries.
    return {**rules, **widening("k_proj", "v_proj", role=None)}
