"""A draw in plain JAX: the token whose logit, plus Gumbel noise, is largest.

The noise is a hash of the row's seed and the token's id. So it is the same in every implementation
and however the vocabulary is split, and a small change to the logits seldom changes the draw.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.hashing import mix
from fusedjax.ops.sampling.settings import Numbers, Settings

# The largest float32 below 1. At 1 the noise would be -inf, and tie with that of a banned token.
MOST_UNIFORM = 1 - 2.0**-24


class Summary(NamedTuple):
    """What parts of the vocabulary tell of each row, each `[rows, parts]`.

    Attributes:
        peak: The largest logit.
        total: The sum of the probabilities, relative to that of `peak`.
        lead: The largest noisy logit of the tokens that may be drawn.
        token: The id that has it.
        logit: That token's logit.
    """

    peak: jax.Array
    total: jax.Array
    lead: jax.Array
    token: jax.Array
    logit: jax.Array

    def joined(self, sharpness: jax.Array) -> Self:
        """Returns the summary of all the parts as one. A tie goes to the first."""
        peak, winner = self.peak.max(1, keepdims=True), self.lead.argmax(1, keepdims=True)
        shares = jnp.exp((self.peak - jnp.where(peak == -jnp.inf, 0, peak)) * sharpness)
        drawn = (jnp.take_along_axis(each, winner, axis=1) for each in self[2:])
        return type(self)(peak, (self.total * shares).sum(1, keepdims=True), *drawn)


def summarize(
    logits: jax.Array, ids: jax.Array, seeds: jax.Array, numbers: Numbers, is_allowed: jax.Array
) -> Summary:
    """Returns the summary of `[rows, columns]` logits, whose columns have these `ids`."""
    leads = _noisy(jnp.where(is_allowed[None], logits, -jnp.inf), ids, seeds, numbers)
    tokens = jnp.broadcast_to(ids, logits.shape)
    return Summary(logits, jnp.ones_like(logits), leads, tokens, logits).joined(numbers.sharpness)


def filtered_draw(logits: jax.Array, seeds: jax.Array, settings: Settings) -> jax.Array:
    """Returns a token for each row of whole logits. One that ties with a kept token is kept."""
    numbers, peak = settings.numbers(), logits.max(1, keepdims=True)
    ranks = _ordered(logits)
    is_kept = logits > -jnp.inf
    if (count := settings.top_k) is not None:
        is_kept &= ranks >= _cutoff(ranks, lambda at: (ranks >= at).sum(1, keepdims=True) >= count)
    if settings.top_p is not None:
        weights = jnp.where(is_kept, jnp.exp((logits - peak) * numbers.sharpness), 0)
        # What is dropped is summed, not what is kept, so that `top_p=1` drops nothing.
        most = numbers.dropped_share * weights.sum(1, keepdims=True)
        cutoff = _cutoff(ranks, lambda at: (weights * (ranks < at)).sum(1, keepdims=True) <= most)
        is_kept &= (ranks >= cutoff) | (logits == peak)
    is_kept &= logits - peak >= numbers.least_gap
    ids = jnp.arange(logits.shape[1], dtype=jnp.int32)
    leads = _noisy(jnp.where(is_kept, logits, -jnp.inf), ids, seeds, numbers)
    return leads.argmax(1).astype(jnp.int32)


def _noisy(logits: jax.Array, ids: jax.Array, seeds: jax.Array, numbers: Numbers) -> jax.Array:
    bits = mix(mix(ids.astype(jnp.uint32)[None] ^ seeds[:, :1]) + seeds[:, 1:])
    # Rare tokens win by a uniform number near 0, where float32 keeps all 32 bits.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, MOST_UNIFORM)
    gumbel = -jnp.log(-jnp.log1p(-uniform))
    return logits * numbers.logit_weight + gumbel * numbers.noise_weight


def _ordered(logits: jax.Array) -> jax.Array:
    """Returns unsigned integers that are in the order of the logits."""
    # -0 has other bits than 0.
    values = jnp.where(logits == 0, 0, logits).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(values, jnp.uint32)
    return jnp.where(values < 0, ~bits, bits | jnp.uint32(1 << 31))


def _cutoff(ranks: jax.Array, is_low_enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Returns each row's highest rank that passes the test, a bit at a time and with no sort."""

    def try_bit(cutoff: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(is_low_enough(cutoff | bit), cutoff | bit, cutoff), None

    bits = jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32)
    return jax.lax.scan(try_bit, jnp.zeros_like(ranks[:, :1]), bits, reverse=True)[0]
