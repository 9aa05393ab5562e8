"""Cross-entropy, from logits or straight from the hidden states. One formula serves both."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import TokenLayout
from fusedjax._runtime.implementation import Implementation, choose
from fusedjax.losses import _reduction as reductions
from fusedjax.losses._inputs import with_arrays
from fusedjax.losses._reduction import Reducer, Reduction
from fusedjax.losses._sharding import HeadCall, on_head
from fusedjax.losses.head import Head
from fusedjax.ops.lm_head.formula import FormulaLoss
from fusedjax.ops.lm_head.one_pass import Extras, Outcome
from fusedjax.ops.log_probs.api import StatisticsOptions, logits_as_rows, logits_statistics
from fusedjax.ops.log_probs.softmax import OptionalStatistics, Statistics
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.parallel._tokens import on_logits


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    label_smoothing: Scalar | None = None,
    z_loss: Scalar | None = None,
    softcap: Scalar | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns the softmax cross-entropy of logits against integer labels.

    Args:
        logits: `[..., vocab]`. Entries may be `-inf`.
        labels: Token ids, `[...]`, lined up with `logits`. A negative id does not count, and one
            past the vocabulary is an error, or gives NaN if it is traced.
        where: Booleans or 0/1, `[...]`. A token that does not count gives 0 and gets no gradient.
        weights: `[...]`. They multiply the losses, get no gradient, and their sum divides a mean.
        reduction: `"mean"`, `"sum"` or `"none"`. A mean over no tokens is 0.
        denominator: Replaces the mean's divisor, so that micro-batches add up to the whole batch.
        label_smoothing: The share of the target that is spread evenly over the vocabulary.
        z_loss: The weight of an added `logsumexp(logits) ** 2`.
        softcap: If given, the logits become `softcap * tanh(logits / softcap)`.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Returns:
        A scalar, or `[...]` for `"none"`, in float32 unless the logits are float64.

    Examples:
        >>> round(float(cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, -100]))), 3)
        0.693
    """
    return on_logits(
        _of_logits,
        axes,
        {"logits": logits},
        {"labels": labels, "where": where, "weights": weights},
        reducer=Reducer(reduction, denominator).checked(),
        terms=_Terms.of(label_smoothing, z_loss),
        softcap=None if softcap is None else checks.positive("softcap", softcap),
        implementation=implementation,
    )


def linear_cross_entropy(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    label_smoothing: Scalar | None = None,
    z_loss: Scalar | None = None,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns the cross-entropy of a head's logits, without ever holding them all.

    A mean or a sum forms its gradients in the forward pass, in three matmuls, and keeps the
    weights' in float32 until the backward pass. So put `jax.grad` inside a scan over
    micro-batches, and this loss outside `jax.checkpoint`. `"none"` takes four matmuls.
    Pass a batch as leading axes. Under `jax.vmap`, the weights get one gradient for each example.
    The arguments that are not listed here are those of `cross_entropy`.

    Args:
        hidden: Final hidden states, `[..., features]`. The matmuls run in their dtype.
        head: The output projection: a `Head`, or its `[features, vocab]` weights.
        labels: Token ids, `[...]`, already shifted to line up with `hidden`. A negative id does
            not count, and one past the vocabulary is an error, or gives NaN if it is traced.
        where: Booleans or 0/1, `[...]`. A token that does not count gives 0 and gets no
            gradient. Such tokens are packed together and skipped, a chunk at a time.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.

    Returns:
        A scalar, or `[...]` for `"none"`, in float32 unless an input is float64.

    Examples:
        >>> hidden, kernel = jnp.ones((3, 8)), jnp.zeros((8, 2))
        >>> round(float(linear_cross_entropy(hidden, kernel, jnp.array([0, 1, -100]))), 3)
        0.693
    """
    reducer, terms = Reducer(reduction, denominator).checked(), _Terms.of(label_smoothing, z_loss)
    call = HeadCall.of(hidden, head, chunk_size, implementation)
    per_token = {"labels": labels, "where": where, "weights": weights}
    return on_head(of_hidden, axes, call, per_token, reducer=reducer, terms=terms)


class _Terms(NamedTuple):
    """The weights of the optional terms."""

    label_smoothing: Scalar | None = None
    z_loss: Scalar | None = None

    @classmethod
    def of(cls, label_smoothing: Any, z_loss: Any) -> Self:
        smoothing = checks.term_weight("label_smoothing", label_smoothing, 1.0)
        return cls(smoothing, checks.term_weight("z_loss", z_loss))

    @property
    def needs(self) -> OptionalStatistics:
        return OptionalStatistics(mean_logit=self.label_smoothing is not None)


def _of_logits(
    shard: Shard,
    logits: jax.Array,
    labels: Any,
    where: Any,
    weights: Any,
    reducer: Reducer,
    terms: _Terms,
    softcap: Scalar | None,
    implementation: Implementation,
) -> jax.Array:
    layout, rows, flat_labels, vocab = logits_as_rows(shard, logits, labels, where)
    wide, choice = wide_dtype(rows.dtype), choose(implementation, rows.dtype, matmul=False)
    flat_weights = _token_weights(layout, weights, flat_labels, wide)
    transform = Transform.of(1.0, softcap, 1.0, wide)
    options = StatisticsOptions(choice, terms.needs, vocab)
    statistics = logits_statistics(options, rows, flat_labels, transform)
    losses = _formula(statistics, with_arrays(terms, wide)) * flat_weights
    if reducer.reduction == "none":
        return layout.unflatten(losses)
    return reducer.finish(shard, losses, flat_weights)


def of_hidden(
    shard: Shard,
    call: HeadCall,
    labels: Any,
    where: Any,
    weights: Any,
    reducer: Reducer,
    terms: _Terms | None,
) -> jax.Array:
    """Returns `linear_cross_entropy`, given one shard of its arrays and its checked options."""
    layout, rows, projection = call.inputs()
    flat_labels = layout.labels(labels, where, projection.vocab.size)
    wide, choice = wide_dtype(rows.dtype), choose(call.implementation, rows.dtype)
    terms = with_arrays(terms or _Terms(), wide)
    flat_weights = _token_weights(layout, weights, flat_labels, wide)
    loss = FormulaLoss(_chunk_formula, terms.needs, call.chunk_size)
    if reducer.reduction == "none":
        statistics = loss.statistics(choice, rows, projection, flat_labels)
        return layout.unflatten(_formula(statistics, terms) * flat_weights)
    extras = Extras((flat_labels, None), terms)
    total, _ = loss.total(choice, rows, projection, extras, flat_labels >= 0, flat_weights)
    return reducer.finish(shard, total, flat_weights)


def _formula(statistics: Statistics, terms: _Terms) -> jax.Array:
    """Returns each token's loss, which is 0 where its statistics are."""
    losses = -statistics.log_prob
    if terms.label_smoothing is not None and statistics.mean_logit is not None:
        uniform = statistics.logsumexp - statistics.mean_logit
        share = jnp.asarray(terms.label_smoothing)
        losses = reductions.scheduled(1 - share, losses) + reductions.scheduled(share, uniform)
    if terms.z_loss is not None:
        losses += terms.z_loss * jnp.square(statistics.logsumexp)
    return losses


def _chunk_formula(statistics: Statistics, _: None, terms: _Terms, counted: jax.Array) -> Outcome:
    return Outcome(_formula(statistics, terms))


def _token_weights(
    layout: TokenLayout, weights: Any, labels: jax.Array, dtype: DTypeLike
) -> jax.Array:
    given = checks.per_token("weights", 1.0 if weights is None else weights, layout.shape)
    return tokens.keep(labels >= 0, layout.flatten(jax.lax.stop_gradient(given).astype(dtype)))
