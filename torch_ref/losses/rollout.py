"""What sampling leaves for a policy loss, and the helpers that fill it in."""

import dataclasses
from typing import Self

import torch
from torch import Tensor

from torch_ref.exponential import HIGHEST_EXPONENT
from torch_ref.losses.head import Scalar
from torch_ref.losses.labels import shift_labels
from torch_ref.sequences import Sequences


class SequenceRatio(Tensor):
    """One ratio for each packed sequence, repeated over its tokens."""


@dataclasses.dataclass
class Rollout:
    """Arrays of `[..., T]`. The advantages and the sampler's ratio may be one value a row."""

    mask: Tensor
    advantages: Tensor
    old_log_probs: Tensor | None = None
    ref_log_probs: Tensor | None = None
    sampler_ratio: Tensor | None = None
    segment_ids: Tensor | None = None
    sampler_log_probs: Tensor | None = None

    def values(self) -> dict[str, Tensor]:
        """Returns the fields that are given, less the two that say which tokens count."""
        return {
            name: array
            for name, array in vars(self).items()
            if array is not None and name not in ("mask", "segment_ids")
        }

    def shift(self) -> Self:
        """Returns the rollout lined up with `shift_labels(tokens)`."""
        tokens = torch.zeros_like(self.mask, dtype=torch.float32)
        labels = shift_labels(tokens, segment_ids=self.segment_ids, where=self.mask)
        moved = {
            name: torch.cat([array[..., 1:], torch.zeros_like(array[..., :1])], dim=-1)
            for name, array in self.values().items()
            if array.shape == self.mask.shape
        }
        return dataclasses.replace(self, mask=labels >= 0, **moved)


def difference(log_probs: Tensor, other: Tensor) -> Tensor:
    """Returns `log_probs - other`, where a NaN from the sampler is no difference."""
    gap = (log_probs - other).detach()
    return torch.where(gap.isnan(), 0, gap)


def sampler_ratio(
    old_log_probs: Tensor,
    sampler_log_probs: Tensor,
    mask: Tensor,
    *,
    mode: str = "sequence_mask",
    low: Scalar | None = None,
    high: Scalar | None = 3.0,
    segment_ids: Tensor | None = None,
) -> Tensor:
    """Returns how much likelier the trainer finds each token, or sequence, than the sampler."""
    level, treatment = mode.split("_")
    sequences = Sequences(mask, segment_ids)
    gap = torch.where(sequences.counted, difference(old_log_probs, sampler_log_probs), 0)
    if level == "sequence":
        gap = gap.sum(-1, keepdim=True) if segment_ids is None else sequences.sum(gap)
    ratio, bounded = gap.exp(), gap.clamp(max=HIGHEST_EXPONENT).exp()
    if low is not None:
        bounded = torch.where(ratio < low, low if treatment == "truncate" else 0, bounded)
    if high is not None:
        bounded = torch.where(ratio > high, high if treatment == "truncate" else 0, bounded)
    is_packed_sequences = level == "sequence" and segment_ids is not None
    return bounded.detach().as_subclass(SequenceRatio if is_packed_sequences else Tensor)


def group_advantages(
    rewards: Tensor, *, group_size: int | None = None, scale: str | None = "group"
) -> Tensor:
    """Returns each reward less its group's mean, over the group's or the batch's deviation."""
    groups = (
        rewards[..., None, :] if group_size is None else rewards.unflatten(-1, (-1, group_size))
    )
    advantages = groups - groups.nanmean(-1, keepdim=True)
    if scale == "group":
        advantages = advantages / (_deviation(groups) + 1e-4)
    if scale == "batch":
        advantages = advantages / (_deviation(rewards.flatten()) + 1e-4)
    return torch.where(groups.isnan(), 0, advantages).flatten(-2)


def _deviation(rewards: Tensor) -> Tensor:
    squares = (rewards - rewards.nanmean(-1, keepdim=True)) ** 2
    freedom = (~rewards.isnan()).sum(-1, keepdim=True) - 1
    return (squares.nansum(-1, keepdim=True) / freedom.clamp(min=1)).sqrt()
