"""Finds the head of a Tunix model, which exposes none."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fusedjax.integrations.tunix import _axes, _probe
from fusedjax.losses.head import Head

_FIX = (
    "Keep qwix's rules off it, with a `module_path` that matches neither `lm_head` nor `embedder`, "
    "or keep Tunix's own loss."
)


def head_of(model: nnx.Module) -> Head:
    """Returns the output projection of one of Tunix's Llama, Qwen or Gemma models.

    It holds the model's own weights, so call this inside the function that is differentiated.
    Its logits are those of `model.compute_final_logits`, which is checked at trace time. On a
    mesh, its `axes` are those of the model's sharding config.

    Args:
        model: It may have adapters and quantised weights anywhere but in its head.

    Raises:
        TypeError: If the model is not laid out as those are.
        ValueError: If its head is adapted or quantised, or computes anything else.
    """
    _check_layout(model)
    is_tied = getattr(model, "lm_head", None) is None
    owner, name = ("embedder", "input_embedding") if is_tied else ("lm_head", "w")
    weights = _plain_weights(model, owner, name)
    # Gemma 1 and 2 read a copy of the config's cap, which their users may have changed.
    softcap = getattr(model, "final_logits_softcap", _config(model, "final_logit_softcap"))
    axes = _axes.of_head(model, weights, is_tied)
    head = (Head.tied if is_tied else Head)(weights, softcap=softcap, axes=axes)
    _probe.check(model, head, owner, name, _FIX)
    return head


def head_input(model: nnx.Module, head: Head, hidden: jax.Array) -> jax.Array:
    """Casts the hidden states to the dtype that the model multiplies them by its head in."""
    dtype = _config(model, "dtype")
    return hidden.astype(jnp.result_type(hidden, head.kernel) if dtype is None else dtype)


def _config(model: Any, name: str) -> Any:
    return getattr(model.config, name, None)


def _check_layout(model: Any) -> None:
    needed = ("config", "embedder", "layers", "final_norm", "compute_final_logits")
    if missing := [name for name in needed if not hasattr(model, name)]:
        raise TypeError(
            "`model` must be one of Tunix's Llama, Qwen or Gemma models. Received a "
            f"`{type(model).__name__}`, which has no `{'`, `'.join(missing)}`. For another model, "
            "make its `fusedjax.Head` yourself, and pass that to a `linear_` loss."
        )


def _plain_weights(model: Any, owner: str, name: str) -> jax.Array:
    module = getattr(model, owner)
    if not hasattr(module, name):
        raise TypeError(
            f"`model.{owner}` must keep its weights in `{name}`, as Tunix's does. Received a "
            f"`{type(module).__name__}`. Make its `fusedjax.Head` yourself, and pass that to a "
            "`linear_` loss."
        )
    # A new adapter adds exactly 0, so no comparison of logits would find it.
    adapters = [key for key, value in vars(module).items() if isinstance(value, nnx.LoRAParam)]
    if adapters:
        raise ValueError(
            f"The head must have no adapter. Received `{'`, `'.join(adapters)}` in "
            f"`model.{owner}`. {_FIX}"
        )
    stored = getattr(module, name)
    weights = stored.get_value() if isinstance(stored, nnx.Variable) else stored
    dtype = getattr(weights, "dtype", None) if isinstance(stored, nnx.Variable) else None
    if dtype not in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        raise ValueError(
            f"The head must not be quantised. Received `model.{owner}.{name}` as "
            f"`{dtype or type(weights).__name__}`, not floats of 16 bits or more. {_FIX}"
        )
    return weights
