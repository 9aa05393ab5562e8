"""Errors for a rollout whose values are known to be wrong. Its shapes must be right already."""

from typing import Any

import numpy as np

from fusedjax._base import concrete
from fusedjax.losses.policy.rollout import Rollout

_SHIFT = (
    "If the rollout lines up with the tokens, as a sampler's does, pass `rollout.shift()`, and "
    "shift it only once."
)


def check_against_labels(rollout: Rollout, labels: Any, vocab_size: int) -> None:
    """Checks the advantages, and that each token that counts has a label in the vocabulary."""
    counted = concrete.counted(rollout.mask, rollout.segment_ids)
    if counted is None:
        return
    ids = concrete.values(labels)
    if ids is not None and (is_wrong := counted & (ids < 0)).any():
        raise ValueError(
            "`rollout.mask` must line up with `labels`, and count no negative one. Received the "
            f"label {concrete.first(ids, is_wrong)}, which it counts. {_SHIFT}"
        )
    concrete.check_labels(ids, counted, vocab_size)
    _check_advantages(rollout, counted)


def check_against_log_probs(rollout: Rollout, log_probs: Any) -> None:
    """Checks the advantages, and that the mask is not one step behind the log-probabilities."""
    counted = concrete.counted(rollout.mask, rollout.segment_ids)
    if counted is None:
        return
    known = concrete.values(log_probs)
    if known is not None and _is_one_step_behind(counted, known != 0, rollout.segment_ids):
        raise ValueError(
            "`rollout.mask` must line up with `log_probs`. Received log-probabilities that are 0 "
            f"everywhere but one step to the left of the mask. {_SHIFT}"
        )
    _check_advantages(rollout, counted)


def _is_one_step_behind(counted: np.ndarray, is_scored: np.ndarray, segment_ids: Any) -> bool:
    """A token with no label has a log-probability of 0, but so may a certain one.

    So only a match with the shifted mask at every token is taken as proof.
    """
    shifted = np.zeros_like(counted)
    shifted[..., :-1] = counted[..., 1:]
    if (segments := concrete.values(segment_ids)) is not None:
        segments = np.broadcast_to(segments, counted.shape)
        shifted[..., :-1] &= segments[..., :-1] == segments[..., 1:]
    return bool((shifted == is_scored).all() and (is_scored & ~counted).any())


def _check_advantages(rollout: Rollout, counted: np.ndarray) -> None:
    advantages = concrete.values(rollout.advantages)
    if advantages is None:
        return
    if advantages.ndim < counted.ndim:
        advantages = advantages[..., None]
    if (is_wrong := counted & ~np.isfinite(advantages)).any():
        raise ValueError(
            "`rollout.advantages` must be finite where the mask counts. Received "
            f"{concrete.first(advantages, is_wrong)}. An infinite reward gives such advantages: "
            "give a failed sample a finite reward, or mask it out."
        )
