"""Divergences between a student's and a teacher's logits."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ref.losses.distillation import DistillationObjective
from torch_ref.losses.head import Scalar
from torch_ref.objectives._weights import unless_zero


def distillation(
    divergence_fn: Callable[[Tensor, Tensor], Tensor],
    *,
    temperature: Scalar = 1.0,
    hard_weight: Scalar | None = None,
    soft_weight: Scalar | None = 1.0,
) -> DistillationObjective:
    """A user's own divergence, `divergence_fn(student_logits, teacher_logits) -> [n]`."""
    return DistillationObjective(
        divergence_fn, temperature, unless_zero(hard_weight), unless_zero(soft_weight)
    )


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Returns `KL(p || q)`, to which a token that `p` rules out adds nothing."""
    ruled_out = log_p == -torch.inf
    log_p, log_q = log_p.masked_fill(ruled_out, 0), log_q.masked_fill(ruled_out, 0)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return _kl(teacher.log_softmax(-1), student.log_softmax(-1))


def _reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return _kl(student.log_softmax(-1), teacher.log_softmax(-1))


def _tvd(student: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.softmax(-1) - student.softmax(-1)).abs().sum(-1) / 2


def _cosine(student: Tensor, teacher: Tensor) -> Tensor:
    absent = (student == -torch.inf) | (teacher == -torch.inf)
    student, teacher = student.masked_fill(absent, 0), teacher.masked_fill(absent, 0)
    return 1 - torch.cosine_similarity(student, teacher, dim=-1)


forward_kl = functools.partial(distillation, _forward_kl)
reverse_kl = functools.partial(distillation, _reverse_kl)
tvd = functools.partial(distillation, _tvd)
cosine = functools.partial(distillation, _cosine)


def jsd(beta: float = 0.5, **shared: Any) -> DistillationObjective:
    """The generalised Jensen-Shannon divergence. By convention its two ends are the KLs."""
    if beta in (0, 1):
        return reverse_kl(**shared) if beta else forward_kl(**shared)

    def divergence(student: Tensor, teacher: Tensor) -> Tensor:
        log_p, log_q = teacher.log_softmax(-1), student.log_softmax(-1)
        parts = torch.stack([math.log(beta) + log_p, math.log1p(-beta) + log_q])
        # Neither KL reads a token that both rule out, but its gradient would be NaN.
        log_m = parts.masked_fill((parts == -torch.inf).all(0), 0).logsumexp(0)
        return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)

    return distillation(divergence, **shared)
