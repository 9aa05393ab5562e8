"""Distillation losses, from logits or straight from the hidden states."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fusedjax._core import checks, derivatives, varying
from fusedjax._core import reduction as reductions
from fusedjax._core.checks import Scalar
from fusedjax._core.divergence import Divergence
from fusedjax._core.implementation import Implementation, choose, choose_for_scores
from fusedjax._core.reduction import Metrics
from fusedjax._core.softmax import wide_dtype
from fusedjax._core.tokens import TokenLayout
from fusedjax._core.transform import Transform
from fusedjax.losses._chunks import one_pass, traced
from fusedjax.losses._chunks.backends import backend_for
from fusedjax.losses._chunks.one_pass import Extras, Operands, Outcome
from fusedjax.losses._inputs import head_inputs, with_arrays
from fusedjax.losses.cross_entropy import linear_cross_entropy
from fusedjax.losses.distillation import chunk
from fusedjax.losses.distillation import objective as formulas
from fusedjax.losses.distillation.objective import DistillationObjective
from fusedjax.losses.distillation.top_k import TopKTeacher, nan_unless_normalised
from fusedjax.losses.head import Head
from fusedjax.ops.log_probs import logits_as_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """A teacher's logits, described without computing them. It is a pytree, and gets no gradient.

    Attributes:
        hidden: Its final hidden states, `[..., features]`. Its matmul runs in their dtype.
        head: Its output projection: a `Head`, or its `[features, vocab]` kernel.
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
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns `hard_weight * hard_loss + soft_weight * soft_loss`, each a mean over the tokens.

    Args:
        logits: The student's, `[..., vocab]`. Entries may be `-inf`.
        teacher_logits: `[..., vocab]`, or a `TopKTeacher`. They get no gradient. If the
            vocabularies differ, the soft term cuts both to the smaller.
        labels: Token ids, `[...]`, or `None` if there is no hard term. A token with a negative id
            counts in neither term, and an id past the vocabulary gives NaN.
        objective: Such as `objectives.jsd()`.
        where: Booleans or 0/1, `[...]`. A token that does not count gives 0 and gets no gradient.
        denominator: Replaces the means' divisor, so that micro-batches add up to the whole batch.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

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
    logits = checks.float_array("logits", logits)
    objective = _checked(objective, labels)
    layout, rows, flat_labels = logits_as_rows(logits, _or_zeros(labels, logits.shape[:-1]), where)
    teacher: Any
    if isinstance(teacher_logits, TopKTeacher):
        teacher = TopKTeacher(*_top_k_rows(teacher_logits, layout, objective))
    else:
        teacher = _teacher_rows("teacher_logits", teacher_logits, layout)
        rows = rows.astype(jnp.float64) if teacher.dtype == jnp.float64 else rows
    wide, counted = wide_dtype(rows.dtype), flat_labels >= 0
    denominator = reductions.check("mean", denominator)
    choice = choose(implementation, rows.dtype, matmul=False)

    terms = {}
    if objective.hard_weight is not None:
        terms["hard_loss"] = formulas.hard_losses(choice, rows, flat_labels)
    if objective.soft_weight is not None:
        terms["soft_loss"] = formulas.soft_losses(
            objective.divergence, choice, rows, teacher, counted, _gain(objective, wide)
        )
    losses, _ = formulas.combine(with_arrays(objective, wide), terms)
    return _means(losses.sum(), terms, flat_labels, rows.shape[1], denominator)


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
    implementation: Implementation = None,
) -> tuple[jax.Array, Metrics]:
    """Returns `distillation_loss` without ever holding all of either model's logits.

    It takes cross-entropy's three matmuls and one of the teacher's, and keeps the kernel's gradient
    in float32. Cosine, your own divergence and a `TopKTeacher` are differentiated by JAX, as in
    `linear_loss`, which is slower. Call those under `jax.jit`.

    Args:
        hidden: The student's final hidden states, `[..., features]`.
        head: Its output projection: a `Head`, or its `[features, vocab]` kernel.
        teacher: A `Teacher`, whose features and vocabulary may differ, or a `TopKTeacher`.
        labels: Token ids, `[...]`, already shifted, or `None` if there is no hard term. A token
            with a negative id counts in neither term, and an id past the vocabulary gives NaN.
        objective: Such as `objectives.jsd()`.
        where: Booleans or 0/1, `[...]`. Tokens that do not count are skipped.
        denominator: Replaces the means' divisor, so that micro-batches add up to the whole batch.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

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
    has_hard = objective.hard_weight is not None
    hidden, teacher_head = checks.float_array("hidden", hidden), None
    teacher_rows: Any
    if isinstance(teacher, TopKTeacher):
        teacher_rows = _top_k_rows(teacher, TokenLayout.of("hidden", hidden), objective)
    else:
        _teacher_rows("teacher.hidden", teacher.hidden, TokenLayout.of("hidden", hidden), 0)
        inputs = head_inputs(teacher.hidden, teacher.head, objective.temperature)[1:]
        teacher_rows, teacher_head = jax.lax.stop_gradient(inputs)
        hidden = hidden.astype(jnp.float64) if teacher_rows.dtype == jnp.float64 else hidden
    layout, rows, projection = head_inputs(hidden, head, 1.0 if has_hard else objective.temperature)
    flat_labels = layout.labels(_or_zeros(labels, layout.shape), where, projection.vocab_size)
    wide, counted = wide_dtype(rows.dtype), flat_labels >= 0
    denominator = reductions.check("mean", denominator)
    chunk_size = checks.positive_size("chunk_size", chunk_size)

    if objective.soft_weight is None:
        options: Any = {"denominator": denominator, "chunk_size": chunk_size}
        options["implementation"] = implementation
        terms = {"hard_loss": linear_cross_entropy(rows, head, flat_labels, **options)}
        loss, _ = formulas.combine(with_arrays(objective, wide), terms)
        return loss, jax.lax.stop_gradient(terms)

    divergence = objective.divergence if teacher_head is not None else None
    if isinstance(divergence, Divergence):
        choice = choose(implementation, jnp.promote_types(rows.dtype, teacher_rows.dtype))
    else:
        choice = choose_for_scores(implementation, rows.dtype)
    if teacher_head is not None:
        teacher_head = teacher_head.prepared(teacher_rows.dtype, backend_for(choice.gpu).alignment)
    gain = _gain(objective, wide) if has_hard else None
    shared = chunk.Shared(with_arrays(objective, wide), teacher_head, gain)
    operands = Operands(rows, projection, Extras((flat_labels, teacher_rows), shared))
    operands, counted = varying.alike((operands, counted))

    if isinstance(divergence, Divergence):
        plan = one_pass.Plan(chunk.DivergenceLoss(divergence, chunk_size), choice)
        total, terms = one_pass.total_loss(plan, operands, counted, counted.astype(wide))
    else:

        def of_logits(logits: jax.Array, *per_token: Any) -> Outcome:
            return chunk.of_logits(choice, logits, Extras(per_token, operands.extras.shared))

        own = operands._replace(extras=operands.extras._replace(shared=()))
        total, terms = traced.run(of_logits, own, counted, choice, chunk_size, is_summed=True)
    return _means(total, terms, flat_labels, projection.vocab_size, denominator)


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
) -> tuple[jax.Array, jax.Array]:
    if objective.divergence is formulas.cosine_distances:
        raise ValueError(
            "`objectives.cosine` compares whole vectors of logits. Received a `TopKTeacher`, which "
            "holds none. Use the teacher's hidden states or logits, or another objective."
        )
    log_probs = _teacher_rows("teacher.log_probs", teacher.log_probs, layout)
    indices = checks.integer_array("teacher.indices", teacher.indices)
    shape = (*layout.shape, log_probs.shape[1])
    checks.same_shape("teacher.indices", indices, "teacher.log_probs", shape)
    stored, asked = (
        checks.positive("teacher.temperature", teacher.temperature),
        objective.temperature,
    )
    if any(isinstance(each, jax.core.Tracer) for each in (stored, asked)):
        log_probs = jnp.where(jnp.isclose(stored, asked, atol=0), log_probs, jnp.nan)
    elif not np.isclose(stored, asked, atol=0):
        raise ValueError(
            "A `TopKTeacher` must have the objective's temperature, since its other tokens are "
            f"lost. Received {float(stored):g} and {float(asked):g}. Make it again with "
            "`linear_top_k(..., temperature=...)`."
        )
    indices = layout.flatten(checks.token_ids(indices))
    return nan_unless_normalised(log_probs, indices), indices


def _means(
    total: jax.Array,
    terms: Metrics,
    labels: jax.Array,
    vocab_size: int,
    denominator: Scalar | None,
) -> tuple[jax.Array, Metrics]:
    divisor = (labels >= 0).sum() if denominator is None else denominator
    metrics = {name: reductions.divide(values.sum(), divisor) for name, values in terms.items()}
    # With no hard term, nothing else would notice such a label.
    total *= jnp.where((labels >= vocab_size).any(), jnp.nan, 1).astype(total.dtype)
    return reductions.divide(total, divisor), jax.lax.stop_gradient(metrics)
