"""Next-token labels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, sequences
from fusedjax._base.axes import Axes
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import mask
from fusedjax.parallel._tokens import on_tokens

_IGNORED = -100


def shift_labels(
    tokens: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axes: Axes | None = None,
) -> jax.Array:
    """Returns each position's next token, and -100 where there is none that counts.

    The result has the shape of `tokens`, so hidden states and logits need no slice.

    Args:
        tokens: Token ids, `[..., length]`.
        segment_ids: For packed rows, `[..., length]`. A sequence is a run of one id, and 0 is
            padding. No label crosses from one sequence to the next.
        where: Booleans or 0/1, `[..., length]`: the tokens that should be predicted, such as
            those of a completion.
        axes: Inside `shard_map`, its `sequence` carries labels across the seams between devices.

    Returns:
        Signed integers, of at least 32 bits.

    Examples:
        >>> tokens, segments = jnp.array([5, 6, 7, 8, 0]), jnp.array([1, 1, 2, 2, 0])
        >>> shift_labels(tokens, segment_ids=segments).tolist()
        [6, -100, 8, -100, -100]
    """
    ids = checks.integer_array("tokens", tokens)
    if ids.ndim == 0:
        raise ValueError("`tokens` must be [..., length]. Received a scalar.")
    return on_tokens(_shifted, axes, {"tokens": ids, "segment_ids": segment_ids, "where": where})


def _shifted(shard: Shard, tokens: jax.Array, segment_ids: Any, where: Any) -> jax.Array:
    ids = tokens if tokens.dtype == jnp.int64 else checks.token_ids(tokens)
    is_wanted, segments = mask(where, ids.shape), None
    if segment_ids is not None:
        segments = checks.per_token("segment_ids", checks.segment_array(segment_ids), ids.shape)
    ids, is_wanted, segments = shard.gather((ids, is_wanted, segments), shard.rows)
    is_target = is_wanted & (jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1) > 0)
    if segments is not None:
        is_target &= (segments != 0) & ~sequences.is_start(segments)
    return shard.cut(jnp.roll(jnp.where(is_target, ids, _IGNORED), -1, axis=-1), shard.rows)
