"""The next token's distribution under each filter, and a draw from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ref.losses.head import Head, logits_of


def sampling_probabilities(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    previous_tokens: Tensor | None = None,
    suppress_tokens: Sequence[int] | None = None,
) -> Tensor:
    """Returns how likely each token is to be drawn, `[..., vocab]`."""
    ids = torch.arange(logits.shape[-1], device=logits.device)
    if repetition_penalty is not None and previous_tokens is not None:
        is_seen = (previous_tokens[..., None] == ids).any(-2)
        factor = torch.where(logits < 0, 1.0, -1.0).to(logits)
        logits = torch.where(is_seen, logits * repetition_penalty**factor, logits)
    banned = ids.new_tensor(list(suppress_tokens or ()))
    logits = logits.masked_fill(torch.isin(ids, banned), -torch.inf)
    if temperature == 0:
        return (ids == logits.argmax(-1, keepdim=True)).to(logits)
    if top_k is not None and 0 < top_k < len(ids):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    kept = torch.softmax(logits / temperature, -1)
    if top_p is not None:
        ordered = kept.sort(descending=True).values
        last = (ordered.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=len(ids) - 1)
        kept = kept * (kept >= ordered.gather(-1, last))
    if min_p is not None:
        kept = kept * (kept >= min_p * kept.amax(-1, keepdim=True))
    return kept / kept.sum(-1, keepdim=True)


def linear_sample(
    hidden: Tensor,
    head: Head | Tensor,
    key: torch.Generator | None,
    *,
    temperature: float = 1.0,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Returns a token for each row, and its log-probability under the whole softmax."""
    logits = logits_of(hidden, head, hidden.new_ones(hidden.shape[:-1], dtype=torch.bool)).detach()
    kept = sampling_probabilities(logits, temperature=temperature, **options)
    tokens = torch.multinomial(kept.reshape(-1, kept.shape[-1]), 1, generator=key)
    tokens = tokens.reshape(*kept.shape[:-1], 1)
    log_probs = torch.log_softmax(logits / (temperature or 1), -1).gather(-1, tokens)
    return tokens[..., 0], log_probs[..., 0]
