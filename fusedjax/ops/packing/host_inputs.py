"""Checks the arguments of `pack` in NumPy, since a trip to the device would take longer than it."""

from typing import Any

import jax
import numpy as np

from fusedjax._base import checks


def tokens_and_segments(tokens: Any, segment_ids: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns int32 tokens in their own shape, and their segment ids as `[rows, length]`."""
    ids = _on_host("tokens", tokens)
    if ids.ndim == 0 or not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(
            f"`tokens` must be integers of [..., length]. Received {checks.describe(ids)}. Pass "
            "the tokenizer's ids, padded to one length."
        )
    segments = np.ones(ids.shape, np.int8)
    if segment_ids is not None:
        segments = _on_host("segment_ids", segment_ids)
    if segments.shape != ids.shape or segments.dtype.kind not in "biu":
        # The other ops' own check reads a float mask, and words the errors.
        segments = np.asarray(checks.segment_ids(segments, ids.shape))
    limits = np.iinfo(np.int32)
    if not np.can_cast(ids.dtype, np.int32):  # A huge id must not wrap round to a valid one.
        ids = ids.clip(max(limits.min, np.iinfo(ids.dtype).min), limits.max)
    return ids.astype(np.int32), segments.reshape(np.prod(ids.shape[:-1], dtype=int), ids.shape[-1])


def check_lengths(sequences: list[tuple[int, int]], length: int, shape: tuple[int, ...]) -> None:
    """Checks that every sequence fits in a row."""
    start, size = max(sequences, key=lambda each: each[1], default=(0, 0))
    if size > length:
        *row, _ = map(int, np.unravel_index(start, shape))
        raise ValueError(
            f"`length` must hold the longest sequence, which has {size} tokens and is in row "
            f"{', '.join(map(str, row)) or 0}. Received {length}. Pass length={size} or more, and "
            "mark padding with 0 in `segment_ids`."
        )


def symbols(ids: np.ndarray, vision: Any) -> np.ndarray:
    """Returns a flat number for each token. Two are equal only if the model reads them alike."""
    if vision is None:
        return ids.ravel()
    if not hasattr(vision, "contents"):
        raise TypeError(
            f"`vision` must be what `models.prepare_vision` returns. Received "
            f"{checks.describe(vision)}. Call that on the same tokens."
        )
    vision = jax.tree.map(lambda each: _on_host("vision", each), vision)
    return (ids + (vision.contents(ids.shape).astype(np.int64) << 32)).ravel()


def _on_host(name: str, value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"`pack` runs on the host, so `{name}` must be concrete. Received a traced array. "
            "Call `pack` outside `jit`, and pass its result in."
        )
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"`{name}` must be an array. Received rows of different lengths. Pad them to one "
            "length, and mark the padding with 0 in `segment_ids`."
        ) from error
