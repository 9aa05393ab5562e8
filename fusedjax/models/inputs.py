"""Checks on what a model is called with."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._core import checks


def token_shape(tokens: Any, embeddings: Any, hidden_size: int) -> tuple[int, ...]:
    """Returns `[..., length]`, having checked that the tokens and embeddings agree on it."""
    if tokens is None and embeddings is None:
        raise TypeError("The model needs `tokens` or `embeddings`. Received neither.")
    if tokens is not None:
        shape = checks.integer_array("tokens", tokens).shape
    else:
        shape = checks.float_array("embeddings", embeddings).shape[:-1]
    if not shape:
        raise ValueError(
            "`tokens` must be [..., length], and `embeddings` [..., length, hidden_size]. "
            "Received a single token with no length axis. Add one with `[None]`."
        )
    if embeddings is not None:
        received = checks.float_array("embeddings", embeddings).shape
        if received != (*shape, hidden_size):
            raise ValueError(
                f"`embeddings` must be [..., length, hidden_size], which is "
                f"{(*shape, hidden_size)} here. Received shape {received}."
            )
    return shape


def segment_ids(value: Any, shape: tuple[int, ...]) -> jax.Array:
    """Returns one id for each token. A boolean attention mask counts as ids 0 and 1."""
    ids = checks.segment_array(value)
    if ids.shape != shape:
        raise ValueError(
            f"`segment_ids` must have the tokens' shape, {shape}. Received shape {ids.shape}. "
            "Give each token the id of its sequence, and padding 0."
        )
    return ids


def positions(value: Any, shape: tuple[int, ...]) -> jax.Array:
    """Returns one position for each token. Rows may share theirs."""
    array = checks.integer_array("positions", value)
    if array.shape not in (shape, shape[-1:], (1,) * (len(shape) - 1) + shape[-1:]):
        raise ValueError(
            f"`positions` must have the tokens' shape, {shape}, or {shape[-1:]} for all rows. "
            f"Received shape {array.shape}. Leave it out to count from 0 in each sequence."
        )
    return jnp.broadcast_to(array, shape)


def known_tokens(tokens: jax.Array, vocab_size: int, is_padding: jax.Array | None) -> jax.Array:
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
