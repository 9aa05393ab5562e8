"""Draws one token for each row from its logits."""

import jax
import jax.numpy as jnp


def sample(
    logits: jax.Array,
    key: jax.Array,
    temperature: jax.Array,
    top_k: int | None,
    top_p: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns a token for each row of `[batch, vocab]` logits, and its log-probability.

    That is of the whole softmax at `temperature`, or at 1 if `temperature` is 0. A trainer can
    compute it again, which it could not if `top_k` and `top_p` had a part in it.
    """
    is_greedy = temperature == 0
    # Centred first, so that no temperature is small enough to overflow.
    centred = logits - logits.max(-1, keepdims=True)
    log_probs = jax.nn.log_softmax(centred / jnp.where(is_greedy, 1, temperature))

    candidates, ids = log_probs, None
    if top_k is not None and top_k < logits.shape[-1]:
        candidates, ids = jax.lax.top_k(log_probs, top_k)
    if top_p is not None:
        candidates = jnp.where(_nucleus(candidates, top_p), candidates, -jnp.inf)
    drawn = jax.random.categorical(key, candidates)
    tokens = drawn if ids is None else _pick(ids, drawn)
    tokens = jnp.where(is_greedy, logits.argmax(-1), tokens).astype(jnp.int32)

    # Traced settings could not be checked.
    is_valid = (temperature >= 0) & (temperature < jnp.inf)
    if top_p is not None:
        is_valid &= (top_p > 0) & (top_p <= 1)
    return tokens, jnp.where(is_valid, _pick(log_probs, tokens), jnp.nan)


def _nucleus(logits: jax.Array, top_p: jax.Array) -> jax.Array:
    """Marks the fewest tokens that hold `top_p` of the probability, and any that tie with them.

    Positive floats are ordered as their bits are, so 30 sums find the smallest probability to
    keep, a bit at a time, and the vocabulary is never sorted.
    """
    probabilities = jax.nn.softmax(logits).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)
    largest = bits.max(-1, keepdims=True)

    def try_bit(cutoff: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        higher = cutoff | bit
        # What is dropped is summed, not what is kept, so that `top_p=1` drops nothing.
        dropped = jnp.where(bits < higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where((dropped <= 1 - top_p) & (higher <= largest), higher, cutoff), None

    # Bit 31 is the sign, and bit 30 is set only from 2.0 up.
    powers = 1 << jnp.arange(30, dtype=jnp.int32)
    return bits >= jax.lax.scan(try_bit, jnp.zeros_like(largest), powers, reverse=True)[0]


def _pick(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, columns[:, None], axis=1)[:, 0]
