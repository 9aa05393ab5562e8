"""Checks that a `Head` gives a Tunix model's logits.

Inside a training step the real weights are tracers, which cannot be compared. So the model's code
runs on small made-up weights, while the step is being traced, and adds nothing to its program.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax.losses.head import Head

_FEATURES = 8
# Above the error of any platform's tanh, and below that of 8-bit weights.
_TOLERANCE = 5e-4


def check(model: Any, head: Head, owner: str, name: str, fix: str) -> None:
    """Raises unless `head` describes what the model does with `model.<owner>.<name>`."""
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
                f"`{owner}.{name}` alone, as the error above shows. {fix}"
            ) from error
    for method, logits in found.items():
        gap = np.inf
        if logits.shape == (1, *expected.shape):
            gap = float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
        if not gap < _TOLERANCE:
            raise ValueError(
                f"{rule} Received a `{type(model).__name__}` whose `{method}` is {gap:.1e} from "
                f"that, by relative norm, so its head is quantised or changed. {fix}"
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
