"""The post-training demos' losses the usual way, in plain JAX, to run beside fusedjax's.

They also run each row by itself, and share no prompt.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fusedjax.demo import dpo, grpo

# Written out, not read from the objectives, so that the two runs share no arithmetic.
_GRPO_EPSILON, _GRPO_BETA = 0.2, 0.05
_DPO_BETA = 0.1
_HARD_WEIGHT, _SOFT_WEIGHT = 0.1, 0.9

_Result = tuple[jax.Array, dict[str, Any]]


def grpo_loss(model: Any, reference: Any, batch: grpo.Batch) -> _Result:
    """Returns the clipped surrogate with a KL penalty, averaged within each completion."""
    packing, _, rollout = batch
    tokens = packing.unpack(packing.tokens)
    mask, advantages = rollout.mask[:, :-1], rollout.advantages[:, None]
    log_probs = _of_next(_log_softmax(model, tokens, grpo.TEMPERATURE), tokens)
    ref_log_probs = _of_next(_log_softmax(reference, tokens, grpo.TEMPERATURE), tokens)
    ratio = jnp.exp(jnp.where(mask, log_probs - rollout.old_log_probs[:, :-1], 0))
    clipped = ratio.clip(1 - _GRPO_EPSILON, 1 + _GRPO_EPSILON)
    gap = jnp.where(mask, ref_log_probs - log_probs, 0)
    kl = jnp.expm1(gap) - gap
    surrogate = jnp.minimum(ratio * advantages, clipped * advantages)
    terms = _GRPO_BETA * kl - rollout.sampler_ratio[:, :-1] * surrogate
    return terms.mean(1, where=mask).mean(), {"kl": kl.mean(where=mask)}


def dpo_loss(model: Any, reference: Any, batch: dpo.Batch) -> _Result:
    """Returns the sigmoid loss."""
    packing, is_completion = batch
    tokens = packing.unpack(packing.tokens)
    log_probs, ref_log_probs = (
        _of_next(_log_softmax(each, tokens), tokens) for each in (model, reference)
    )
    rewards = _DPO_BETA * (log_probs - ref_log_probs).sum(-1, where=is_completion[..., 1:])
    margins = rewards[:, 0] - rewards[:, 1]
    metrics = {"margin": margins.mean(), "accuracy": (margins > 0).mean()}
    return -jax.nn.log_sigmoid(margins).mean(), metrics


def distillation_loss(student: Any, teacher: Any, tokens: jax.Array) -> _Result:
    """Returns a blend of the KL divergence from the teacher, and cross-entropy."""
    log_q, log_p = _log_softmax(student, tokens), _log_softmax(teacher, tokens)
    soft = (jnp.exp(log_p) * (log_p - log_q)).sum(-1).mean()
    hard = -_of_next(log_q, tokens).mean()
    return _SOFT_WEIGHT * soft + _HARD_WEIGHT * hard, {"soft_loss": soft, "hard_loss": hard}


def _log_softmax(model: Any, tokens: jax.Array, temperature: float = 1.0) -> jax.Array:
    """Returns `[..., length - 1, vocab]`: the array that fusedjax never holds."""
    hidden, head = model(tokens)[..., :-1, :], model.head
    kernel = (head.kernel.T if head.is_tied else head.kernel).astype(hidden.dtype)
    logits = jnp.matmul(hidden, kernel, preferred_element_type=jnp.float32)
    return jax.nn.log_softmax(logits / temperature)


def _of_next(log_probs: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, tokens[..., 1:, None], axis=-1)[..., 0]
