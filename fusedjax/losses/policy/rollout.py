"""What sampling leaves for a policy loss."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import checks, sequences, tokens, varying
from fusedjax._base.axes import Axes
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import TokenLayout
from fusedjax.losses.policy.sequence_ratio import SequenceRatio
from fusedjax.parallel._tokens import check_varies, on_tokens

_PER_ROW_OR_TOKEN = ("advantages", "sampler_ratio")
_PER_TOKEN = ("old_log_probs", "ref_log_probs", "sampler_log_probs")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollout:
    """Sampled sequences, as a policy loss needs them. It is a pytree, and gets no gradient.

    Each `[B, T]` field lines up with the labels. If entry `t` describes `tokens[t]` instead, as
    a sampler gives it, call `shift`. `B` may be any number of axes.

    Attributes:
        mask: Booleans or 0/1, `[B, T]`. This alone says which tokens count, but for segment 0.
        advantages: `[B]` or `[B, 1]` for one value a row, or `[B, T]`.
        old_log_probs: `[B, T]`, of the policy when it sampled, as the trainer computes them and
            not as the sampler reported them. By default the current ones.
        ref_log_probs: `[B, T]`, of the model that the KL penalty keeps the policy near.
        sampler_ratio: `[B]`, `[B, 1]` or `[B, T]`, as `fusedjax.sampler_ratio` gives it. A plain
            `[B, T]` array holds each token's ratio, and a `SequenceRatio` each sequence's.
        segment_ids: For packed rows, `[B, T]`. A sequence is a run of one id, and 0 is padding.
        sampler_log_probs: `[B, T]`, of the inference engine. The off-policy mask prefers these.

    Examples:
        >>> mask, segments = jnp.array([[0, 1, 1, 1, 1]]), jnp.array([[1, 1, 1, 2, 2]])
        >>> Rollout(mask, jnp.ones((1, 5)), segment_ids=segments).shift().mask.tolist()
        [[True, True, False, True, False]]
    """

    mask: Any
    advantages: Any
    old_log_probs: Any = None
    ref_log_probs: Any = None
    sampler_ratio: Any = None
    segment_ids: Any = None
    sampler_log_probs: Any = None

    def shift(self, *, axes: Axes | None = None) -> Self:
        """Moves each `[B, T]` field but `segment_ids` one step left, to match `shift_labels`.

        Args:
            axes: Inside `shard_map`, its `sequence` carries entries across the seams.
        """
        check_varies("`shift`", axes, self, "sequence")
        fields = on_tokens(_shifted, axes, {"rollout": self})
        if isinstance(self.sampler_ratio, SequenceRatio) and "sampler_ratio" in fields:
            fields["sampler_ratio"] = SequenceRatio(fields["sampler_ratio"])
        return dataclasses.replace(self, **fields)


def check_rollout(rollout: Any) -> Rollout:
    checks.instance("rollout", rollout, Rollout, "a `Rollout(mask, advantages, ...)`")
    return rollout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A checked rollout, with an entry of each field for each token.

    Attributes:
        rollout: Its mask is boolean.
        lengths: The counted tokens of each token's sequence, and at least 1.
        is_ratio_per_sequence: Whether `sampler_ratio` came as one value a sequence.
    """

    rollout: Rollout
    lengths: jax.Array
    is_ratio_per_sequence: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, shard: Shard, rollout: Rollout, name: str, shape: tuple[int, ...], dtype: DTypeLike
    ) -> Self:
        """Checks a rollout against the `shape` of the argument `name`, and gathers whole rows."""
        mask, segments = mask_and_segments(rollout.mask, rollout.segment_ids)
        if mask.shape != shape:
            raise ValueError(
                f"`rollout.mask` must have the shape of `{name}`, {shape}. Received {mask.shape}. "
                "`rollout.shift()` and `shift_labels(tokens)` both keep the tokens' shape."
            )
        numbers = _numbers(rollout, shape)
        fields = {
            field: jnp.broadcast_to(jax.lax.stop_gradient(values).astype(dtype), shape)
            for field, values in numbers.items()
        }
        mask, segments, fields = shard.gather((mask, segments, fields), shard.rows)
        lengths = jnp.maximum(sequences.totals(mask.astype(dtype), segments), 1)
        is_per_sequence = isinstance(rollout.sampler_ratio, SequenceRatio) or (
            "sampler_ratio" in numbers and _is_per_row(shard, numbers["sampler_ratio"], shape)
        )
        return cls(Rollout(mask, segment_ids=segments, **fields), lengths, is_per_sequence)

    def only(self, counted: jax.Array) -> Self:
        """Makes `counted` the mask, and zeroes the other tokens' numbers, NaN included."""
        names = _PER_ROW_OR_TOKEN + _PER_TOKEN
        fields = {name: tokens.keep(counted, getattr(self.rollout, name)) for name in names}
        return self.with_fields(mask=counted, **fields)

    def with_fields(self, **fields: jax.Array) -> Self:
        return dataclasses.replace(self, rollout=dataclasses.replace(self.rollout, **fields))

    def flatten(self, layout: TokenLayout) -> Self:
        """Lays the rows end to end, and gives each sequence an id of its own."""
        segments = self.rollout.segment_ids
        starts = sequences.is_start(jnp.zeros(layout.shape, int) if segments is None else segments)
        flat = jax.tree.map(layout.flatten, self)
        return flat.with_fields(segment_ids=jnp.cumsum(layout.flatten(starts), dtype=jnp.int32))

    def sequence_sum(self, values: jax.Array) -> jax.Array:
        """Gives each token the sum over its sequence's counted tokens."""
        return sequences.totals(tokens.keep(self.rollout.mask, values), self.rollout.segment_ids)

    def sequence_mean(self, values: jax.Array) -> jax.Array:
        """Gives each token the mean over its sequence's counted tokens."""
        return self.sequence_sum(values) / self.lengths


