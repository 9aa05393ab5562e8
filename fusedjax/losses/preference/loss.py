"""Losses on pairs, from log-probabilities or straight from the hidden states."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks, sequences, tokens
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
from fusedjax.losses.preference import objective as formulas
from fusedjax.losses.preference.objective import Pair, PreferenceObjective
from fusedjax.losses.preference.reference import per_token_reference
from fusedjax.ops.lm_head.formula import FormulaLoss
from fusedjax.ops.lm_head.one_pass import Extras, Outcome
from fusedjax.ops.log_probs.softmax import OptionalStatistics, Statistics
from fusedjax.parallel._tokens import on_tokens


def preference_loss(
    log_probs: ArrayLike,
    mask: ArrayLike,
    objective: PreferenceObjective,
    *,
    ref_log_probs: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | Counts | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns a preference objective's loss, given the answers' log-probabilities.

    Args:
        log_probs: `[pairs, 2, T]`, the chosen row first. `pairs` may be several axes.
        mask: Booleans or 0/1, `[pairs, 2, T]`: the answers' tokens. A pair with none gives 0, and
            stays in the divisor.
        objective: Such as `objectives.dpo()`.
        ref_log_probs: For DPO: `[pairs, 2, T]`, or each row's sum, `[pairs, 2]`. No gradient.
        reduction: `"mean"` or `"sum"` over the pairs, or `"none"` for each pair's loss and metrics.
        denominator: Replaces the number of pairs. With `objective.denominator(whole_mask)`,
            micro-batches add up to the whole batch, likelihood term included.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: Either gives the same program, since nothing here spans the vocabulary.

    Returns:
        The loss, in float32 unless `log_probs` are float64, and metrics without gradients:
        `chosen_rewards`, `rejected_rewards`, `margin` and `accuracy`, as means over the pairs that
        have tokens, and `nll_loss` if that term is on. That is always one mean over tokens.

    Examples:
        >>> from fusedjax import objectives
        >>> same, mask = jnp.zeros((1, 2, 3)), jnp.ones((1, 2, 3))
        >>> loss, _ = preference_loss(same, mask, objectives.dpo(), ref_log_probs=same)
        >>> round(float(loss), 3)
        0.693
    """
    check_name(implementation)
    log_probs, reducer = checks.float_array("log_probs", log_probs), Reducer(reduction, denominator)
    per_token = {"log_probs": log_probs, "mask": mask, "ref_log_probs": ref_log_probs}
    return on_tokens(_of_given, axes, per_token, objective=objective, reducer=reducer)


