"""KTO, which learns from rows that are each good or bad, and not paired."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._core import checks, tokens
from fusedjax._core import reduction as reductions
from fusedjax._core.checks import Scalar
from fusedjax._core.implementation import Implementation, check_name
from fusedjax._core.reduction import Metrics
from fusedjax._core.softmax import wide_dtype
from fusedjax.losses.preference.reference import per_token_reference


def kto_loss(
    log_probs: ArrayLike,
    mask: ArrayLike,
    desirable: ArrayLike,
    *,
    ref_log_probs: ArrayLike,
    kl: Scalar = 0.0,
    beta: Scalar = 0.1,
    desirable_weight: Scalar = 1.0,
    undesirable_weight: Scalar = 1.0,
    denominator: Scalar | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns the mean over rows of Kahneman-Tversky optimisation's loss.

    With `x` a row's summed log-probability less the reference's, a desirable row's loss is
    `sigmoid(beta * (kl - x))`, and another's is `sigmoid(beta * (x - kl))`.

    Args:
        log_probs: `[B, T]`, from `log_probs` or `linear_log_probs`.
        mask: Booleans or 0/1, `[B, T]`. A row with no tokens gives 0, and stays in the divisor.
        desirable: Booleans, 0/1 or -1/1, `[B]`.
        ref_log_probs: `[B, T]`, or each row's sum, `[B]`. They get no gradient.
        kl: The policy's KL from the reference, usually the mean `x` of answers given to the wrong
            prompts. It gets no gradient, and an estimate below 0 counts as 0.
        beta: Larger values keep the policy nearer its reference.
        desirable_weight: Multiplies the desirable rows' losses.
        undesirable_weight: Multiplies the others'.
        denominator: Replaces the number of rows, so that micro-batches add up to the whole batch.
        implementation: Either gives the same program, since nothing here spans the vocabulary.

    Returns:
        The loss, and metrics without gradients, of the rows that have tokens: `chosen_rewards` and
        `rejected_rewards`, the mean `beta * x` of each kind, their `margin`, and `accuracy`, the
        share whose `x` is on the right side of `kl`.

    Examples:
        >>> same, mask = jnp.zeros((2, 3)), jnp.ones((2, 3))
        >>> float(kto_loss(same, mask, jnp.array([True, False]), ref_log_probs=same)[0])
        0.5
    """
    check_name(implementation)
    log_probs = checks.float_array("log_probs", log_probs)
    is_desirable = checks.as_array("desirable", desirable) > 0
    if log_probs.ndim == 0 or is_desirable.shape != log_probs.shape[:-1]:
        raise ValueError(
            "`desirable` must have one flag for each row of `log_probs`, which are [..., length]. "
            f"Received desirable {is_desirable.shape} and log_probs {log_probs.shape}."
        )
    wide = wide_dtype(log_probs.dtype)
    counted = checks.per_token("mask", mask, log_probs.shape) != 0
    reference = per_token_reference(ref_log_probs, counted, wide)
    denominator = reductions.check("mean", denominator)
    baseline = jnp.maximum(jax.lax.stop_gradient(jnp.asarray(checks.scalar("kl", kl), wide)), 0)
    scale = jnp.asarray(checks.positive("beta", beta), wide)
    weights = jnp.where(
        is_desirable,
        jnp.asarray(checks.scalar("desirable_weight", desirable_weight, 0.0), wide),
        jnp.asarray(checks.scalar("undesirable_weight", undesirable_weight, 0.0), wide),
    )

    log_ratios = (tokens.keep(counted, log_probs.astype(wide)) - reference).sum(axis=-1)
    gains = jnp.where(is_desirable, log_ratios - baseline, baseline - log_ratios)
    has_tokens = counted.any(axis=-1)
    losses = tokens.keep(has_tokens, weights * jax.nn.sigmoid(-scale * gains))

    def mean(values: jax.Array, rows: jax.Array) -> jax.Array:
        return reductions.divide(tokens.keep(rows, values).sum(), rows.sum())

    chosen = mean(scale * log_ratios, has_tokens & is_desirable)
    rejected = mean(scale * log_ratios, has_tokens & ~is_desirable)
    metrics = {
        "chosen_rewards": chosen,
        "rejected_rewards": rejected,
        "margin": chosen - rejected,
        "accuracy": mean((gains > 0).astype(wide), has_tokens),
    }
    loss = reductions.finish(losses.sum(), jnp.ones_like(losses), "mean", denominator)
    return loss, jax.lax.stop_gradient(metrics)
