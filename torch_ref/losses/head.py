"""The output projection."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

Scalar = float | Tensor


@dataclasses.dataclass
class Head:
    """The logits `cap(scale * (hidden @ kernel + bias))`."""

    kernel: Tensor
    bias: Tensor | None = None
    _: dataclasses.KW_ONLY
    scale: Scalar = 1.0
    softcap: Scalar | None = None
    vocab_size: int | None = None

    @classmethod
    def tied(cls, embedding: Tensor, bias: Tensor | None = None, **options: Any) -> Self:
        """Returns the head of a `[vocab, features]` table."""
        return cls(embedding.T, bias, **options)


def cap(logits: Tensor, softcap: Scalar | None) -> Tensor:
    """Squashes logits into `(-softcap, softcap)`."""
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def logits_of(hidden: Tensor, head: Head | Tensor, counted: Tensor) -> Tensor:
    """Returns `[..., vocab]` logits. Rows that do not count are those of zero hidden states."""
    head = head if isinstance(head, Head) else Head(head)
    hidden = torch.where(counted[..., None], hidden, 0)
    scores = hidden @ head.kernel[:, : head.vocab_size].to(hidden.dtype)
    if head.bias is not None:
        scores = scores + head.bias[: head.vocab_size]
    return cap(head.scale * scores, head.softcap)
