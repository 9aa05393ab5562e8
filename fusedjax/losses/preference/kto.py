"""KTO, which learns from rows that are each good or bad, and not paired."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.losses import _reduction as reductions
from fusedjax.losses._reduction import Metrics, Reducer
from fusedjax.losses.preference.reference import per_token_reference
from fusedjax.parallel._tokens import on_tokens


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
    axes: Axes | None = None,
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
        axes: How the arrays are split over a mesh, if their types do not say.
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
    arrays = {"log_probs": checks.float_array("log_probs", log_probs), "mask": mask}
    return on_tokens(
        _kto,
        axes,
        arrays | {"desirable": desirable, "ref_log_probs": ref_log_probs},
        numbers=(
            checks.scalar("kl", kl),
            checks.positive("beta", beta),
            checks.scalar("desirable_weight", desirable_weight, 0.0),
            checks.scalar("undesirable_weight", undesirable_weight, 0.0),
        ),
        reducer=Reducer("mean", denominator).checked(),
    )


def _kto(
    shard: Shard,
    log_probs: jax.Array,
    mask: Any,
    desirable: Any,
    ref_log_probs: Any,
    numbers: tuple[Scalar, ...],
    reducer: Reducer,
) -> tuple[jax.Array, Metrics]:
    is_desirable = checks.as_array("desirable", desirable) > 0
    if log_probs.ndim == 0 or is_desirable.shape != log_probs.shape[:-1]:
        raise ValueError(
            "`desirable` must have one flag for each row of `log_probs`, which are [..., length]. "
            f"Received desirable {is_desirable.shape} and log_probs {log_probs.shape}."
        )
    wide = wide_dtype(log_probs.dtype)
    counted = checks.per_token("mask", mask, log_probs.shape) != 0
    reference = per_token_reference(shard, ref_log_probs, counted, wide)
    kl, scale, *both_weights = (jnp.asarray(number, wide) for number in numbers)
    baseline = jnp.maximum(jax.lax.stop_gradient(kl), 0)
    weights = jnp.where(is_desirable, both_weights[0], both_weights[1])

    log_ratios = shard.row_sums(tokens.keep(counted, log_probs.astype(wide)) - reference)
    gains = jnp.where(is_desirable, log_ratios - baseline, baseline - log_ratios)
    has_tokens = shard.row_sums(counted) > 0
    losses = tokens.keep(has_tokens, weights * jax.nn.sigmoid(-scale * gains))

    def mean(values: jax.Array, rows: jax.Array) -> jax.Array:
        return reductions.divide(shard.rows.sum(tokens.keep(rows, values)), shard.rows.sum(rows))

    chosen = mean(scale * log_ratios, has_tokens & is_desirable)
    rejected = mean(scale * log_ratios, has_tokens & ~is_desirable)
    metrics = {
        "chosen_rewards": chosen,
        "rejected_rewards": rejected,
        "margin": chosen - rejected,
        "accuracy": mean((gains > 0).astype(wide), has_tokens),
    }
    loss = reducer.finish(shard.rows, losses, jnp.ones_like(losses))
    return loss, jax.lax.stop_gradient(metrics)
