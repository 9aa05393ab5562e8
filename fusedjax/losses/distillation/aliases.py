"""The named distillation objectives."""

import jax

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax.losses.distillation.objective import (
    DistillationObjective,
    DivergenceFn,
    cosine_distances,
)
from fusedjax.ops.divergence.xla import Divergence

_LEAST_SHARE = 5e-8


def jsd(
    beta: float = 0.5,
    *,
    temperature: Scalar = 1.0,
    hard_weight: Scalar | None = None,
    soft_weight: Scalar | None = 1.0,
) -> DistillationObjective:
    """The generalised Jensen-Shannon divergence of the teacher's softmax `p` and the student's `q`.

    It is `beta * KL(p || m) + (1 - beta) * KL(q || m)`, with `m = beta * p + (1 - beta) * q`.
    Every distillation objective takes the options from `temperature` on, which may be traced.

    Args:
        beta: A Python number. By convention 0 is `forward_kl`, and 1 is `reverse_kl`.
        temperature: Divides both models' logits in the soft term. It cannot be differentiated.
        hard_weight: The weight of an added cross-entropy with the labels, at temperature 1.
        soft_weight: The weight of the divergence. For Hinton's scaling, pass `temperature**2`.

    Examples:
        >>> jsd(0.0) == forward_kl()
        True
    """
    if isinstance(beta, jax.core.Tracer):
        raise TypeError(
            "`jsd`'s `beta` chooses the formula, so it must be a Python number. Received a traced "
            "value. Under `jax.jit`, make it a static argument."
        )
    share = float(checks.scalar("beta", beta, 0.0, 1.0))
    if 0 < min(share, 1 - share) < _LEAST_SHARE:
        raise ValueError(
            f"`beta` must be 0, 1, or at least {_LEAST_SHARE:g} from both, or float32 rounds one "
            f"model out of the mixture. Received {share!r}. Pass {round(share)} for the KL."
        )
    divergence = Divergence("jsd", share)
    if share in (0, 1):
        divergence = Divergence("reverse_kl" if share else "forward_kl")
    return _objective(divergence, temperature, hard_weight, soft_weight)


def forward_kl(
    *,
    temperature: Scalar = 1.0,
    hard_weight: Scalar | None = None,
    soft_weight: Scalar | None = 1.0,
) -> DistillationObjective:
    """`KL(teacher || student)`. See `jsd` for the options."""
    return _objective(Divergence("forward_kl"), temperature, hard_weight, soft_weight)


def reverse_kl(
    *,
    temperature: Scalar = 1.0,
    hard_weight: Scalar | None = None,
    soft_weight: Scalar | None = 1.0,
) -> DistillationObjective:
    """`KL(student || teacher)`. See `jsd` for the options."""
    return _objective(Divergence("reverse_kl"), temperature, hard_weight, soft_weight)


def tvd(
    *,
    temperature: Scalar = 1.0,
    hard_weight: Scalar | None = None,
    soft_weight: Scalar | None = 1.0,
) -> DistillationObjective:
    """The total variation distance, `sum(abs(p - q)) / 2`. See `jsd` for the options."""
    return _objective(Divergence("tvd"), temperature, hard_weight, soft_weight)


def cosine(
    *,
    temperature: Scalar = 1.0,
    hard_weight: Scalar | None = None,
    soft_weight: Scalar | None = 1.0,
) -> DistillationObjective:
    """1 less the cosine of the two vectors of logits. See `jsd` for the options."""
    return _objective(cosine_distances, temperature, hard_weight, soft_weight)


def distillation(
    divergence_fn: DivergenceFn,
    *,
    temperature: Scalar = 1.0,
    hard_weight: Scalar | None = None,
    soft_weight: Scalar | None = 1.0,
) -> DistillationObjective:
    """Your own divergence. See `jsd` for the options.

    Args:
        divergence_fn: `divergence_fn(student_logits, teacher_logits) -> [n]`. Both are `[n, vocab]`
            in float32, cut to the smaller vocabulary and divided by the temperature. With a
            `TopKTeacher` they are K + 1 log-probabilities. It must treat rows independently, and
            arrays that it closes over get their gradients.

    Examples:
        >>> squared = distillation(lambda student, teacher: ((student - teacher) ** 2).mean(-1))
    """
    checks.function("divergence_fn", divergence_fn, "student_logits, teacher_logits")
    return _objective(divergence_fn, temperature, hard_weight, soft_weight)


def _objective(
    divergence: Divergence | DivergenceFn,
    temperature: Scalar,
    hard_weight: Scalar | None,
    soft_weight: Scalar | None,
) -> DistillationObjective:
    hard = checks.term_weight("hard_weight", hard_weight)
    soft = checks.term_weight("soft_weight", soft_weight)
    if hard is None and soft is None:
        raise ValueError(
            "`hard_weight` or `soft_weight` must be above 0, or there is no loss. "
            f"Received {hard_weight} and {soft_weight}."
        )
    return DistillationObjective(
        divergence, checks.positive("temperature", temperature), hard, soft
    )
