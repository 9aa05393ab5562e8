"""One loss of each kind, as `loss(api, hidden, kernel, labels)`, and the same with whole logits.

The leading axis of `hidden`, if it has two, is the batch. The rest is made from the labels.
"""

import jax
import jax.numpy as jnp

from fusedjax import Rollout, Teacher, objectives


def rollout_of(labels):
    noise = jnp.sin(labels.astype(jnp.float32))
    return Rollout(labels >= 0, noise, noise - 4, -noise - 4)


def _policy(default):
    def loss(api, hidden, kernel, labels, objective=default, *, is_fused=True, **options):
        rollout = rollout_of(labels)
        if is_fused:
            return api.linear_policy_loss(hidden, kernel, labels, rollout, objective, **options)
        log_probs, entropy = api.log_probs(hidden @ kernel, labels, return_entropy=True)
        return api.policy_loss(log_probs, rollout, objective, entropy=entropy, **options)

    loss.objective = default
    loss.denominator = lambda labels: default.denominator(rollout_of(labels))
    return loss


def _pairs(labels):
    return labels.reshape(-1, 2, labels.shape[-1] // 2)


def _preference(default):
    def loss(api, hidden, kernel, labels, objective=default, *, is_fused=True, **options):
        labels = _pairs(labels)
        hidden = hidden.reshape(*labels.shape, -1)
        options["ref_log_probs"] = rollout_of(labels).ref_log_probs
        if is_fused:
            return api.linear_preference_loss(hidden, kernel, labels, objective, **options)
        log_probs = api.log_probs(hidden @ kernel, labels)
        return api.preference_loss(log_probs, labels >= 0, objective, **options)

    loss.objective = default
    loss.denominator = lambda labels: default.denominator(_pairs(labels) >= 0)
    return loss


def _distillation(default):
    def loss(api, hidden, kernel, labels, objective=default, *, is_fused=True, **options):
        teacher = jax.lax.stop_gradient(Teacher(hidden[..., :8], kernel[-8:]))
        if is_fused:
            rest = (teacher, labels, objective)
            return api.linear_distillation_loss(hidden, kernel, *rest, **options)
        logits = hidden @ kernel, teacher.hidden @ teacher.head
        return api.distillation_loss(*logits, labels, objective, **options)

    loss.objective = default
    loss.denominator = lambda labels: (labels >= 0).sum()
    return loss


LOSSES = {
    "grpo": _policy(objectives.grpo(beta=0.1, entropy_coef=0.05)),
    "gspo": _policy(objectives.gspo(beta=0.1)),
    "dpo": _preference(objectives.dpo(nll_weight=0.3)),
    "jsd": _distillation(objectives.jsd(hard_weight=0.3, temperature=2.0)),
    "cosine": _distillation(objectives.cosine()),
}
