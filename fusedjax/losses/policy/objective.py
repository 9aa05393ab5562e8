"""A policy objective: a term, and the masks, penalties and averaging that all of them share."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import sequences, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.shard import Shard
from fusedjax.losses._exponential import finite_exp
from fusedjax.losses._reduction import Counts, Metrics
from fusedjax.losses.policy.rollout import Batch, Rollout, check_rollout, mask_and_segments
from fusedjax.losses.policy.terms import Own, Term
from fusedjax.parallel._tokens import check_varies, on_tokens

Aggregation = Literal["token_mean", "sequence_mean", "sequence_sum"]
KlEstimator = Literal["k1", "k2", "k3"]

_STATIC = {"static": True}
_K3_BEND = 20.0  # Above this gap `k3` follows its tangent, so that it stays finite.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PolicyObjective:
    """What `objectives.grpo` and its kin return. Its numbers are the leaves of a pytree."""

    term: Term
    max_completion_length: Scalar | None
    beta: Scalar | None
    entropy_coef: Scalar | None
    top_entropy_quantile: Scalar | None
    off_policy_threshold: Scalar | None
    aggregation: Aggregation = dataclasses.field(metadata=_STATIC)
    kl_estimator: KlEstimator = dataclasses.field(metadata=_STATIC)
    bias_corrected_kl: bool = dataclasses.field(metadata=_STATIC)

    def denominator(self, rollout: Rollout, *, axes: Axes | None = None) -> Counts:
        """Returns a whole batch's counts, with which its micro-batches add up to its loss.

        Give it the rollout as the loss will get it: shifted, if the loss's is. Inside `shard_map`,
        `axes` names what to add the counts up over.
        """
        arrays = {"mask": check_rollout(rollout).mask, "segment_ids": rollout.segment_ids}
        check_varies("`denominator`", axes, arrays, "batch", "sequence")
        return on_tokens(_denominator, axes, arrays, objective=self)


def _denominator(shard: Shard, mask: Any, segment_ids: Any, objective: PolicyObjective) -> Counts:
    rows = shard.gather(mask_and_segments(mask, segment_ids), shard.rows)
    return counts(shard.rows, objective, *rows, float)


def counts(
    shard: Shard,
    objective: PolicyObjective,
    mask: jax.Array,
    segments: jax.Array | None,
    dtype: DTypeLike,
) -> Counts:
    """Returns the objective's divisor and the number of counted tokens, given whole rows."""
    counted = shard.sum(mask).astype(dtype)
    if objective.aggregation == "token_mean":
        return Counts(counted, counted)
    if segments is None:
        divisor = jnp.asarray(math.prod(mask.shape[:-1]) * shard.count, dtype)
    else:
        divisor = shard.sum(sequences.is_start(segments) & (segments != 0)).astype(dtype)
    if objective.max_completion_length is not None:
        divisor *= objective.max_completion_length
    return Counts(divisor, counted)


def uses_entropy(objective: PolicyObjective) -> bool:
    return objective.entropy_coef is not None or objective.top_entropy_quantile is not None


def spans_sequences(objective: PolicyObjective) -> bool:
    """Returns whether a token's loss depends on the other tokens of its sequence."""
    return objective.term.spans_sequences or objective.off_policy_threshold is not None


def spans_batch(objective: PolicyObjective) -> bool:
    """Returns whether it may depend on any token of the batch."""
    return isinstance(objective.term, Own) or objective.top_entropy_quantile is not None


def entropy_mask(
    shard: Shard, objective: PolicyObjective, entropy: jax.Array | None, mask: jax.Array
) -> jax.Array:
    """Returns the counted tokens whose entropy is at or above the objective's quantile."""
    if objective.top_entropy_quantile is None or entropy is None or mask.size == 0:
        return mask
    entropy = jax.lax.stop_gradient(entropy)
    everyone = shard.gather(jnp.where(mask, entropy, -jnp.inf), Shard())
    descending = jnp.sort(everyone, axis=None, descending=True)
    # A rank that is whole on paper, such as 0.7 * 10, must not be rounded down past itself.
    rank = objective.top_entropy_quantile * (shard.sum(mask) - 1) * (1 + 2.0**-22)
    threshold = descending[jnp.clip(rank.astype(jnp.int32), 0, descending.size - 1)]
    # A NaN is kept, so that it shows in the loss.
    return mask & ~(entropy < threshold)


