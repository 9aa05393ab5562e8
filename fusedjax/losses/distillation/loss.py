"""Distillation losses, from logits or straight from the hidden states."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks, concrete, derivatives, varying
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import TokenLayout
from fusedjax._runtime.implementation import UNFUSED_MATMUL, Implementation, choose
from fusedjax.losses import _reduction as reductions
from fusedjax.losses import cross_entropy
from fusedjax.losses._inputs import with_arrays
from fusedjax.losses._reduction import Metrics, Reducer
from fusedjax.losses._sharding import HeadCall, on_head
from fusedjax.losses.distillation import chunk
from fusedjax.losses.distillation import objective as formulas
from fusedjax.losses.distillation.objective import DistillationObjective
from fusedjax.losses.distillation.top_k import TopKTeacher
from fusedjax.losses.head import Head, as_head
from fusedjax.ops.divergence.xla import Divergence
from fusedjax.ops.lm_head import one_pass, traced
from fusedjax.ops.lm_head.backends import alignment
from fusedjax.ops.lm_head.one_pass import Extras, LossInputs, Outcome
from fusedjax.ops.log_probs.api import logits_as_rows
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary
from fusedjax.parallel._tokens import on_logits

_MOST_MASS = 1.05  # Even log-probabilities stored in bfloat16 stay below it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """A teacher's logits, described without computing them. It is a pytree, and gets no gradient.

    Attributes:
        hidden: Its final hidden states, `[..., features]`. Its matmul runs in their dtype.
        head: Its output projection: a `Head`, or its `[features, vocab]` weights.
    """

    hidden: Any
    head: Any


def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike | TopKTeacher,
    labels: ArrayLike | None,
    objective: DistillationObjective,
    *,
    where: ArrayLike | None = None,
    denominator: Scalar | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns `hard_weight * hard_loss + soft_weight * soft_loss`, each a mean over the tokens.

    The keyword options are those of `cross_entropy`, and `denominator` divides both means.

    Args:
        logits: The student's, `[..., vocab]`. Entries may be `-inf`.
        teacher_logits: `[..., vocab]`, or a `TopKTeacher`. They get no gradient. If the
            vocabularies differ, the soft term cuts both to the smaller.
        labels: Token ids, `[...]`, or `None` if there is no hard term. A token with a negative id
            counts in neither term, and an id past the vocabulary is an error, or
            gives NaN if it is traced.
        objective: Such as `objectives.jsd()`.

    Returns:
        The loss, in float32 unless an input is float64, and metrics without gradients:
        `hard_loss` and `soft_loss`, each if its term is on.

    Examples:
        >>> from fusedjax import objectives
        >>> teacher = jnp.array([[0.0, -jnp.inf]])
        >>> loss, _ = distillation_loss(jnp.zeros((1, 2)), teacher, None, objectives.forward_kl())
        >>> round(float(loss), 3)
        0.693
    """
    objective = _checked(objective, labels)
    arrays = {"logits": checks.float_array("logits", logits)}
    per_token: dict[str, Any] = {"labels": labels, "where": where}
    shared_size = None
    if isinstance(teacher_logits, TopKTeacher):
        per_token["teacher_logits"] = teacher_logits
    else:
        arrays["teacher_logits"] = teacher = checks.float_array("teacher_logits", teacher_logits)
        if teacher.shape[-1:] < arrays["logits"].shape[-1:]:
            shared_size = teacher.shape[-1] if teacher.ndim else None
    result = on_logits(
        _of_logits,
        axes,
        arrays,
        per_token,
        needs_whole_logits=formulas.needs_whole_logits(objective, teacher_logits),
        shared_size=shared_size,
        objective=objective,
        reducer=Reducer("mean", denominator).checked(),
        implementation=implementation,
    )
    _check_normalised(teacher_logits, labels, where)
    return result