def linear_preference_loss(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    labels: ArrayLike,
    objective: PreferenceObjective,
    *,
    where: ArrayLike | None = None,
    ref_log_probs: ArrayLike | None = None,
    denominator: Scalar | Counts | None = None,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns `preference_loss` of a head's logits, without ever holding them all.

    While a pair fits a chunk it takes cross-entropy's three matmuls, and like it keeps the weights'
    gradient in float32. Otherwise, and if rows are split over devices, it takes four. A default
    chunk grows to hold up to 4,096 tokens. `objective`, `denominator` and `axes` are as in
    `preference_loss`.

    Args:
        hidden: Final hidden states, `[pairs, 2, T, features]`, the chosen row first.
        head: The output projection: a `Head`, or its `[features, vocab]` weights.
        labels: Token ids, `[pairs, 2, T]`, already shifted to line up with `hidden`. A negative id
            does not count, and one past the vocabulary is an error, or gives NaN if it is traced.
        where: Booleans or 0/1, `[pairs, 2, T]`. Tokens that do not count are skipped.
        ref_log_probs: For DPO: `linear_log_probs` of the reference model, or each row's sum.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Returns:
        The loss and metrics, as `preference_loss` gives them.

    Examples:
        >>> from fusedjax import objectives
        >>> hidden, labels = jnp.ones((1, 2, 3, 8)), jnp.zeros((1, 2, 3), int)
        >>> loss, _ = linear_preference_loss(hidden, jnp.zeros((8, 2)), labels, objectives.cpo())
        >>> round(float(loss), 3)
        1.386
    """
    call = HeadCall.of(hidden, head, chunk_size, implementation)
    per_token = {"labels": labels, "where": where, "ref_log_probs": ref_log_probs}
    reducer = Reducer("mean", denominator)
    return on_head(_of_hidden, axes, call, per_token, objective=objective, reducer=reducer)


def _of_given(
    shard: Shard,
    log_probs: jax.Array,
    mask: Any,
    ref_log_probs: Any,
    objective: Any,
    reducer: Reducer,
) -> tuple[jax.Array, Metrics]:
    formulas.check_pairs("log_probs", log_probs.shape)
    wide = wide_dtype(log_probs.dtype)
    counted = checks.per_token("mask", mask, log_probs.shape) != 0
    objective, reference = _checked(shard, objective, ref_log_probs, counted, wide)
    return _of_log_probs(shard, log_probs.astype(wide), reference, counted, objective, reducer)


def _of_hidden(
    shard: Shard,
    call: HeadCall,
    labels: Any,
    where: Any,
    ref_log_probs: Any,
    objective: Any,
    reducer: Reducer,
) -> tuple[jax.Array, Metrics]:
    layout, rows, projection = call.inputs()
    formulas.check_pairs("hidden", layout.shape)
    wide = wide_dtype(rows.dtype)
    flat_labels = layout.labels(labels, where, projection.vocab.size)
    counted = flat_labels >= 0
    mask = layout.unflatten(counted)
    objective, reference = _checked(shard, objective, ref_log_probs, mask, wide)
    choice = choose(call.implementation, rows.dtype)
    span = 2 * mask.shape[-1] if mask.size else 1
    loss = FormulaLoss(_chunk_formula, OptionalStatistics(), call.chunk_size, span)

    if shard.splits_rows or not loss.fits_a_chunk(choice, rows, projection):
        flat = loss.statistics(choice, rows, projection, flat_labels).log_prob
        return _of_log_probs(shard, layout.unflatten(flat), reference, mask, objective, reducer)

    divisor, nll_scale = _divisors(shard, mask, wide, reducer)
    per_token = jax.tree.map(layout.flatten, _PairTokens.of(mask, reference))
    extras = Extras((flat_labels, per_token), (objective, nll_scale))
    total, flat = loss.total(choice, rows, projection, extras, counted, counted.astype(wide))
    log_probs = layout.unflatten(flat)
    _, metrics = _of_log_probs(shard, log_probs, reference, mask, objective, Reducer())
    return reductions.divide(shard.sum(total), divisor), metrics


def _checked(
    shard: Shard, objective: Any, ref_log_probs: Any, mask: jax.Array, dtype: DTypeLike
) -> tuple[PreferenceObjective, jax.Array]:
    example = "a preference objective, such as `objectives.dpo()`"
    checks.instance("objective", objective, PreferenceObjective, example)
    if objective.has_reference and ref_log_probs is None:
        raise ValueError(
            "DPO's rewards are relative to a reference model, so it needs `ref_log_probs`. "
            "Received None. Get them from `linear_log_probs`. For DPO with no reference, use "
            "`objectives.cpo(nll_weight=0)`."
        )
    if ref_log_probs is None:
        return with_arrays(objective, dtype), jnp.zeros(mask.shape, dtype)
    if not objective.has_reference:
        raise ValueError(
            "ORPO, SimPO and CPO have no reference model. Received `ref_log_probs`. Leave them "
            "out, or use `objectives.dpo()`."
        )
    return with_arrays(objective, dtype), per_token_reference(shard, ref_log_probs, mask, dtype)


def _divisors(
    shard: Shard, mask: jax.Array, dtype: DTypeLike, reducer: Reducer
) -> tuple[Scalar, jax.Array]:
    """Returns the divisor, and what a chosen token's likelihood weighs before that division."""
    own = formulas.counts(shard, mask, dtype)
    divisor, mean_weight = reducer.divisors(own)
    return divisor, reductions.divide(mean_weight, own.tokens)


def _row_sums(shard: Shard, values: jax.Array) -> Pair:
    return Pair(*jnp.unstack(shard.row_sums(values), axis=-1))


def _of_log_probs(
    shard: Shard,
    log_probs: jax.Array,
    reference: jax.Array,
    mask: jax.Array,
    objective: PreferenceObjective,
    reducer: Reducer,
) -> tuple[jax.Array, Metrics]:
    log_probs, pairs = tokens.keep(mask, log_probs), shard.rows
    divisor, nll_scale = _divisors(shard, mask, log_probs.dtype, reducer)
    sums = _row_sums(shard, log_probs - reference)
    lengths = _row_sums(shard, mask.astype(log_probs.dtype))
    has_tokens = lengths.chosen + lengths.rejected > 0
    losses = tokens.keep(has_tokens, formulas.pair_losses(objective, sums, lengths))

    reward = formulas.rewards(objective, sums, lengths)
    metrics = {
        "chosen_rewards": reward.chosen,
        "rejected_rewards": reward.rejected,
        "margin": reward.margin,
        "accuracy": (reward.margin > 0).astype(log_probs.dtype),
    }
    if reducer.reduction != "none":
        count = pairs.sum(has_tokens)
        metrics = {
            name: reductions.divide(pairs.sum(each), count) for name, each in metrics.items()
        }
    if objective.nll_weight is not None:
        nll = -_row_sums(shard, log_probs).chosen
        losses += objective.nll_weight * nll_scale * nll
        metrics["nll_loss"] = reductions.divide(pairs.sum(nll), pairs.sum(lengths.chosen))
    loss = losses if reducer.reduction == "none" else reductions.divide(pairs.sum(losses), divisor)
    return loss, jax.lax.stop_gradient(metrics)


class _PairTokens(NamedTuple):
    """What a token must know of its pair, once the counted tokens are packed into chunks."""

    reference: jax.Array
    pair: jax.Array
    is_chosen: jax.Array
    is_first: jax.Array  # One token of each pair carries its loss.
    lengths: Pair

    @classmethod
    def of(cls, mask: jax.Array, reference: jax.Array) -> Self:
        def spread(per_pair: jax.Array) -> jax.Array:
            return jnp.broadcast_to(per_pair[..., None, None], mask.shape)

        lengths = _row_sums(Shard(), mask.astype(reference.dtype))
        pairs = jnp.arange(lengths.chosen.size, dtype=jnp.int32).reshape(lengths.chosen.shape)
        is_chosen = jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 2) == 0
        so_far = jnp.cumsum(jax.lax.collapse(mask, -2), axis=-1).reshape(mask.shape)
        return cls(reference, spread(pairs), is_chosen, so_far == 1, jax.tree.map(spread, lengths))


def _chunk_formula(
    statistics: Statistics, per_token: _PairTokens, shared: Any, counted: jax.Array
) -> Outcome:
    (objective, nll_scale), log_probs = shared, statistics.log_prob
    sides = jnp.stack([per_token.is_chosen, ~per_token.is_chosen]) & counted[None]
    gaps = jnp.where(sides, (log_probs - per_token.reference)[None], 0)
    sums = Pair(*sequences.totals(gaps, jnp.broadcast_to(per_token.pair[None], gaps.shape)))
    losses = tokens.keep(
        per_token.is_first, formulas.pair_losses(objective, sums, per_token.lengths)
    )
    if objective.nll_weight is not None:
        losses -= objective.nll_weight * nll_scale * tokens.keep(per_token.is_chosen, log_probs)
    return Outcome(losses, log_probs)
