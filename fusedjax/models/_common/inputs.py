"""What a model is called with, checked, and what its layers are told of it."""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.sequences import sequence_starts
from fusedjax._base.tokens import as_rows
from fusedjax.models._common import cache as caching
from fusedjax.models._common.cache import Cache
from fusedjax.models._common.sharding import keep_split, on_host
from fusedjax.ops.packing.api import Packing

# How many kinds of position there are when the text's come before time, height and width.
_WITH_TEXT = 4


class VisionInputs(Protocol):
    """A family's images and videos: a pytree whose leaves start with the tokens' batch axes."""

    @property
    def places(self) -> Any:
        """The index of each placeholder that it fills, or -1, `[..., count]`."""

    def contents(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns 0 for text, and for a placeholder a number that only equal images share."""

    def positions(self, length: int, segment_ids: Any, starts: Any) -> jax.Array:
        """Returns each token's positions, `[batch, length, kinds]`."""


class SequenceLayout(NamedTuple):
    """Where the tokens lie: `starts` goes with `segment_ids`, and `slots` with a cache.

    `positions` is `[batch, length]`, with a last axis of 3 if they are multimodal.
    """

    positions: jax.Array
    segment_ids: jax.Array | None = None
    starts: jax.Array | None = None
    slots: jax.Array | None = None
    packing: Packing | None = None
    expert_ids: jax.Array | None = None  # This layer's choices to replay, `[batch, length, k]`

    @property
    def is_real(self) -> jax.Array | None:
        """Which tokens are not padding, or `None` if all are real."""
        if self.slots is not None:
            return self.slots >= 0
        if self.packing is not None:
            return self.packing.ends >= 0
        return None if self.segment_ids is None else self.segment_ids != 0

    @property
    def sequences(self) -> dict[str, Any]:
        """The arguments that tell an op which tokens come before each."""
        return {"segment_ids": self.segment_ids, "packing": self.packing}


class Inputs(NamedTuple):
    """One call's arrays, which all start `[..., length]`. It has `ids` or `embeddings`.

    Multimodal `positions` have a last axis of 3, or of 4 with the text's own first. `vision` has
    patches in place of a length.
    """

    ids: jax.Array | None
    segment_ids: jax.Array | None
    positions: jax.Array | None
    embeddings: jax.Array | None
    vision: VisionInputs | None = None

    @classmethod
    def checked(
        cls, tokens: Any, segments: Any, places: Any, embeddings: Any, width: int, kinds: int
    ) -> Self:
        """Checks the shapes and dtypes of the arguments of a model with `kinds` of positions."""
        ids = None if tokens is None else checks.integer_array("tokens", tokens)
        x = None if embeddings is None else checks.float_array("embeddings", embeddings)
        shape = _token_shape(ids, x, width)
        # Widened, since a uint8 or int16 id cannot be compared with a larger vocabulary.
        ids = ids.astype(int) if ids is not None and x is None else None
        segments = checks.segment_ids(segments, shape)
        return cls(ids, segments, None if places is None else positions(places, shape, kinds), x)

    @classmethod
    def behind(cls, packing: Packing, axes: Axes | None) -> Self:
        """Returns the batch that was packed."""
        ids, depths = (packing.unpack(x, axes=axes) for x in (packing.tokens, packing.positions))
        starts = jax.lax.broadcasted_iota(jnp.int32, depths.shape, depths.ndim - 1) - depths
        return cls(ids, jnp.where(packing.places < 0, 0, 1 + starts), None, None)

    @property
    def per_token(self) -> jax.Array:
        """An array of the tokens' shape, split as they are."""
        if self.embeddings is None:
            assert self.ids is not None
            return self.ids
        return self.embeddings.sum(-1)

    @property
    def shape(self) -> tuple[int, ...]:
        """`[..., length]`."""
        return self.per_token.shape if self.embeddings is None else self.embeddings.shape[:-1]

    def as_rows(self, axes: Axes | None) -> "Inputs":
        """Returns the arrays with one batch axis. A device gets the segments of whole rows."""
        shape = self.shape

        def rows(array: jax.Array | None, *roles: str) -> jax.Array | None:
            if array is None:
                return None
            return keep_split(axes, as_rows(array, len(shape) - 1), *roles)

        return Inputs(
            rows(self.ids, "batch", "sequence"),
            rows(self.segment_ids, "batch"),
            rows(self.positions, "batch"),
            rows(self.embeddings, "batch", "sequence"),
            jax.tree.map(lambda each: rows(each, "batch"), self.vision),
        )

    def with_documents(self) -> "Inputs":
        """Returns rows that have `segment_ids`, if only their `positions` mark the documents."""
        if self.segment_ids is not None or self.positions is None:
            return self
        kinds = jnp.atleast_3d(self.positions)
        if kinds.shape[2] == _WITH_TEXT:
            kinds = kinds[..., :1]
        # Within an image one kind may stand still or go back, but then another advances.
        is_restart = (kinds <= jnp.roll(kinds, 1, axis=1)).all(2)
        return self._replace(segment_ids=1 + jnp.cumsum(is_restart, axis=1, dtype=jnp.int32))

    def layout(self, length: int) -> SequenceLayout:
        """Returns the layout of whole rows."""
        segment_ids, positions = self.with_documents().segment_ids, self.rotary_positions
        starts = None if segment_ids is None else sequence_starts(segment_ids)
        if positions is None and self.vision is not None:
            positions = self.vision.positions(length, segment_ids, starts)
        elif positions is None:
            index = jnp.arange(length)[None]
            positions = index if starts is None else index - starts
        return SequenceLayout(positions, segment_ids, starts=starts)

    @property
    def rotary_positions(self) -> jax.Array | None:
        """The `positions` of rows, without the text's own, which only mark documents."""
        if self.positions is not None and self.positions.shape[2:] == (_WITH_TEXT,):
            return self.positions[..., 1:]
        return self.positions

    def check_values(self, vocab_size: int, cache: Cache | None) -> None:
        """Raises what an eager call would, before a call on a mesh, which is always compiled."""
        if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves((self, cache))):
            return
        segments = None if self.segment_ids is None else on_host(self.segment_ids)
        if self.ids is not None:
            known_tokens(on_host(self.ids), vocab_size, None if segments is None else segments == 0)
        if cache is not None:
            caching.check_room(cache, self.shape[-1], segments)


