"""Both models' probabilities of a stored teacher's K tokens, and of all the others as one."""

import math

import jax
import jax.numpy as jnp

from fusedjax.ops.log_probs.softmax import LOG_FLOOR, Normalizer
from fusedjax.ops.log_probs.vocabulary import Vocabulary

# Stored probabilities cannot show a remainder below float32's epsilon, and their rounding can fake
# one of many times that.
_LEAST_REMAINDER, _ROUNDED_REMAINDER = 2.0**-23, 1e-5


def buckets(
    logits: jax.Array,
    log_probs: jax.Array,
    indices: jax.Array,
    tail: jax.Array | None,
    vocab: Vocabulary,
) -> tuple[jax.Array, jax.Array]:
    """Returns the student's and the teacher's log-probabilities of the K + 1 buckets."""
    is_listed = (indices >= 0) & (indices < vocab.size)
    listed = jnp.take_along_axis(logits, _columns(indices, vocab), 1, mode="fill", fill_value=0)
    listed = jnp.where(is_listed, vocab.sum(listed), -jnp.inf)
    maximum, log_total = unlisted_logsumexp(logits, indices, vocab)
    # Shifted before the two parts are added, so that large logits lose no digits.
    shift = jax.lax.stop_gradient(jnp.maximum(listed.max(axis=1), maximum))
    rest = ((maximum - shift) + log_total)[:, None]
    own = jnp.concatenate([listed - shift[:, None], rest], axis=1)

    given = jnp.where(indices >= 0, log_probs, -jnp.inf)
    target_rest = _teacher_tail(given, tail, maximum[:, None] == -jnp.inf, logits.dtype)
    # If the whole of the student's vocabulary is listed, the teacher's tail is padding.
    is_padding = is_listed.sum(axis=1, keepdims=True) == vocab.size
    is_kept = jnp.concatenate([is_listed, ~is_padding], axis=1)
    target = jnp.concatenate([given.astype(logits.dtype), target_rest], axis=1)
    return jax.nn.log_softmax(own), jax.nn.log_softmax(jnp.where(is_kept, target, -jnp.inf))


def unlisted_logsumexp(logits: jax.Array, indices: jax.Array, vocab: Vocabulary) -> Normalizer:
    """Reduces the columns that `indices` leave out. If all are banned, the maximum is `-inf`.

    They are summed themselves, since 1 less the listed probabilities would cancel.
    """
    rows = jnp.arange(len(logits))[:, None]
    is_other = jnp.ones(logits.shape, bool).at[rows, _columns(indices, vocab)]
    others = jnp.where(is_other.set(False, mode="drop"), logits, -jnp.inf)
    maximum = vocab.max(others.max(axis=1))
    is_empty = maximum == -jnp.inf
    total = vocab.sum(jnp.exp(others - jnp.where(is_empty, 0, maximum)[:, None]).sum(axis=1))
    return Normalizer(maximum, jnp.log(jnp.where(is_empty, 1, total)))


def _columns(indices: jax.Array, vocab: Vocabulary) -> jax.Array:
    """Returns the ids' columns on this shard, and one past them all for any other entry."""
    return vocab.columns(jnp.where((indices >= 0) & (indices < vocab.size), indices, vocab.size))


def _teacher_tail(
    given: jax.Array, tail: jax.Array | None, student_has_none: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """Returns the log-probability, `[rows, 1]`, that the `given` ones leave over."""
    coarseness, given = float(jnp.finfo(given.dtype).eps), given.astype(dtype)
    is_top = jnp.arange(given.shape[1])[None] == given.argmax(axis=1, keepdims=True)
    below_top = -jnp.expm1(given.max(axis=1, keepdims=True))
    remainder = below_top - jnp.where(is_top, 0, jnp.exp(given)).sum(axis=1, keepdims=True)
    # A top log-probability this near 0 was never rounded against 1, so it shows a finer remainder.
    is_sharp = (below_top > 0) & (below_top < _LEAST_REMAINDER / 4)
    log_least = jnp.log(jnp.where(is_sharp, below_top, 1)) + math.log(_LEAST_REMAINDER)
    inferred = jnp.maximum(jnp.log(jnp.maximum(remainder, 0)), log_least)
    inferred = jnp.where(student_has_none & (remainder < _ROUNDED_REMAINDER), -jnp.inf, inferred)
    if tail is None:
        return inferred
    # Entries that were cut off or marked absent afterwards belong to the tail too.
    entropy = -(jnp.exp(given) * jnp.maximum(given, LOG_FLOOR)).sum(axis=1, keepdims=True)
    rounding, tail = _ROUNDED_REMAINDER * below_top + coarseness * entropy, tail.astype(dtype)
    is_stale = remainder - jnp.exp(tail) > rounding + jnp.where(is_sharp, 0, _LEAST_REMAINDER)
    return jnp.where(is_stale, inferred, tail)
