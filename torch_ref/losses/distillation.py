"""Distillation from a teacher's logits, or from its K likeliest tokens."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from torch_ref.losses.cross_entropy import cross_entropy
from torch_ref.losses.head import Head, Scalar, logits_of
from torch_ref.tokens import counts, divide


@dataclasses.dataclass
class Teacher:
    """A teacher's final hidden states and its head."""

    hidden: Tensor
    head: Head | Tensor


@dataclasses.dataclass
class TopKTeacher:
    """A teacher's log-probabilities of `[..., K]` tokens. A negative index is an absent entry."""

    log_probs: Tensor
    indices: Tensor
    temperature: Scalar = 1.0
    tail_log_prob: Tensor | None = None
    vocab_size: int | None = None


@dataclasses.dataclass
class DistillationObjective:
    """`divergence` maps the student's and the teacher's `[n, V]` logits to `[n]`."""

    divergence: Callable[[Tensor, Tensor], Tensor]
    temperature: Scalar
    hard_weight: Scalar | None
    soft_weight: Scalar | None


def linear_top_k(
    hidden: Tensor,
    head: Head | Tensor,
    k: int,
    *,
    temperature: Scalar = 1.0,
    where: Tensor | None = None,
) -> TopKTeacher:
    """Returns each row's `k` likeliest tokens in descending order, or none if it is left out."""
    counted = _counts(hidden, None, where)
    every = torch.log_softmax(logits_of(hidden, head, counted) / temperature, dim=-1).detach()
    ranked = every.sort(dim=-1, descending=True, stable=True)
    log_probs = torch.where(counted[..., None], ranked.values[..., :k], 0)
    indices = torch.where(counted[..., None], ranked.indices[..., :k], -1)
    tail = torch.where(counted[..., None], ranked.values[..., k:].logsumexp(-1, keepdim=True), 0)
    return TopKTeacher(log_probs, indices, temperature, tail, every.shape[-1])


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor | TopKTeacher,
    labels: Tensor | None,
    objective: DistillationObjective,
    *,
    where: Tensor | None = None,
    denominator: Scalar | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the weighted sum of the hard and soft losses, and each of them."""
    counted = _counts(logits, labels, where)
    loss, metrics = logits.new_zeros(()), {}
    if objective.hard_weight is not None:
        assert labels is not None
        hard = cross_entropy(logits, labels, where=where, denominator=denominator)
        loss, metrics["hard_loss"] = loss + objective.hard_weight * hard, hard.detach()
    if objective.soft_weight is not None:
        if isinstance(teacher_logits, TopKTeacher):
            tail = teacher_logits.tail_log_prob
            student, teacher = _buckets(
                _cool(logits[counted][:, : teacher_logits.vocab_size], objective.temperature),
                teacher_logits.log_probs[counted].detach().to(logits.dtype),
                teacher_logits.indices[counted].long(),
                None if tail is None else tail[counted].detach().to(logits.dtype),
            )
        else:
            shared = min(logits.shape[-1], teacher_logits.shape[-1])
            student = _cool(logits[counted][:, :shared], objective.temperature)
            teacher = _cool(teacher_logits[counted][:, :shared].detach(), objective.temperature)
        total = objective.divergence(student, teacher).sum()
        soft = divide(total, counted.sum() if denominator is None else denominator)
        loss, metrics["soft_loss"] = loss + objective.soft_weight * soft, soft.detach()
    return loss, metrics


def linear_distillation_loss(
    hidden: Tensor,
    head: Head | Tensor,
    teacher: Teacher | TopKTeacher,
    labels: Tensor | None,
    objective: DistillationObjective,
    *,
    where: Tensor | None = None,
    denominator: Scalar | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns `distillation_loss` of the two heads' logits."""
    counted = _counts(hidden, labels, where)
    return distillation_loss(
        logits_of(hidden, head, counted),
        logits_of(teacher.hidden, teacher.head, counted)
        if isinstance(teacher, Teacher)
        else teacher,
        labels,
        objective,
        where=where,
        denominator=denominator,
    )


def _counts(rows: Tensor, labels: Tensor | None, where: Tensor | None) -> Tensor:
    return counts(rows.new_zeros(rows.shape[:-1]) if labels is None else labels, where)


def _cool(logits: Tensor, temperature: Scalar) -> Tensor:
    """Divides by the temperature, whose gradient a logit of -inf would make NaN."""
    absent = logits == -torch.inf
    return (logits.masked_fill(absent, 0) / temperature).masked_fill(absent, -torch.inf)


def _buckets(
    logits: Tensor, log_probs: Tensor, indices: Tensor, tail: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns both models' log-probabilities of the K tokens, and of all the others as one."""
    vocab = logits.shape[-1]
    every = torch.log_softmax(logits, dim=-1)
    shared = (indices >= 0) & (indices < vocab)
    others = every.masked_fill(
        (indices[..., None] == torch.arange(vocab, device=every.device)).any(-2), -torch.inf
    )
    exhausted = (others == -torch.inf).all(-1, keepdim=True)
    # The gradient of a logsumexp over nothing but -inf is NaN.
    student_rest = others.masked_fill(exhausted, 0).logsumexp(-1, keepdim=True)
    student = torch.cat([every.gather(-1, indices.clamp(0, vocab - 1)), student_rest], dim=-1)

    # Where the student has nothing left, the teacher's remainder may be padding or mere rounding.
    unreal = shared.sum(-1, keepdim=True) == vocab
    if tail is None:
        ranked = log_probs.masked_fill(indices < 0, -torch.inf).sort(descending=True).values
        below_top = -ranked[..., :1].expm1()
        remainder = below_top - ranked[..., 1:].exp().sum(-1, keepdim=True)
        # The least that float32 can show: of 1 or, if that was kept, of the top token's shortfall.
        step = torch.finfo(torch.float32).eps
        least = step * torch.where((below_top > 0) & (below_top < step / 4), below_top, 1)
        tail = torch.maximum(remainder, least).log()
        unreal = unreal | exhausted & (remainder < 1e-5)
    teacher = torch.cat([log_probs, tail], dim=-1)
    return (
        student.masked_fill(torch.cat([~shared, exhausted], dim=-1), -torch.inf),
        teacher.masked_fill(torch.cat([~shared, unreal], dim=-1), -torch.inf).log_softmax(-1),
    )
