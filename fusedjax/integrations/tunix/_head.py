"""Finds the head of a Tunix model, which exposes none, and checks that it gives the logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax.integrations.tunix import _axes
from fusedjax.losses.head import Head

_FEATURES = 8
# Above the error of any platform's tanh, and below that of 8-bit weights.
_TOLERANCE = 5e-4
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
    _probe(model, head, owner, name)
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


def _probe(model: Any, head: Head, owner: str, name: str) -> None:
    """Raises unless `head` describes what the model does with `model.<owner>.<name>`.

    Inside a training step the real weights are tracers, which cannot be compared. So the model runs
    on small made-up weights, while the step is being traced, and adds nothing to its program.
    """
    # Each logit is one product of numbers that any float holds, so the matmul's dtype is no matter.
    kernel = np.random.default_rng(0).integers(-255, 256, (_FEATURES, head.vocab_size)) / 16
    expected = 2 * kernel
    if head.softcap is not None:
        expected = float(head.softcap) * np.tanh(expected / float(head.softcap))

    rule = "The model's logits must be one matmul with its head, and at most a softcap."
    with jax.ensure_compile_time_eval():
        hidden = jnp.asarray(2 * np.eye(_FEATURES)[None], jnp.float32)
        weights = nnx.Param(jnp.asarray(kernel.T if head.is_tied else kernel, jnp.float32))
        try:
            found = _logits(_only_head(model, owner, {name: weights}, hidden), hidden)
        except Exception as error:
            raise ValueError(
                f"{rule} Received a `{type(model).__name__}` whose head does not run on "
                f"`{owner}.{name}` alone, as the error above shows. {_FIX}"
            ) from error
    for method, logits in found.items():
        gap = np.inf
        if logits.shape == (1, *expected.shape):
            gap = float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
        if not gap < _TOLERANCE:
            raise ValueError(
                f"{rule} Received a `{type(model).__name__}` whose `{method}` is {gap:.1e} from "
                f"that, by relative norm, so its head is quantised or changed. {_FIX}"
            )


def _only_head(model: Any, owner: str, weights: dict[str, Any], hidden: jax.Array) -> Any:
    """Returns a model of the same class, in which `hidden` goes straight to the head."""
    # Only Gemma 4 has inputs for each layer.
    inputs = {"encode": lambda tokens: hidden, "encode_per_layer_input": lambda *_: None}
    parts = {"embedder": _replace(model.embedder, **inputs)}
    parts[owner] = _replace(parts.get(owner, getattr(model, owner)), **weights)
    return _replace(model, layers=(), final_norm=lambda states: states, **parts)


def _logits(model: Any, hidden: jax.Array) -> dict[str, np.ndarray]:
    zeros, mask = jnp.zeros((1, _FEATURES), int), jnp.ones((1, _FEATURES, _FEATURES), bool)
    return {
        "compute_final_logits": np.asarray(model.compute_final_logits(hidden), float),
        # qwix applies its rules only inside `__call__`, so only this sees its rounding.
        "__call__": np.asarray(model(zeros, zeros, None, mask)[0], float),
    }


def _replace(module: Any, **attributes: Any) -> Any:
    # NNX refuses to set an attribute from another trace, even on a copy.
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy
