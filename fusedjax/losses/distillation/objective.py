"""A distillation objective, and its soft term on rows of logits."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fusedjax._base import checks, tokens
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.implementation import Choice
from fusedjax.losses import _reduction as reductions
from fusedjax.losses._reduction import Metrics
from fusedjax.losses.distillation.buckets import buckets
from fusedjax.losses.distillation.top_k import TopKTeacher
from fusedjax.ops.divergence.api import DivergenceOptions, LogitPair, divergences
from fusedjax.ops.divergence.xla import Divergence
from fusedjax.ops.lm_head.one_pass import Outcome
from fusedjax.ops.log_probs.api import StatisticsOptions, logits_statistics
from fusedjax.ops.log_probs.softmax import OptionalStatistics
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary

DivergenceFn = Callable[[jax.Array, jax.Array], jax.Array]

_LEAST_NORM = 1e-8
_LARGEST_SQUARED = 2.0**20  # The gradient of a norm takes its cube.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DistillationObjective:
    """What `objectives.jsd` and its kin return. Its numbers are the leaves of a pytree."""

    divergence: Divergence | DivergenceFn = dataclasses.field(metadata={"static": True})
    temperature: Scalar
    hard_weight: Scalar | None
    soft_weight: Scalar | None


def combine(objective: DistillationObjective, terms: Metrics) -> Outcome:
    """Adds up the terms that are on, and reports them."""
    weights = {"hard_loss": objective.hard_weight, "soft_loss": objective.soft_weight}
    weighted = [reductions.scheduled(jnp.asarray(weights[name]), terms[name]) for name in terms]
    return Outcome(sum(weighted[1:], weighted[0]), terms)


def needs_whole_logits(objective: DistillationObjective, teacher: object) -> bool:
    """Returns whether a user's function is to see rows of logits."""
    is_ours = (
        isinstance(objective.divergence, Divergence) or objective.divergence is cosine_distances
    )
    return not (is_ours or isinstance(teacher, TopKTeacher) or objective.soft_weight is None)


def hard_losses(
    choice: Choice, vocab: Vocabulary, logits: jax.Array, labels: jax.Array
) -> jax.Array:
    """Returns each row's cross-entropy."""
    options = StatisticsOptions(choice, OptionalStatistics(), vocab)
    return -logits_statistics(options, logits, labels, Transform(None, None)).log_prob


def soft_losses(
    divergence: Divergence | DivergenceFn,
    choice: Choice,
    vocab: Vocabulary,
    student: jax.Array,
    teacher: jax.Array | TopKTeacher,
    counted: jax.Array,
    gain: jax.Array | None,
) -> jax.Array:
    """Returns each counted row's divergence. `gain` multiplies both arrays of logits.

    `vocab` has the tokens that both models know. For a user's function it must be whole.
    """
    if vocab.axes and not isinstance(teacher, TopKTeacher):
        student, teacher = (vocab.fill_padding(each, -jnp.inf) for each in (student, teacher))
    if isinstance(divergence, Divergence) and not isinstance(teacher, TopKTeacher):
        pair = LogitPair(student, teacher, counted, gain)
        return divergences(DivergenceOptions(choice, divergence, vocab), pair)

    def prepared(raw: jax.Array) -> jax.Array:
        return Transform(gain, None).logits(_filled(counted, raw).astype(wide_dtype(student.dtype)))

    if isinstance(teacher, TopKTeacher):
        stored = jax.tree.map(lambda rows: _filled(counted, rows), teacher)
        vocab = vocab.first(teacher.vocab_size or vocab.size)
        logits = vocab.fill_padding(prepared(student[:, : vocab.width]), -jnp.inf)
        own, target = buckets(logits, stored.log_probs, stored.indices, stored.tail_log_prob, vocab)
        vocab = Vocabulary.of(own.shape[1])
    else:
        own, target = prepared(student[:, : vocab.width]), prepared(teacher[:, : vocab.width])
    target = jax.lax.stop_gradient(target)
    if isinstance(divergence, Divergence):
        return divergences(
            DivergenceOptions(choice, divergence, vocab), LogitPair(own, target, counted)
        )
    if divergence is cosine_distances:
        return tokens.keep(counted, cosine_distances(own, target, vocab))
    return tokens.keep(counted, checks.row_losses("divergence_fn", divergence(own, target), own))


def cosine_distances(
    student: jax.Array, teacher: jax.Array, vocab: Vocabulary | None = None
) -> jax.Array:
    """Returns 1 less the cosine of each pair of rows, over the columns that neither bans."""
    is_banned = jnp.isneginf(student) | jnp.isneginf(teacher)
    vocab = vocab or Vocabulary.of(student.shape[1])
    rows = [_shrunk(jnp.where(is_banned, 0, each), vocab) for each in (student, teacher)]
    squares = vocab.sum([jnp.square(each).sum(axis=1, keepdims=True) for each in rows])
    own, target = (
        each * jax.lax.rsqrt(jnp.maximum(square, _LEAST_NORM**2))
        for each, square in zip(rows, squares, strict=True)
    )
    # For unit vectors the two forms agree, and the second does not cancel when they are close.
    has_zero = jnp.minimum(*squares)[:, 0] < _LEAST_NORM**2
    cosine, distance = vocab.sum(((own * target).sum(1), jnp.square(own - target).sum(1)))
    return jnp.where(has_zero, 1 - cosine, distance / 2)


def _shrunk(rows: jax.Array, vocab: Vocabulary) -> jax.Array:
    """Scales down a row whose norm could overflow, as one with a mask of -1e30 would."""
    largest = vocab.max(jnp.abs(rows).max(axis=1, keepdims=True))
    return rows / jnp.maximum(largest / _LARGEST_SQUARED, 1)


def _filled(counted: jax.Array, rows: jax.Array) -> jax.Array:
    """Puts a counted row in place of the others. Zeros could give a user's function NaN."""
    filler = jax.lax.stop_gradient(tokens.keep(counted.any(), rows[jnp.argmax(counted)]))
    return jnp.where(counted[:, None], rows, filler[None])
