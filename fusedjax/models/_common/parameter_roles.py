"""Which role splits each axis of a model's parameters, and how new ones are made so split."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fusedjax._base.axes import Dims
from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.sharding import ModelMesh, SplitRules, parameters_of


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
    "experts.gate_up_proj": ("experts", "features", None),
    "experts.down_proj": ("experts", None, "features"),
    **{f"{x}_lora.lora_{y}": ("experts",) for x in ("gate_up", "down") for y in "ab"},
}


def on_mesh(rules: SplitRules, mesh: ModelMesh, config: DecoderConfig) -> SplitRules:
    """Returns the rules for a mesh, having checked that it can split this model."""
    # A vocabulary that does not divide is stored whole. The losses pad it to split their work.
    mesh.check_divides("hidden_size", config.hidden_size, "features")
    mesh.check_divides("num_attention_heads", config.num_attention_heads, "heads")
    mesh.check_divides("num_experts", config.num_experts, "experts")
    for name, width in config.mlp_widths.items():
        mesh.check_divides(name, width, "heads")
    if config.num_key_value_heads % mesh.devices("heads") == 0:
        return rules
    # No head is cut in two. Each device makes them all, and keeps those of its own queries.
    return {**rules, **widening("k_proj", "v_proj", role=None)}


@dataclasses.dataclass(frozen=True)
class _Undrawn:
    """Stands in for a random parameter until its name, and so its split, is known."""

    stddev: float
    key: jax.Array
    shape: tuple[int, ...]
    dtype: Any = jnp.float32


def deferred_normal(stddev: float) -> Any:
    """As `nnx.initializers.normal`, but it leaves the drawing to `place`."""
    return functools.partial(_Undrawn, stddev)


def place(model: nnx.Module, mesh: ModelMesh, rules: SplitRules) -> None:
    """Draws the deferred parameters part by part, as one device would, and moves the vectors."""
    for path, parameter in parameters_of(model):
        value = parameter.get_value()
        parameter.set_value(placed(value, mesh, mesh.parameter_dims(rules, path, value.shape)))


def placed(value: Any, mesh: ModelMesh | None, dims: Dims) -> jax.Array:
    """Returns a parameter's value, drawn if it was deferred, and split as `dims`."""
    if not isinstance(value, _Undrawn):
        return value if mesh is None else mesh.put(value, dims)
    stddev, shape = jnp.array(value.stddev, value.dtype), tuple(value.shape)
    if mesh is None:
        return _normal(value.key, stddev, shape, stddev.dtype)
    return mesh.create(_normal, shape, stddev.dtype, dims, value.key, stddev)


def _normal(key: jax.Array, stddev: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    # XLA would fold `stddev` into the draw's own factor, and round otherwise than eager code.
    return jax.lax.optimization_barrier(jax.random.normal(key, shape, dtype)) * stddev
