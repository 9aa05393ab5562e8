"""A batch's images and videos, and where their patches lie in the tokens' rows."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks
from fusedjax.models._common.sharding import on_host
from fusedjax.models.qwen3_5.config import PatchFormat
from fusedjax.ops.packing.sequences import find_sequences


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vision:
    """Each row's patches, padded to one budget. `prepare_vision` makes one.

    Every leaf starts with the tokens' batch axes, so `jax.tree.map` can repeat, slice or shard its
    rows. None has their length, so the same one serves a prompt and its completion. A frame is an
    image, or one step of a video. Each square of `merge_size` patches a side becomes one token.

    Attributes:
        patches: `[..., budget, width]`.
        frames: A number for each patch's frame, or 0 for padding.
        coordinates: Each patch's row and column in its frame, `[..., budget, 2]`.
        grids: How many rows and columns that frame has, `[..., budget, 2]`.
        places: The index of each square's token, or -1, `[..., budget / merge_size ** 2]`.
        merge_size: The config's `spatial_merge_size`.
    """

    patches: Any
    frames: Any
    coordinates: Any
    grids: Any
    places: Any
    merge_size: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def checked(
        vision: Any, expected: PatchFormat, shape: tuple[int, ...], ids: Any, segment_ids: Any
    ) -> "Vision":
        """Returns `vision` as JAX arrays, if it is for this model and these tokens."""
        checks.instance("vision", vision, Vision, "what `models.prepare_vision` returns")
        _check_rows(vision, shape)
        received = vision.patches.shape[-1], vision.merge_size
        if received != (expected.width, expected.spatial_merge_size):
            raise ValueError(
                f"This model takes patches of {expected.width} numbers, merged "
                f"{expected.spatial_merge_size} a side. Received {received[0]} and {received[1]}. "
                "Pass `model=` to `prepare_vision`."
            )
        arrays = vision.places, ids, segment_ids
        if not any(isinstance(each, jax.core.Tracer) for each in arrays):
            places, *tokens = (on_host(x) if isinstance(x, jax.Array) else x for x in arrays)
            if (is_stray := strays(np, places, expected, shape[-1], *tokens)).any():
                *row, square = np.argwhere(is_stray)[0].tolist()
                raise ValueError(
                    f"`tokens` must have a placeholder for each of the patches in `vision`. Row "
                    f"{', '.join(map(str, row)) or 0} has none at index {places[(*row, square)]}. "
                    "Call `prepare_vision` after the tokens are padded, cut or packed, and end a "
                    "prompt with text."
                )
        return jax.tree.map(jnp.asarray, vision)

    def contents(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns 0 for each token of text, and else a number that only equal frames share."""
        _check_rows(self, shape)
        rows, (budget, width) = math.prod(shape[:-1]), self.patches.shape[-2:]
        patches, grids = self.patches.reshape(-1, width), self.grids.reshape(-1, 2)
        numbers, square = np.zeros((rows, shape[-1]), np.int32), self.merge_size**2
        known: dict[tuple[bytes, bytes], int] = {}
        for start, size in find_sequences(self.frames.reshape(rows, budget)):
            frame = grids[start].tobytes(), patches[start : start + size].tobytes()
            places = self.places.ravel()[start // square : (start + size) // square]
            # The model reports a place that is outside its row.
            places = places[(places >= 0) & (places < shape[-1])]
            numbers[start // budget, places] = known.setdefault(frame, len(known) + 1)
        return numbers.reshape(shape)

    def spread(self, per_square: jax.Array, per_token: jax.Array) -> jax.Array:
        """Returns `per_token`, `[batch, length, n]`, with each square's entry at its token."""

        def one_row(places: jax.Array, squares: jax.Array, tokens: jax.Array) -> jax.Array:
            return tokens.at[places].set(squares, mode="drop", unique_indices=True)

        # Each padding square has a place of its own, past the end.
        outside = per_token.shape[1] + jnp.arange(self.places.shape[1])[None]
        return jax.vmap(one_row)(
            jnp.where(self.places < 0, outside, self.places), per_square, per_token
        )

    def positions(
        self, length: int, segment_ids: jax.Array | None, starts: jax.Array | None
    ) -> jax.Array:
        """Returns each token's time, height and width, counted from its sequence's start.

        Text advances all three by one. A frame stands still in time, and the text after it goes on
        from its longer side.
        """
        corner = slice(None), slice(None, None, self.merge_size**2)
        within, sides = (each[corner] // self.merge_size for each in (self.coordinates, self.grids))
        is_last = (within == sides - 1).all(-1, keepdims=True)
        steps = jnp.where(is_last, sides.max(-1, keepdims=True), 0)
        text = jnp.broadcast_to(jnp.array([1, 0, 0], jnp.int32), (len(self.places), length, 3))
        steps, within = jnp.split(self.spread(jnp.concatenate([steps, within], -1), text), [1], -1)
        if segment_ids is not None:
            steps = jnp.where(segment_ids[..., None] == 0, 0, steps)
        before = jnp.cumsum(steps, axis=1, dtype=jnp.int32) - steps
        if starts is not None:
            before -= jnp.take_along_axis(before, starts[..., None], axis=1)
        return before + jnp.pad(within, ((0, 0), (0, 0), (1, 0)))


def _check_rows(vision: Vision, shape: tuple[int, ...]) -> None:
    if vision.places.shape[:-1] != shape[:-1]:
        raise ValueError(
            f"`vision` must have the tokens' rows, {shape[:-1]}. Received "
            f"{vision.places.shape[:-1]}. Repeat or slice it too, with `jax.tree.map`."
        )


def strays(xp: Any, places: Any, patch: PatchFormat, length: int, ids: Any, segments: Any) -> Any:
    """Returns which squares have no placeholder where they belong. `xp` is `np` or `jnp`."""
    is_free = xp.ones((*places.shape[:-1], length), bool)
    if ids is not None:
        is_free &= (ids == patch.image_token_id) | (ids == patch.video_token_id)
    if segments is not None:
        is_free &= segments != 0
    is_free = xp.pad(is_free, [(0, 0)] * (places.ndim - 1) + [(0, 1)])
    return (places >= 0) & ~xp.take_along_axis(is_free, places.clip(0, length), axis=-1)
