"""Where the prompts lie in their padded rows, and where their completions go."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks
from fusedjax._base.tokens import as_rows
from fusedjax.models._common import inputs
from fusedjax.models._common.cache import other_sequences
from fusedjax.models._common.sharding import ModelMesh


class Prompts(NamedTuple):
    """One prompt in each row.

    Attributes:
        tokens: `[batch, length]`.
        is_real: Which of them are not padding.
        is_refused: The rows that would have raised outside `jit`, and must give NaN, `[batch]`.
    """

    tokens: jax.Array
    is_real: jax.Array
    is_refused: jax.Array

    @classmethod
    def checked(
        cls,
        tokens: Any,
        segment_ids: Any,
        pad_id: jax.Array | None,
        vocab_size: int,
        mesh: ModelMesh | None,
    ) -> tuple[Self, tuple[int, ...]]:
        """Returns the prompts as rows, and the shape that they came in.

        Padding is what `segment_ids` marks or, without them, any `pad_id` that is not negative.
        """
        ids = checks.integer_array("tokens", tokens)
        shape = ids.shape
        if not shape or not shape[-1]:
            raise ValueError(
                f"`tokens` must be [..., length], with a length of at least 1. Received shape "
                f"{shape}. To sample with no prompt, pass the tokenizer's start token."
            )
        segment_ids = checks.segment_ids(segment_ids, shape)
        if mesh is not None:
            # Ids are small, and every process must be able to read them to raise the same error.
            ids, segment_ids = jax.tree.map(mesh.put, (ids, segment_ids))
        rows, is_real, is_refused = _as_rows(ids, segment_ids, pad_id, vocab_size)
        if not isinstance(is_refused, jax.core.Tracer) and np.asarray(is_refused).any():
            if segment_ids is not None:
                other_sequences(segment_ids)
            inputs.known_tokens(ids.astype(int), vocab_size, ~is_real.reshape(shape))
            row = np.flatnonzero(is_refused)[0]
            if segment_ids is None:
                raise ValueError(
                    f"Each prompt needs a token that is not padding. Row {row} holds only the pad "
                    f"id, {pad_id}. To read that id as text, pass `segment_ids`."
                )
            found = "padding within a prompt" if is_real[row].any() else "only padding"
            raise ValueError(
                f"`segment_ids` must mark one unbroken prompt in each row. Received {found} in row "
                f"{row}. Pad on the left or the right, and take the mask from the tokenizer, not "
                "from the ids."
            )
        return cls(rows, is_real, is_refused), shape

    @property
    def ends(self) -> jax.Array:
        """The index after each prompt's last token, `[batch, 1]`."""
        return self.tokens.shape[1] - self.is_real[:, ::-1].argmax(1, keepdims=True)

    def is_earlier(self) -> jax.Array:
        """Returns which tokens are real, and not the last of their prompt."""
        return self.is_real & (jnp.arange(1, self.tokens.shape[1] + 1)[None] < self.ends)

    def completed(
        self, tokens: jax.Array, log_probs: jax.Array, counts: jax.Array, *, pad_id: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Moves the first `counts` of each row's `[batch, steps]` samples to after its prompt."""
        steps = tokens.shape[1]
        step = jnp.arange(self.tokens.shape[1] + steps)[None] - self.ends
        tokens, log_probs = (
            jnp.take_along_axis(each, step.clip(0, steps - 1), axis=1)
            for each in (tokens, log_probs)
        )
        mask = (step >= 0) & (step < counts[:, None])
        prompts = jnp.where(self.is_real, self.tokens, pad_id)
        prompts = jnp.pad(prompts, ((0, 0), (0, steps)), constant_values=pad_id)
        log_probs = jnp.where(self.is_refused[:, None], jnp.nan, log_probs)
        return jnp.where(mask, tokens, prompts), mask, jnp.where(mask, log_probs, 0)

    def routed(self, of_prompts: jax.Array, of_steps: jax.Array) -> jax.Array:
        """Lines the experts up with the completed tokens. A first step fed the prompt's last."""
        steps = of_steps.shape[1]
        step = jnp.arange(self.tokens.shape[1] + steps)[None] - self.ends + 1
        fed = jnp.take_along_axis(of_steps, step.clip(0, steps - 1)[..., None, None], axis=1)
        earlier = jnp.pad(of_prompts, ((0, 0), (0, steps), (0, 0), (0, 0)), constant_values=-1)
        return jnp.where(((step >= 0) & (step < steps))[..., None, None], fed, earlier)


@functools.partial(jax.jit, static_argnames="vocab_size")  # One dispatch, and not twenty.
def _as_rows(
    tokens: jax.Array, segment_ids: jax.Array | None, pad_id: jax.Array | None, vocab_size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the fields of `Prompts`."""
    tokens = as_rows(tokens.astype(int), tokens.ndim - 1)
    segments = jnp.ones_like(tokens) if segment_ids is None else segment_ids.reshape(tokens.shape)
    if segment_ids is None and pad_id is not None:
        segments = jnp.where((tokens == pad_id) & (pad_id >= 0), 0, segments)
    is_real = segments != 0
    is_wrong = other_sequences(segments) | ~inputs.known_tokens(tokens, vocab_size, ~is_real)
    runs = is_real[:, 0] + (is_real[:, 1:] & ~is_real[:, :-1]).sum(1)
    # A pad id is skipped wherever it lies, as in transformers. A gap in a mask would be read again
    # by the trainer, as the end of a sequence.
    is_broken = runs == 0 if segment_ids is None else runs != 1
    return tokens.astype(jnp.int32), is_real, is_broken | (is_wrong & is_real).any(1)
