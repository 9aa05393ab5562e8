"""Where the prompts lie in their padded rows, and where their completions go."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._core import checks
from fusedjax.models import inputs
from fusedjax.models.cache import other_sequences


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
        cls, tokens: Any, segment_ids: Any, vocab_size: int
    ) -> tuple[Self, tuple[int, ...]]:
        """Returns the prompts as rows, and the shape that they came in."""
        ids = checks.integer_array("tokens", tokens).astype(int)
        shape = ids.shape
        if not shape or not shape[-1]:
            raise ValueError(
                f"`tokens` must be [..., length], with a length of at least 1. Received shape "
                f"{shape}. To sample with no prompt, pass the tokenizer's start token."
            )
        rows = math.prod(shape[:-1]), shape[-1]
        segments = jnp.ones(shape, bool) if segment_ids is None else segment_ids
        segments = inputs.segment_ids(segments, shape).reshape(rows)
        ids, is_real = ids.reshape(rows), segments != 0
        is_wrong = other_sequences(segments) | ~inputs.known_tokens(ids, vocab_size, ~is_real)

        runs = is_real[:, 0] + (is_real[:, 1:] & ~is_real[:, :-1]).sum(1)
        if not isinstance(runs, jax.core.Tracer) and (runs != 1).any():
            row = np.flatnonzero(runs != 1)[0]
            raise ValueError(
                "`segment_ids` must mark one unbroken prompt in each row. Received "
                f"{'padding within a prompt' if runs[row] else 'only padding'} in row {row}. Pad "
                "on the left or the right, and take the mask from the tokenizer, not from the ids."
            )
        is_refused = (runs != 1) | (is_wrong & is_real).any(1)
        return cls(ids.astype(jnp.int32), is_real, is_refused), shape

    @property
    def ends(self) -> jax.Array:
        """The index after each prompt's last token, `[batch, 1]`."""
        return self.tokens.shape[1] - self.is_real[:, ::-1].argmax(1, keepdims=True)

    def split_last(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the rows without the prompts' last tokens, their mask, and those tokens."""
        is_earlier = self.is_real[:, :-1] & self.is_real[:, 1:]
        last = jnp.take_along_axis(self.tokens, self.ends - 1, axis=1)[:, 0]
        return self.tokens[:, :-1], is_earlier, last

    def completed(
        self, tokens: jax.Array, mask: jax.Array, log_probs: jax.Array, *, pad_id: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Moves each row of `[batch, steps]` samples to just after its prompt."""
        steps = tokens.shape[1]
        step = jnp.arange(self.tokens.shape[1] + steps) - self.ends
        tokens, mask, log_probs = (
            jnp.take_along_axis(each, step.clip(0, steps - 1), axis=1)
            for each in (tokens, mask, log_probs)
        )
        mask &= (step >= 0) & (step < steps)
        prompts = jnp.where(self.is_real, self.tokens, pad_id)
        prompts = jnp.pad(prompts, ((0, 0), (0, steps)), constant_values=pad_id)
        log_probs = jnp.where(self.is_refused[:, None], jnp.nan, log_probs)
        return jnp.where(mask, tokens, prompts), mask, jnp.where(mask, log_probs, 0)