def linear_distillation_loss(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    teacher: Teacher | TopKTeacher,
    labels: ArrayLike | None,
    objective: DistillationObjective,
    *,
    where: ArrayLike | None = None,
    denominator: Scalar | None = None,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns `distillation_loss` without ever holding all of either model's logits.

    It takes cross-entropy's three matmuls and one of the teacher's, and keeps the weights' gradient
    in float32. Cosine, your own divergence and a `TopKTeacher` are differentiated by JAX, as in
    `linear_loss`, which is slower. Call those under `jax.jit`. The arguments that are not listed
    here are those of `distillation_loss`.

    Args:
        hidden: The student's final hidden states, `[..., features]`.
        head: Its output projection: a `Head`, or its `[features, vocab]` weights.
        teacher: A `Teacher`, whose features and vocabulary may differ, or a `TopKTeacher`.
        labels: As in `distillation_loss`, and already shifted.
        where: Booleans or 0/1, `[...]`. Tokens that do not count are skipped.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.

    Returns:
        The loss and metrics, as `distillation_loss` gives them.

    Examples:
        >>> from fusedjax import objectives
        >>> teacher = Teacher(jnp.ones((3, 16)), jnp.zeros((16, 2)))
        >>> hidden, kernel, labels = jnp.ones((3, 8)), jnp.zeros((8, 2)), jnp.array([0, 1, 1])
        >>> objective = objectives.jsd(hard_weight=0.5)
        >>> _, metrics = linear_distillation_loss(hidden, kernel, teacher, labels, objective)
        >>> {name: round(float(value), 3) for name, value in metrics.items()}
        {'hard_loss': 0.693, 'soft_loss': 0.0}
    """
    example = "a `Teacher(hidden, head)` or a `TopKTeacher`"
    checks.instance("teacher", teacher, (Teacher, TopKTeacher), example)
    objective = _checked(objective, labels)
    per_token: dict[str, Any] = {"labels": labels, "where": where}
    other = None
    if isinstance(teacher, Teacher):
        rows = checks.float_array("teacher.hidden", teacher.hidden)
        other = HeadCall(rows, as_head(teacher.head))
    else:
        per_token["teacher"] = teacher
    result = on_head(
        _of_hidden,
        axes,
        HeadCall.of(hidden, head, chunk_size, implementation),
        per_token,
        teacher=other,
        needs_whole_logits=formulas.needs_whole_logits(objective, teacher),
        objective=objective,
        reducer=Reducer("mean", denominator).checked(),
    )
    _check_normalised(teacher, labels, where)
    return result


def _of_logits(
    shard: Shard,
    logits: jax.Array,
    teacher_logits: jax.Array | TopKTeacher,
    labels: Any,
    where: Any,
    shared_size: int | None,
    objective: DistillationObjective,
    reducer: Reducer,
    implementation: Implementation,
) -> tuple[jax.Array, Metrics]:
    """`shared_size` is the teacher's vocabulary, if that was the smaller before any padding."""
    labels = _or_zeros(labels, logits.shape[:-1])
    layout, rows, flat_labels, vocab = logits_as_rows(shard, logits, labels, where)
    teacher: Any
    if isinstance(teacher_logits, TopKTeacher):
        teacher, shared = _top_k_rows(teacher_logits, layout, objective), vocab
    else:
        teacher = _teacher_rows("teacher_logits", teacher_logits, layout)
        rows = rows.astype(jnp.float64) if teacher.dtype == jnp.float64 else rows
        _check_same_split(vocab, teacher, teacher.shape[1])
        shared = vocab.first(
            shared_size if vocab.axes and shared_size else teacher.shape[1] * vocab.shards
        )
    wide, counted = wide_dtype(rows.dtype), flat_labels >= 0
    choice = choose(implementation, rows.dtype, matmul=False)

    terms = {}
    if objective.hard_weight is not None:
        terms["hard_loss"] = formulas.hard_losses(choice, vocab, rows, flat_labels)
    if objective.soft_weight is not None:
        terms["soft_loss"] = formulas.soft_losses(
            objective.divergence, choice, shared, rows, teacher, counted, _gain(objective, wide)
        )
    losses, _ = formulas.combine(with_arrays(objective, wide), terms)
    return _means(shard, losses.sum(), terms, flat_labels, vocab.size, reducer)


def _of_hidden(
    shard: Shard,
    call: HeadCall,
    labels: Any,
    where: Any,
    teacher: HeadCall | TopKTeacher,
    objective: DistillationObjective,
    reducer: Reducer,
) -> tuple[jax.Array, Metrics]:
    has_hard, target = objective.hard_weight is not None, None
    call, layout = call.gathered(), TokenLayout.of("hidden", call.hidden)
    teacher_rows: Any
    if isinstance(teacher, TopKTeacher):
        teacher_rows = _top_k_rows(teacher, layout, objective)
    else:
        _teacher_rows("teacher.hidden", teacher.hidden, layout, 0)
        teacher_rows, target = jax.lax.stop_gradient(teacher.inputs(objective.temperature)[1:])
        if teacher_rows.dtype == jnp.float64:
            call = dataclasses.replace(call, hidden=call.hidden.astype(jnp.float64))
    _, rows, projection = call.inputs(1.0 if has_hard else objective.temperature)
    vocab = projection.vocab
    labels = _or_zeros(labels, layout.shape)
    flat_labels = layout.labels(labels, where, vocab.size)
    wide, counted = wide_dtype(rows.dtype), flat_labels >= 0

    if objective.soft_weight is None:
        hard_loss = cross_entropy.of_hidden(shard, call, labels, where, None, reducer, None)
        terms = {"hard_loss": hard_loss}
        loss, _ = formulas.combine(with_arrays(objective, wide), terms)
        return loss, jax.lax.stop_gradient(terms)

    divergence = objective.divergence if target is not None else None
    if isinstance(divergence, Divergence):
        choice = choose(call.implementation, jnp.promote_types(rows.dtype, teacher_rows.dtype))
    else:
        choice = choose(call.implementation, rows.dtype, UNFUSED_MATMUL)
    if target is not None:
        _check_same_split(vocab, target.weight, target.vocab.width)
        target = target.prepared(teacher_rows.dtype, alignment(choice.gpu))
        # The fused kernels cut stored logits to the teacher's at a column that all shards share.
        if has_hard and vocab.axes and target.vocab.size < vocab.size:
            divergence = None
    gain = _gain(objective, wide) if has_hard else None
    shared = chunk.Shared(with_arrays(objective, wide), target, gain)
    operands = LossInputs(rows, projection, Extras((flat_labels, teacher_rows), shared))
    operands, counted = one_pass.alike(operands, counted)

    if isinstance(divergence, Divergence):
        loop = one_pass.LoopOptions(chunk.DivergenceLoss(divergence, call.chunk_size), choice)
        total, terms = one_pass.total_loss(loop, operands, counted, counted.astype(wide))
    else:

        def of_logits(logits: jax.Array, labels: jax.Array, teacher: Any) -> Outcome:
            extras = Extras((labels, teacher), operands.extras.shared)
            return chunk.of_logits(choice, vocab, logits, extras)

        own = operands._replace(extras=operands.extras._replace(shared=()))
        total, terms = traced.run(of_logits, own, counted, choice, call.chunk_size, is_summed=True)
    return _means(shard, total, terms, flat_labels, vocab.size, reducer)


def _check_same_split(vocab: Vocabulary, teacher: jax.Array, width: int) -> None:
    if vocab.axes and (width != vocab.width or not varying.axes_of(teacher) >= set(vocab.axes)):
        raise ValueError(
            f"Inside `shard_map`, the teacher must have the student's {vocab.width} columns on "
            f"each device along {vocab.axes}. Received {jax.typeof(teacher)}. Pad both "
            "vocabularies to one size, and give them one spec."
        )


def _checked(objective: Any, labels: Any) -> DistillationObjective:
    example = "a distillation objective, such as `objectives.jsd()`"
    checks.instance("objective", objective, DistillationObjective, example)
    if labels is None and objective.hard_weight is not None:
        raise ValueError(
            "`hard_weight` weighs a cross-entropy, which needs `labels`. Received None. "
            "Pass `shift_labels(tokens)`, or leave `hard_weight` out."
        )
    temperature = derivatives.refuse_gradient(
        "A distillation's `temperature`", objective.temperature
    )
    return dataclasses.replace(objective, temperature=temperature)


def _or_zeros(labels: Any, shape: tuple[int, ...]) -> Any:
    return jnp.zeros(shape, jnp.int32) if labels is None else labels


def _gain(objective: DistillationObjective, dtype: DTypeLike) -> jax.Array | None:
    return Transform.of(1.0, None, objective.temperature, dtype).gain


def _teacher_rows(name: str, value: Any, layout: TokenLayout, least: int = 1) -> jax.Array:
    array = checks.float_array(name, value)
    if array.ndim == 0 or array.shape[:-1] != layout.shape or array.shape[-1] < least:
        raise ValueError(
            f"`{name}` must have a row for each of the student's tokens, {layout.shape}, and "
            f"then one axis. Received shape {array.shape}. Run both models on the same tokens."
        )
    return layout.flatten(jax.lax.stop_gradient(array))


def _top_k_rows(
    teacher: TopKTeacher, layout: TokenLayout, objective: DistillationObjective
) -> TopKTeacher:
    """Returns the checked teacher with one token axis, and without its temperature."""
    if objective.divergence is formulas.cosine_distances:
        raise ValueError(
            "`objectives.cosine` compares whole vectors of logits. Received a `TopKTeacher`, which "
            "holds none. Use the teacher's hidden states or logits, or another objective."
        )
    log_probs = _teacher_rows("teacher.log_probs", teacher.log_probs, layout)
    indices = checks.integer_array("teacher.indices", teacher.indices)
    shape = (*layout.shape, log_probs.shape[1])
    checks.same_shape("teacher.indices", indices, "teacher.log_probs", shape)
    indices, tail = layout.flatten(checks.token_ids(indices)), teacher.tail_log_prob
    if tail is not None:
        tail = checks.float_array("teacher.tail_log_prob", tail)
        checks.same_shape("teacher.tail_log_prob", tail, "log_probs[..., :1]", (*layout.shape, 1))
        tail = layout.flatten(jax.lax.stop_gradient(tail))
    stored = checks.positive("teacher.temperature", teacher.temperature)
    asked = objective.temperature
    if any(isinstance(each, jax.core.Tracer) for each in (stored, asked)):
        log_probs = jnp.where(jnp.isclose(stored, asked, atol=0), log_probs, jnp.nan)
    elif not np.isclose(stored, asked, atol=0):
        raise ValueError(
            "A `TopKTeacher` must have the objective's temperature, since its other tokens are "
            f"lost. Received {float(stored):g} and {float(asked):g}. Make it again with "
            "`linear_top_k(..., temperature=...)`."
        )
    mass = jnp.where(indices >= 0, jnp.exp(log_probs.astype(jnp.float32)), 0).sum(1, keepdims=True)
    log_probs = jnp.where(mass > _MOST_MASS, jnp.nan, log_probs)
    vocab_size = checks.positive_size("teacher.vocab_size", teacher.vocab_size)
    return TopKTeacher(log_probs, indices, tail_log_prob=tail, vocab_size=vocab_size)


def _check_normalised(teacher: Any, labels: Any, where: Any) -> None:
    """Refuses a stored teacher whose concrete numbers cannot be log-probabilities."""
    if not isinstance(teacher, TopKTeacher):
        return
    log_probs, indices = concrete.values(teacher.log_probs), concrete.values(teacher.indices)
    counted, ids = concrete.counted(where), concrete.values(0 if labels is None else labels)
    if log_probs is None or indices is None or counted is None or ids is None:
        return
    with np.errstate(over="ignore"):
        mass = np.where(indices >= 0, np.exp(log_probs.astype(np.float32)), 0).sum(axis=-1)
    if (is_wrong := counted & (ids >= 0) & (mass > _MOST_MASS)).any():
        raise ValueError(
            "The probabilities of a `TopKTeacher` must add up to at most 1. Received a sum of "
            f"{concrete.first(mass, is_wrong)}. If `log_probs` are logits, take their "
            "`log_softmax` over the whole vocabulary before choosing the K."
        )


def _means(
    shard: Shard, total: jax.Array, terms: Metrics, labels: jax.Array, size: int, reducer: Reducer
) -> tuple[jax.Array, Metrics]:
    """`size` is the vocabulary's."""
    divisor = shard.sum(labels >= 0) if reducer.denominator is None else reducer.denominator
    metrics = {
        name: reductions.divide(shard.sum(values), divisor) for name, values in terms.items()
    }
    # With no hard term, nothing else would notice such a label.
    total *= jnp.where((labels >= size).any(), jnp.nan, 1).astype(total.dtype)
    return reductions.divide(shard.sum(total), divisor), jax.lax.stop_gradient(metrics)
