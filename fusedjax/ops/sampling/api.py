"""Draws from one device's rows and columns of a head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import varying
from fusedjax._base.rows import put
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.sampling import xla
from fusedjax.ops.sampling.settings import Settings
from fusedjax.ops.sampling.xla import Summary

# More rows than this many logits hold are taken in chunks.
MOST_LOGITS = 2**26


@functools.partial(jax.jit, static_argnums=0)
def draw(
    choice: Choice,
    rows: jax.Array,
    projection: Projection,
    seeds: jax.Array,
    history: jax.Array | None,
    settings: Settings,
) -> tuple[jax.Array, jax.Array]:
    """Returns a token for each row, and its log-probability.

    Args:
        choice: The implementation.
        rows: `[rows, features]`.
        projection: The head, without a temperature.
        seeds: Two random uint32 for each row.
        history: The ids that each row's penalty applies to, `[rows, count]`.
        settings: The other options.
    """
    projection = projection.prepared(rows.dtype, alignment=1)
    count = len(rows)
    if not count:
        return jnp.zeros(0, jnp.int32), jnp.zeros(0, settings.temperature.dtype)
    chunks = -(-count * projection.vocab.size // MOST_LOGITS)
    size = -(-count // chunks)

    def split(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, chunks * size - count), (0, 0))).reshape(chunks, size, -1)

    def of_chunk(arrays: Any) -> tuple[jax.Array, jax.Array]:
        return choice.run(_draw, projection, settings, *arrays)

    if chunks == 1:
        return of_chunk((rows, seeds, history))
    tokens, log_probs = jax.lax.map(of_chunk, jax.tree.map(split, (rows, seeds, history)))
    return tokens.ravel()[:count], log_probs.ravel()[:count]


def _draw(
    gpu: Gpu | None,
    projection: Projection,
    settings: Settings,
    rows: jax.Array,
    seeds: jax.Array,
    history: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    vocab, sharpness = projection.vocab, settings.numbers().sharpness
    is_filtered = settings.needs_logits
    if gpu is None:
        summary, logits = _summarize(rows, projection, seeds, settings)
    else:
        from fusedjax.ops.sampling import kernel

        summary, logits = kernel.summarize(gpu, rows, projection, seeds, settings)
    summary = Summary._make(map(vocab.gather, summary)).joined(sharpness)
    token, logit = summary.token, summary.logit
    if is_filtered:
        logits = vocab.gather(logits)[:, : vocab.size]
        changed = logits if history is None else _penalized(logits, history, settings.penalty)
        if gpu is None:
            token = xla.filtered_draw(changed, seeds, settings)[:, None]
        else:
            from fusedjax.ops.sampling import kernel_filters

            token = kernel_filters.filtered_draw(gpu, changed, seeds, settings)[:, None]
        logit = jnp.take_along_axis(logits, token, axis=1, mode="clip")
        if history is not None:
            logit = jnp.where((history < vocab.size).all(1, keepdims=True), logit, jnp.nan)
    else:
        logit = jnp.where(summary.lead > -jnp.inf, logit, jnp.nan)
    log_probs = (logit - summary.peak) * sharpness - jnp.log(summary.total)
    # A row with NaN among its logits, or with none to draw, still gives an id that can be fed back.
    log_probs = jnp.where(settings.is_valid() & (logit > -jnp.inf), log_probs, jnp.nan)
    results = token[:, 0].clip(0, vocab.size - 1), log_probs[:, 0]
    axes = varying.axes_of((projection, settings, rows, seeds, history)) - set(vocab.axes)
    return varying.along(axes, results)


def _summarize(
    rows: jax.Array, projection: Projection, seeds: jax.Array, settings: Settings
) -> tuple[Summary, jax.Array]:
    """Also returns the logits, with -inf for the tokens that may not be drawn."""
    vocab = projection.vocab
    logits = vocab.fill_padding(projection.transform.logits(projection.scores(rows)), -jnp.inf)
    ids = vocab.start() + jnp.arange(vocab.width, dtype=jnp.int32)
    is_allowed = jnp.ones(vocab.width, bool)
    if settings.is_allowed is not None:
        is_allowed = settings.is_allowed.at[ids].get(mode="clip") != 0
    summary = xla.summarize(logits, ids, seeds, settings.numbers(), is_allowed)
    return summary, jnp.where(is_allowed[None], logits, -jnp.inf)


def _penalized(logits: jax.Array, history: jax.Array, penalty: Any) -> jax.Array:
    """A token that came several times is changed once. A negative id is no token."""

    def of_row(logits: jax.Array, ids: jax.Array) -> jax.Array:
        seen = logits.at[ids].get(mode="clip")
        changed = jnp.where(seen < 0, seen * penalty, seen / penalty)
        return put(logits, ids, changed)

    return jax.vmap(of_row)(logits, history)
