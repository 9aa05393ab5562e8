"""Policy losses, from log-probabilities or straight from the hidden states."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax._runtime.implementation import Implementation, check_name, choose
from fusedjax.losses import _reduction as reductions
from fusedjax.losses._inputs import with_arrays
from fusedjax.losses._reduction import Counts, Metrics, Reducer, Reduction
from fusedjax.losses._sharding import HeadCall, on_head
from fusedjax.losses.head import Head
from fusedjax.losses.policy import objective as formulas
from fusedjax.losses.policy import value_checks
from fusedjax.losses.policy.objective import PolicyObjective
from fusedjax.losses.policy.rollout import Batch, Rollout, check_rollout
from fusedjax.losses.policy.terms import Own
from fusedjax.ops.lm_head.formula import FormulaLoss
from fusedjax.ops.lm_head.one_pass import Extras, Outcome
from fusedjax.ops.log_probs.softmax import OptionalStatistics, Statistics
from fusedjax.parallel._tokens import on_tokens


def policy_loss(
    log_probs: ArrayLike,
    rollout: Rollout,
    objective: PolicyObjective,
    *,
    entropy: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | Counts | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns a policy objective's loss, given the sampled tokens' log-probabilities.

    Args:
        log_probs: `[B, T]`, from `log_probs` or `linear_log_probs`.
        rollout: Lined up with `log_probs`. Its mask says which tokens count.
        objective: Such as `objectives.grpo()`.
        entropy: `[B, T]`. An entropy bonus or mask needs it.
        reduction: `"mean"` is the objective's own average, and `"sum"` leaves its divisor out.
            `"none"` gives each token's loss and metrics, with no weight for its sequence's length.
        denominator: Replaces the divisor. With `objective.denominator(whole_rollout)`,
            micro-batches add up to the whole batch.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: Either gives the same program, since nothing here spans the vocabulary.

    Returns:
        The loss, in float32 unless `log_probs` are float64, and metrics without gradients:
        `num_tokens` and, as means over those tokens, `clip_ratio`, `kl` given a reference, and
        `entropy` if it is given.

    Examples:
        >>> from fusedjax import objectives
        >>> rollout = Rollout(mask=jnp.ones((2, 3)), advantages=jnp.array([1.0, 2.0]))
        >>> loss, _ = policy_loss(jnp.zeros((2, 3)), rollout, objectives.grpo())
        >>> round(float(loss), 3)
        -1.5
    """
    check_name(implementation)
    per_token = {
        "log_probs": checks.float_array("log_probs", log_probs),
        "entropy": None if entropy is None else checks.float_array("entropy", entropy),
        "rollout": check_rollout(rollout),
    }
    objective, reducer = _check_objective(objective, rollout), Reducer(reduction, denominator)
    result = on_tokens(_of_given, axes, per_token, objective=objective, reducer=reducer)
    value_checks.check_against_log_probs(rollout, log_probs)
    return result


