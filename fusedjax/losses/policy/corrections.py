"""The fields of a rollout that are worked out from others: advantages and the sampler's ratio."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fusedjax._base import checks, concrete, sequences, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax.losses._exponential import HIGHEST_EXPONENT
from fusedjax.losses.policy.rollout import mask_and_segments
from fusedjax.losses.policy.sequence_ratio import SequenceRatio
from fusedjax.parallel._tokens import on_tokens

Mode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]

_DEVIATION_FLOOR = 1e-4
_LARGEST_SQUARED = 2.0**50  # Millions of such squares add up within float32.


def sampler_ratio(
    old_log_probs: ArrayLike,
    sampler_log_probs: ArrayLike,
    mask: ArrayLike,
    *,
    mode: Mode | None = None,
    low: Scalar | None = None,
    high: Scalar | None = 3.0,
    segment_ids: ArrayLike | None = None,
    axes: Axes | None = None,
) -> jax.Array | SequenceRatio:
    """Returns the importance ratio that corrects for a sampler whose numerics differ from ours.

    Args:
        old_log_probs: `[B, T]`, of the policy when it sampled, as the trainer computes them.
        sampler_log_probs: `[B, T]`, as the sampler reported them. NaN is no difference.
        mask: Booleans or 0/1, `[B, T]`. A token that does not count has no difference either.
        mode: The ratio is `exp(old_log_probs - sampler_log_probs)` for each `"token_..."`, or its
            product over each `"sequence_..."`. Outside `[low, high]`, `"..._truncate"` moves it to
            the bound and `"..._mask"` makes it 0. The default is `"sequence_mask"`.
        low: The lower bound, if any.
        high: The upper bound, if any. Without one, the ratio stops at `exp(40)`.
        segment_ids: For packed rows, `[B, T]`.
        axes: Inside `shard_map`, its `sequence` names the devices that a product spans.

    Returns:
        `[B, T]` for a token mode. A sequence mode gives `[B, 1]` or, with `segment_ids`, a
        `SequenceRatio` of `[B, T]`, which reads as an array. It has no gradient.

    Examples:
        >>> old, sampled = jnp.array([[0.0, 0.0]]), jnp.array([[0.0, -5.0]])
        >>> sampler_ratio(old, sampled, jnp.ones((1, 2)), mode="token_truncate").tolist()
        [[1.0, 3.0]]
    """
    mode = "sequence_mask" if mode is None else mode
    checks.one_of("mode", mode, get_args(Mode))
    arrays = {"mask": mask, "segment_ids": segment_ids}
    arrays |= {"old_log_probs": old_log_probs, "sampler_log_probs": sampler_log_probs}
    ratio = on_tokens(_ratio, axes, arrays, mode=mode, low=low, high=high)
    is_packed_sequences = mode.startswith("sequence") and segment_ids is not None
    return SequenceRatio(ratio) if is_packed_sequences else ratio


def _ratio(
    shard: Shard,
    mask: Any,
    segment_ids: Any,
    old_log_probs: Any,
    sampler_log_probs: Any,
    mode: Mode,
    low: Any,
    high: Any,
) -> jax.Array:
    old = checks.float_array("old_log_probs", old_log_probs)
    sampled = checks.float_array("sampler_log_probs", sampler_log_probs)
    counted, segments = mask_and_segments(mask, segment_ids)
    checks.same_shape("old_log_probs", old, "mask", counted.shape)
    checks.same_shape("sampler_log_probs", sampled, "mask", counted.shape)
    low = 0.0 if low is None else checks.scalar("low", low, 0.0)
    high = jnp.inf if high is None else checks.scalar("high", high, 0.0)
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise ValueError(f"`low` must be at most `high`. Received {low:g} and {high:g}.")

    wide = wide_dtype(jnp.result_type(old, sampled))
    old, sampled = jax.lax.stop_gradient((old.astype(wide), sampled.astype(wide)))
    difference = tokens.keep(counted & ~jnp.isnan(sampled), old - sampled)
    if mode.startswith("sequence") and segments is None:
        difference = shard.row_sums(difference)[..., None]
    elif mode.startswith("sequence"):
        rows = shard.gather((difference, segments), shard.rows)
        difference = shard.cut(sequences.totals(*rows), shard.rows)
    ratio, finite = jnp.exp(difference), jnp.exp(jnp.minimum(difference, HIGHEST_EXPONENT))
    if mode.endswith("truncate"):
        return jax.lax.stop_gradient(jnp.clip(finite, low, high))
    return jnp.where((ratio < low) | (ratio > high), 0, finite)


def group_advantages(
    rewards: ArrayLike,
    *,
    group_size: int | None = None,
    scale: Literal["group", "batch", "none"] | None = "group",
    axes: Axes | None = None,
) -> jax.Array:
    """Returns each reward less the mean of its group: the samples that share its prompt.

    Args:
        rewards: `[..., samples]`. A NaN is left out of the statistics, and gets advantage 0.
            An infinite one is an error, or gives NaN if it is traced.
        group_size: Each run of this many along the last axis is a group. By default, all of it.
        scale: Divides by the sample standard deviation, plus 1e-4, of the `"group"` or of the
            whole `"batch"`. `"none"` or `None` does not.
        axes: Inside `shard_map`, its `batch` names the devices that the statistics span.

    Returns:
        The shape of `rewards`, in float32 unless they are float64.

    Examples:
        >>> group_advantages(jnp.array([1, 0, 5, 5]), group_size=2, scale=None).tolist()
        [0.5, -0.5, 0.0, 0.0]
    """
    checks.one_of("scale", scale, ("group", "batch", "none", None))
    size = checks.positive_size("group_size", group_size)
    # Rewards have no axis of tokens.
    axes = dataclasses.replace(axes, sequence=()) if isinstance(axes, Axes) else axes
    advantages = on_tokens(_shard_advantages, axes, {"rewards": rewards}, size=size, scale=scale)
    known = concrete.values(rewards)
    if known is not None and (is_wrong := np.abs(known) > jnp.finfo(advantages.dtype).max).any():
        raise ValueError(
            f"`rewards` must be finite or NaN. Received {concrete.first(known, is_wrong)}. Give a "
            "failed sample a finite low reward, or NaN to leave it out of its group."
        )
    return advantages


def _shard_advantages(shard: Shard, rewards: Any, size: int | None, scale: str | None) -> jax.Array:
    everyone = shard.gather(checks.as_array("rewards", rewards), Shard())
    return shard.cut(_advantages(everyone, size, scale), Shard())


def _advantages(values: jax.Array, size: int | None, scale: str | None) -> jax.Array:
    if values.ndim == 0 or values.shape[-1] % (size or 1):
        raise ValueError(
            f"`rewards` must be [..., samples], with `samples` a multiple of group_size={size}. "
            f"Received shape {values.shape}. Put the samples of one prompt next to each other."
        )
    if size is None and values.shape[-1] == 1:
        raise ValueError(
            f"Each row of `rewards` is a group of one, whose advantage is always 0. Received shape "
            f"{values.shape}. Drop the last axis, and pass `group_size`."
        )
    values = values.astype(wide_dtype(values.dtype))
    if values.size == 0:
        return values
    centred, deviation, unit = _centred(values.reshape(-1, size or values.shape[-1]))
    if scale not in ("group", "batch"):
        return (centred * unit).reshape(values.shape)
    if scale == "batch":
        _, deviation, batch_unit = _centred(values.reshape(1, -1))
        centred, unit = centred * (unit / batch_unit), batch_unit
    return (centred / (deviation + _DEVIATION_FLOOR / unit)).reshape(values.shape)


def _centred(groups: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each row less its mean, its sample standard deviation, and the unit of both."""
    is_scored = ~jnp.isnan(groups)
    count = is_scored.sum(axis=1, keepdims=True)
    # A huge reward would overflow the variance, and so make its group's advantages 0.
    largest = tokens.keep(is_scored, jnp.abs(groups)).max(axis=1, keepdims=True)
    unit = jax.lax.stop_gradient(jnp.maximum(largest / _LARGEST_SQUARED, 1))
    groups /= unit
    # Equal rewards must give exactly 0, since the mean's rounding would be divided by 1e-4.
    offsets = tokens.keep(is_scored, groups - jnp.nanmax(groups, axis=1, keepdims=True))
    mean = offsets.sum(axis=1, keepdims=True) / jnp.maximum(count, 1)
    centred = tokens.keep(is_scored, offsets - mean)
    variance = jnp.square(centred).sum(axis=1, keepdims=True) / jnp.maximum(count - 1, 1)
    is_flat = variance == 0  # The square root has no finite slope there.
    deviation = jnp.where(is_flat, 0, jnp.sqrt(jnp.where(is_flat, 1, variance)))
    return centred, deviation, unit