def token_losses(
    objective: PolicyObjective, log_probs: jax.Array, batch: Batch, is_kept: jax.Array
) -> tuple[jax.Array, Metrics]:
    """Returns each token's term and penalty, and its metrics.

    Args:
        objective: With arrays for its numbers.
        log_probs: `[..., length]`, or a chunk's `[rows]`.
        batch: Its numbers are 0 where a token does not count.
        is_kept: The counted tokens that the entropy mask keeps.
    """
    mask, term = batch.rollout.mask, objective.term
    log_probs = tokens.keep(mask, log_probs)
    fixed = jax.lax.stop_gradient(log_probs)
    if batch.rollout.old_log_probs is None:
        batch = batch.with_fields(old_log_probs=fixed)
    rollout = batch.rollout
    metrics = {"clip_ratio": term.is_clipped(fixed, batch).astype(fixed.dtype)}

    factor = (is_kept & ~_is_off_policy(objective, fixed, batch)).astype(fixed.dtype)
    if rollout.sampler_ratio is not None:
        factor *= term.factor(rollout.sampler_ratio)
    if not isinstance(term, Own):
        # A dropped token's ratio may have overflowed. With no advantage it is clipped instead.
        batch = batch.with_fields(advantages=tokens.keep(factor != 0, rollout.advantages))
    losses = tokens.keep(factor != 0, term(log_probs, batch)) * factor
    # A bad label must show, though its token be dropped or clipped.
    losses = jnp.where(jnp.isnan(fixed), log_probs, losses)

    if rollout.ref_log_probs is not None:
        metrics["kl"] = kl = jax.lax.stop_gradient(_kl(objective, fixed, rollout))
        if objective.beta is not None:
            # A schedule that reaches 0 turns even an infinite penalty off.
            is_on = (objective.beta != 0) | jnp.isfinite(kl)
            losses += objective.beta * _kl(objective, *tokens.keep(is_on, (log_probs, rollout)))
    return losses, metrics


def _is_off_policy(objective: PolicyObjective, log_probs: jax.Array, batch: Batch) -> jax.Array:
    rollout = batch.rollout
    if objective.off_policy_threshold is None:
        return jnp.zeros(log_probs.shape, bool)
    drift = rollout.old_log_probs - log_probs
    if rollout.sampler_log_probs is not None:
        sampled = rollout.sampler_log_probs
        drift = tokens.keep(~jnp.isnan(sampled), sampled - log_probs)
    return (rollout.advantages < 0) & (batch.sequence_mean(drift) > objective.off_policy_threshold)


def _kl(objective: PolicyObjective, log_probs: jax.Array, rollout: Rollout) -> jax.Array:
    gap = rollout.ref_log_probs - log_probs
    if objective.kl_estimator == "k1":
        kl = -gap
    elif objective.kl_estimator == "k2":
        kl = jnp.square(gap) / 2
    else:
        kl = _k3(gap)
    if objective.bias_corrected_kl:
        kl *= finite_exp(log_probs - rollout.old_log_probs)
    return kl


@jax.custom_jvp
def _k3(gap: jax.Array) -> jax.Array:
    bent, excess = jnp.minimum(gap, _K3_BEND), jnp.maximum(gap - _K3_BEND, 0)
    return jnp.expm1(bent) * (1 + excess) - bent


# JAX's own rule gives `exp(gap) - 1`, which cancels while the policy is near its reference.
_k3.defjvps(lambda tangent, _, gap: jnp.expm1(jnp.minimum(gap, _K3_BEND)) * tangent)