def _token_shape(tokens: Any, embeddings: Any, hidden_size: int) -> tuple[int, ...]:
    """Returns `[..., length]`, having checked that the tokens and embeddings agree on it."""
    if tokens is None and embeddings is None:
        raise TypeError("The model needs `tokens` or `embeddings`. Received neither.")
    shape = embeddings.shape[:-1] if tokens is None else tokens.shape
    if not shape:
        raise ValueError(
            "`tokens` must be [..., length], and `embeddings` [..., length, hidden_size]. "
            "Received a single token with no length axis. Add one with `[None]`."
        )
    if embeddings is not None and embeddings.shape != (*shape, hidden_size):
        raise ValueError(
            f"`embeddings` must be [..., length, hidden_size], which is "
            f"{(*shape, hidden_size)} here. Received shape {embeddings.shape}."
        )
    return shape


def positions(value: Any, shape: tuple[int, ...], kinds: int) -> jax.Array:
    """Returns one position for each token, or one of each kind. Rows may share theirs."""
    array = checks.integer_array("positions", value)
    if kinds > 1 and array.shape in ((kinds, *shape), (_WITH_TEXT, *shape)):
        return jnp.moveaxis(array, 0, -1)
    if array.shape not in (shape, shape[-1:], (1,) * (len(shape) - 1) + shape[-1:]):
        multimodal = f"Multimodal ones are {(kinds, *shape)}. " if kinds > 1 else ""
        raise ValueError(
            f"`positions` must have the tokens' shape, {shape}, or {shape[-1:]} for all rows. "
            f"{multimodal}"
            f"Received shape {array.shape}. Leave it out to count from 0 in each sequence."
        )
    return jnp.broadcast_to(array, shape)


def known_tokens(tokens: Any, vocab_size: int, is_padding: Any) -> jax.Array:
    """Returns which ids are in the vocabulary. Outside `jit`, raises if a real token is not."""
    known = (tokens >= 0) & (tokens < vocab_size)
    unknown = ~known if is_padding is None else ~known & ~is_padding
    if not isinstance(unknown, jax.core.Tracer) and unknown.any():
        raise ValueError(
            f"`tokens` must be ids from 0 to {vocab_size - 1}. Received "
            f"{np.asarray(tokens[unknown])[0]}. Use the model's own tokenizer, and mark padding "
            "with 0 in `segment_ids`."
        )
    return known