def linear_policy_loss(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    labels: ArrayLike,
    rollout: Rollout,
    objective: PolicyObjective,
    *,
    temperature: Scalar = 1.0,
    denominator: Scalar | Counts | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns `policy_loss` of a head's logits, without ever holding them all.

    It takes cross-entropy's three matmuls, and like it keeps the weights' gradient in float32. It
    takes four for an entropy mask, for your own `term_fn`, and for a sequence-level objective
    whose rows are longer than a chunk or are split over devices. A default chunk grows to hold up
    to 4,096 tokens. The arguments that are not listed here are those of `policy_loss`.

    Args:
        hidden: Final hidden states, `[B, T, features]`. The matmuls run in their dtype.
        head: The output projection: a `Head`, or its `[features, vocab]` weights.
        labels: The sampled tokens, `[B, T]`, already shifted to line up with `hidden`.
        rollout: Lined up with `labels`. Its mask alone says which tokens count, and the others
            are skipped. A label that it counts must be in the vocabulary: a negative one means
            that the two are out of step. That is an error, or gives NaN if either is traced.
        temperature: Divides the logits. Give the one that the tokens were sampled at.
        return_entropy: Whether to report `entropy` even if the objective does not use it.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Returns:
        The loss and metrics, as `policy_loss` gives them.

    Examples:
        >>> from fusedjax import objectives
        >>> hidden, kernel, labels = jnp.ones((2, 3, 8)), jnp.zeros((8, 4)), jnp.ones((2, 3), int)
        >>> rollout = Rollout(mask=jnp.ones((2, 3)), advantages=jnp.array([1.0, 2.0]))
        >>> loss, metrics = linear_policy_loss(hidden, kernel, labels, rollout, objectives.dapo())
        >>> float(loss), int(metrics["num_tokens"])
        (-1.5, 6)
    """
    checks.flag("return_entropy", return_entropy)
    call = HeadCall.of(hidden, head, chunk_size, implementation)
    result = on_head(
        _of_hidden,
        axes,
        call,
        {"labels": labels, "rollout": check_rollout(rollout)},
        objective=_check_objective(objective, rollout),
        temperature=temperature,
        reducer=Reducer("mean", denominator),
        return_entropy=return_entropy,
    )
    value_checks.check_against_labels(rollout, labels, call.vocab_size(axes))
    return result


def _check_objective(objective: Any, rollout: Rollout) -> PolicyObjective:
    example = "a policy objective, such as `objectives.grpo()`"
    checks.instance("objective", objective, PolicyObjective, example)
    if objective.beta is not None and rollout.ref_log_probs is None:
        raise ValueError(
            "`beta` weighs the KL from a reference model, so the rollout needs `ref_log_probs`. "
            "Received None. Get them from `linear_log_probs`, or leave `beta` out."
        )
    return objective


def _of_given(
    shard: Shard,
    log_probs: jax.Array,
    entropy: jax.Array | None,
    rollout: Rollout,
    objective: PolicyObjective,
    reducer: Reducer,
) -> tuple[jax.Array, Metrics]:
    wide = wide_dtype(log_probs.dtype)
    batch = Batch.of(shard, rollout, "log_probs", log_probs.shape, wide)
    if entropy is not None:
        checks.same_shape("entropy", entropy, "log_probs", log_probs.shape)
    elif formulas.uses_entropy(objective):
        raise ValueError(
            "An objective with `entropy_coef` or `top_entropy_quantile` needs `entropy`. Received "
            "None. `log_probs(..., return_entropy=True)` gives it."
        )
    log_probs, entropy, objective = with_arrays((log_probs, entropy, objective), wide)
    return _of_log_probs(shard, log_probs, entropy, batch, objective, reducer)


def _of_hidden(
    shard: Shard,
    call: HeadCall,
    labels: Any,
    rollout: Rollout,
    objective: PolicyObjective,
    temperature: Scalar,
    reducer: Reducer,
    return_entropy: bool,
) -> tuple[jax.Array, Metrics]:
    layout, rows, projection = call.inputs(temperature)
    wide, vocab_size = wide_dtype(rows.dtype), projection.vocab.size
    objective = with_arrays(objective, wide)
    batch = Batch.of(shard, rollout, "labels", layout.shape, wide)
    own = shard.cut(batch, shard.rows)
    mask = own.rollout.mask
    counted, flat_labels = layout.flatten(mask), layout.labels(labels, mask, vocab_size)
    flat_labels = jnp.where(counted & (flat_labels < 0), vocab_size, flat_labels)
    choice = choose(call.implementation, rows.dtype)
    has_entropy = return_entropy or formulas.uses_entropy(objective)
    needs = OptionalStatistics(entropy=has_entropy, stops_entropy=objective.entropy_coef is None)
    spans_rows = formulas.spans_sequences(objective)
    span = mask.shape[-1] if spans_rows and mask.size else 1
    loss = FormulaLoss(_chunk_formula, needs, call.chunk_size, span)

    spans_more = formulas.spans_batch(objective) or (spans_rows and shard.splits_rows)
    if spans_more or not loss.fits_a_chunk(choice, rows, projection):
        statistics = loss.statistics(choice, rows, projection, flat_labels)
        log_probs, _, entropy, _ = jax.tree.map(layout.unflatten, statistics)
        return _of_log_probs(shard, log_probs, entropy, batch, objective, reducer)

    kept = batch.rollout.mask
    divisor, bonus_scale = _divisors(shard.rows, objective, batch, kept, reducer)
    extras = Extras((flat_labels, own.flatten(layout)), (objective, bonus_scale))
    total, metrics = loss.total(choice, rows, projection, extras, counted, counted.astype(wide))
    return reductions.divide(shard.sum(total), divisor), _token_means(shard, metrics, mask)


def _of_log_probs(
    shard: Shard,
    log_probs: jax.Array,
    entropy: jax.Array | None,
    batch: Batch,
    objective: PolicyObjective,
    reducer: Reducer,
) -> tuple[jax.Array, Metrics]:
    """`batch` has whole rows, and the other arrays are the shard's own."""
    seen = Shard() if isinstance(objective.term, Own) else shard.rows
    log_probs, entropy = shard.gather((log_probs, entropy), seen)
    batch = shard.rows.gather(batch, seen)
    mask = batch.rollout.mask
    is_kept = formulas.entropy_mask(seen, objective, entropy, mask)
    divisor, bonus_scale = _divisors(seen, objective, batch, is_kept, reducer)
    scale = None if reducer.reduction == "none" else bonus_scale
    outcome = _formula(log_probs, entropy, batch.only(mask), objective, is_kept, scale)
    if reducer.reduction == "none":
        losses, metrics = shard.cut(outcome, seen)
        return losses, {**metrics, "num_tokens": seen.sum(mask)}
    mean = reductions.divide(seen.sum(outcome.losses), divisor)
    return mean, _token_means(seen, outcome.report, mask)


def _chunk_formula(
    statistics: Statistics, batch: Batch, shared: Any, counted: jax.Array
) -> Outcome:
    (objective, bonus_scale), batch = shared, batch.only(counted)
    return _formula(statistics.log_prob, statistics.entropy, batch, objective, counted, bonus_scale)


def _formula(
    log_probs: jax.Array,
    entropy: jax.Array | None,
    batch: Batch,
    objective: PolicyObjective,
    is_kept: jax.Array,
    bonus_scale: jax.Array | None,
) -> Outcome:
    """Returns each token's share of the sum or, with no `bonus_scale`, its unweighted loss."""
    losses, metrics = formulas.token_losses(objective, log_probs, batch, is_kept)
    if bonus_scale is not None and objective.aggregation == "sequence_mean":
        losses /= batch.lengths
    if entropy is not None:
        metrics["entropy"] = jax.lax.stop_gradient(entropy)
        if objective.entropy_coef is not None:
            bonus = objective.entropy_coef * tokens.keep(is_kept, entropy)
            losses -= bonus if bonus_scale is None else bonus * bonus_scale
    return tokens.keep(batch.rollout.mask, Outcome(losses, metrics))


def _divisors(
    shard: Shard, objective: PolicyObjective, batch: Batch, is_kept: jax.Array, reducer: Reducer
) -> tuple[Scalar, jax.Array]:
    """Returns the divisor, and what a token's entropy bonus weighs before that division."""
    rollout = batch.rollout
    own = formulas.counts(shard, objective, rollout.mask, rollout.segment_ids, batch.lengths.dtype)
    divisor, mean_weight = reducer.divisors(own)
    return divisor, reductions.divide(mean_weight, shard.sum(is_kept))


def _token_means(shard: Shard, metrics: Metrics, mask: jax.Array) -> Metrics:
    count = shard.sum(mask)
    means = {name: reductions.divide(shard.sum(values), count) for name, values in metrics.items()}
    return {**means, "num_tokens": count}
