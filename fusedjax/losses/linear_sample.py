"""Draws the next token straight from the hidden states."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, derivatives
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import as_rows
from fusedjax._runtime.implementation import Implementation, choose
from fusedjax.losses._sharding import HeadCall, on_head
from fusedjax.losses.head import Head
from fusedjax.ops.sampling.api import draw
from fusedjax.ops.sampling.settings import Settings, checked_key


def linear_sample(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    key: jax.Array | None,
    *,
    temperature: Scalar = 1.0,
    top_k: int | None = None,
    top_p: Scalar | None = None,
    min_p: Scalar | None = None,
    repetition_penalty: Scalar | None = None,
    previous_tokens: ArrayLike | None = None,
    suppress_tokens: Sequence[int] | ArrayLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Draws a token for each hidden state. The kernel stores the logits only for a filter.

    The penalty, the temperature, `top_k`, `top_p` and `min_p` apply in that order, as in
    transformers. A token that ties with one that a filter keeps is kept too.

    Args:
        hidden: Final hidden states, `[..., features]`.
        head: A `Head`, or its `[features, vocab]` weights.
        key: A JAX random key, or one for each row, `[...]`. It may be `None` at a temperature of 0.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Draw from only this many of the likeliest tokens. `None`, 0 and -1 mean all.
        top_p: Then from only the fewest that hold this share of the probability.
        min_p: Then from only those that are at least this many times as likely as the likeliest.
        repetition_penalty: Divides the positive logits of `previous_tokens`, and multiplies the
            negative ones.
        previous_tokens: The ids to penalise in each row, `[..., count]`. Negative ones are skipped.
        suppress_tokens: Ids that are never drawn.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the fastest that can run. Both draw the
            same tokens from the same key, but for rounding.

    Returns:
        The int32 tokens and their log-probabilities, each `[...]`. These are of the whole softmax
        at `temperature` (at 1, if that is 0), whatever the other options. They have no gradient:
        `linear_log_probs` gives the same numbers with one.

    Examples:
        >>> hidden, weights = jnp.ones((1, 1)), jnp.log(jnp.array([[0.5, 0.25, 0.25]]))
        >>> token, log_prob = linear_sample(hidden, weights, jax.random.key(0), top_p=0.4)
        >>> int(token[0]), round(float(jnp.exp(log_prob[0])), 3)
        (0, 0.5)
    """
    call = HeadCall.of(hidden, head, None, implementation)
    vocab_size = call.vocab_size(axes)
    settings = Settings.checked(
        vocab_size,
        wide_dtype(jnp.result_type(call.hidden, call.head.kernel)),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        suppress_tokens=suppress_tokens,
    )
    shape = call.hidden.shape[:-1]
    history = _checked_history(previous_tokens, repetition_penalty is not None, shape, vocab_size)
    seeds = seeds_of(checked_key(key, temperature, shape), shape)
    call, settings = jax.tree.map(_without_gradient, (call, settings))
    return sample(call, seeds, history, settings, axes)


def seeds_of(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns two random numbers for each row, from one key or from a key for each."""
    if not key.ndim:
        return jax.random.bits(key, (*shape, 2), jnp.uint32)
    return jax.vmap(lambda each: seeds_of(each, shape[1:]))(key)


def sample(
    call: HeadCall,
    seeds: jax.Array,
    history: jax.Array | None,
    settings: Settings,
    axes: Axes | None = None,
) -> tuple[jax.Array, jax.Array]:
    """As `linear_sample`, for a caller that has checked its options once for many steps."""
    return on_head(_of_hidden, axes, call, {"seeds": seeds, "history": history}, settings=settings)


def _of_hidden(
    _: Shard, call: HeadCall, seeds: jax.Array, history: jax.Array | None, settings: Settings
) -> tuple[jax.Array, jax.Array]:
    layout, rows, projection = call.inputs()
    per_row = jax.tree.map(lambda each: as_rows(each, len(layout.shape)), (seeds, history))
    results = draw(choose(call.implementation, rows.dtype), rows, projection, *per_row, settings)
    return results[0].reshape(layout.shape), results[1].reshape(layout.shape)


def _without_gradient(array: jax.Array) -> jax.Array:
    what = "The arguments of `linear_sample`"
    return derivatives.refuse_gradient(what, array) if array.dtype in checks.FLOAT_DTYPES else array


def _checked_history(
    tokens: ArrayLike | None, has_penalty: bool, shape: tuple[int, ...], vocab_size: int
) -> jax.Array | None:
    if (tokens is not None) != has_penalty:
        raise ValueError(
            "`repetition_penalty` applies to `previous_tokens`, so they go together. Received only "
            "one. Pass both, or neither."
        )
    if tokens is None:
        return None
    history = checks.token_ids(checks.integer_array("previous_tokens", tokens))
    if not history.ndim or history.shape[:-1] != shape:
        raise ValueError(
            f"`previous_tokens` must be [..., count], with the rows of `hidden`, {shape}. Received "
            f"shape {history.shape}. Pad shorter rows with -1."
        )
    if not isinstance(history, jax.core.Tracer) and (most := history.max(initial=0)) >= vocab_size:
        raise ValueError(
            f"`previous_tokens` must be ids below {vocab_size}. Received {most}. Take them from "
            "the model's own tokenizer."
        )
    return history if history.shape[-1] else None