def mask_and_segments(mask: Any, segment_ids: Any) -> tuple[jax.Array, jax.Array | None]:
    """Returns which tokens count, and the checked segments."""
    mask = checks.as_array("mask", mask) != 0
    if mask.ndim == 0:
        raise ValueError("`mask` must be [..., length]. Received a scalar.")
    if segment_ids is None:
        return mask, None
    segments = checks.per_token("segment_ids", checks.segment_array(segment_ids), mask.shape)
    return mask & (segments != 0), segments


def _numbers(rollout: Rollout, shape: tuple[int, ...]) -> dict[str, jax.Array]:
    """Returns the numeric fields that were given, each `[..., 1]` or `[..., length]`."""
    numbers = {}
    for name in _PER_ROW_OR_TOKEN + _PER_TOKEN:
        if getattr(rollout, name) is None and name != "advantages":
            continue
        values = checks.as_array(name, getattr(rollout, name))
        if name in _PER_TOKEN:
            checks.same_shape(name, values, "mask", shape)
        elif values.shape != shape:
            values = _per_row(name, values, shape, is_packed=rollout.segment_ids is not None)
        numbers[name] = values
    return numbers


def _per_row(name: str, values: jax.Array, shape: tuple[int, ...], is_packed: bool) -> jax.Array:
    rows = shape[:-1]
    if values.shape not in (rows, (*rows, 1)):
        raise ValueError(
            f"`{name}` must have one value a row, shape {rows} or {(*rows, 1)}, or one a token, "
            f"shape {shape}. Received shape {values.shape}."
        )
    if is_packed:
        fix = (
            "Pass `segment_ids` to `fusedjax.sampler_ratio` too"
            if name == "sampler_ratio"
            else "Repeat each sequence's value over its tokens"
        )
        raise ValueError(
            f"With `segment_ids` a row holds several sequences, so `{name}` must have one value a "
            f"token, shape {shape}. Received shape {values.shape}. {fix} or, if the rows are not "
            "packed, leave `segment_ids` out."
        )
    return values.reshape(*rows, 1)


def _is_per_row(shard: Shard, values: jax.Array, shape: tuple[int, ...]) -> bool:
    # Where each device holds one token of a row, only the type tells the two apart.
    is_split = shape[-1] == 1 and varying.axes_of(values) & set(shard.sequence)
    return values.shape[-1] == 1 and not is_split


def _shifted(shard: Shard, rollout: Rollout) -> dict[str, jax.Array]:
    mask, segments = mask_and_segments(rollout.mask, rollout.segment_ids)
    fields = {
        name: values
        for name, values in _numbers(rollout, mask.shape).items()
        if values.shape == mask.shape
        and checks.as_array(name, getattr(rollout, name)).ndim == mask.ndim
        and not (
            shard.sequence and name in _PER_ROW_OR_TOKEN and _is_per_row(shard, values, mask.shape)
        )
    }
    mask, segments, fields = shard.gather((mask, segments, fields), shard.rows)
    starts = sequences.is_start(jnp.zeros(mask.shape, int) if segments is None else segments)
    return shard.cut(jax.tree.map(_left, {"mask": mask & ~starts, **fields}), shard.rows)


def _left(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values[..., 1:], jnp.zeros_like(values[..., :1])], axis=-1)
