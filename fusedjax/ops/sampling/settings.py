"""The options of a draw, checked, and the numbers that both implementations make of them."""

import dataclasses
import numbers
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fusedjax._base import checks
from fusedjax._base.rows import put


class Numbers(NamedTuple):
    """The token with the largest `logit * logit_weight + gumbel * noise_weight` is drawn.

    That is `logit / temperature + gumbel`, scaled so that no temperature overflows it.

    Attributes:
        sharpness: Turns a difference of logits into one of log-probabilities.
        least_gap: How far below the largest logit `min_p` reaches.
        dropped_share: `1 - top_p`.
    """

    logit_weight: jax.Array
    noise_weight: jax.Array
    sharpness: jax.Array
    least_gap: jax.Array
    dropped_share: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """An option that is off is `None`. `is_allowed` has a 1 or a 0 for each token."""

    temperature: jax.Array
    top_p: jax.Array | None
    min_p: jax.Array | None
    penalty: jax.Array | None
    is_allowed: jax.Array | None
    top_k: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(
        cls,
        vocab_size: int,
        dtype: DTypeLike,
        *,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        min_p: Any,
        repetition_penalty: Any,
        suppress_tokens: Any,
        is_allowed: np.ndarray | jax.Array | None = None,
    ) -> Self:
        """Checks a public call's options. `is_allowed` rules out further tokens."""
        if top_p is not None:
            checks.positive("top_p", top_p)  # So that its error does not say "between 0 and 1".
        given = (
            checks.scalar("temperature", temperature, 0.0),
            None if top_p is None else checks.scalar("top_p", top_p, 0.0, 1.0),
            None if min_p is None else checks.scalar("min_p", min_p, 0.0, 1.0),
            None
            if repetition_penalty is None
            else checks.positive("repetition_penalty", repetition_penalty),
        )
        temperature, top_p, min_p, penalty = jax.tree.map(lambda x: jnp.asarray(x, dtype), given)
        allowed = _allowed(suppress_tokens, is_allowed, vocab_size)
        if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(suppress_tokens)):
            ids = jnp.asarray(suppress_tokens)
            temperature = jnp.where(((ids >= 0) & (ids < vocab_size)).all(), temperature, jnp.nan)
        return cls(temperature, top_p, min_p, penalty, allowed, _checked_top_k(top_k, vocab_size))

    @property
    def needs_logits(self) -> bool:
        """Whether a token's fate depends on the logits of the others, or on its row's history."""
        return any(each is not None for each in (self.top_k, self.top_p, self.min_p, self.penalty))

    def is_valid(self) -> jax.Array:
        """Returns whether traced options, which could not be checked, are in range."""
        is_valid = (self.temperature >= 0) & (self.temperature < jnp.inf)
        if self.top_p is not None:
            is_valid &= (self.top_p > 0) & (self.top_p <= 1)
        if self.min_p is not None:
            is_valid &= (self.min_p >= 0) & (self.min_p <= 1)
        if self.penalty is not None:
            is_valid &= (self.penalty > 0) & (self.penalty < jnp.inf)
        return is_valid

    def numbers(self) -> Numbers:
        """Options that are out of range give those of a greedy draw, whose loops always end."""
        temperature = jnp.where(self.is_valid(), self.temperature, 0)
        divisor = jnp.where(temperature == 0, 1, temperature)
        min_p = 0 * temperature if self.min_p is None else jnp.nan_to_num(self.min_p).clip(0, 1)
        return Numbers(
            logit_weight=1 / jnp.maximum(temperature, 1),
            noise_weight=jnp.minimum(temperature, 1),
            sharpness=jnp.minimum(1 / divisor, jnp.finfo(divisor.dtype).max / 2),
            least_gap=divisor * jnp.log(min_p),
            dropped_share=0 * temperature if self.top_p is None else 1 - self.top_p,
        )


def checked_key(key: Any, temperature: Any, shape: tuple[int, ...] = ()) -> jax.Array:
    """Returns one typed key, or an array of them of this shape."""
    if key is None and not isinstance(temperature, jax.core.Tracer) and float(temperature) == 0:
        return jax.random.key(0)
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim and key.shape[:-1] in ((), shape):
        key = jax.random.wrap_key_data(key)
    is_key = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.shape not in ((), shape):
        per_row = f", one for each row, {shape}," if shape else ","
        raise TypeError(
            f"`key` must be one JAX random key{per_row} or None with a `temperature` of 0. "
            f"Received {checks.describe(key)}. Pass `jax.random.key(seed)`, or `rngs()` for an "
            "`nnx.Rngs`."
        )
    return key


def _checked_top_k(top_k: Any, vocab_size: int) -> int | None:
    # transformers writes 0 for "off", and vLLM -1.
    is_int = isinstance(top_k, numbers.Integral) and not isinstance(top_k, bool)
    if top_k is None or (is_int and top_k in (0, -1)):
        return None
    size = checks.size("top_k", top_k, otherwise=", or None, 0 or -1 for all tokens")
    return size if size < vocab_size else None


def _allowed(suppressed: Any, is_allowed: Any, vocab_size: int) -> jax.Array | None:
    if isinstance(is_allowed, jax.core.Tracer):
        own = _allowed(suppressed, None, vocab_size)
        return jnp.where(is_allowed, 1 if own is None else own, 0).astype(jnp.int8)
    if isinstance(suppressed, set | frozenset | range):
        suppressed = sorted(suppressed)
    if suppressed is None or (isinstance(suppressed, list | tuple) and not suppressed):
        return None if is_allowed is None else jnp.asarray(is_allowed, jnp.int8)
    mask = np.ones(vocab_size, np.int8) if is_allowed is None else is_allowed.astype(np.int8)
    # So that Python's numbers are checked under `jit` too.
    with jax.ensure_compile_time_eval():
        ids = checks.integer_array("suppress_tokens", suppressed)
    if ids.ndim > 1:
        raise ValueError(
            f"`suppress_tokens` must be a list of ids. Received shape {ids.shape}. All rows share "
            "the same."
        )
    if isinstance(ids, jax.core.Tracer):
        return put(jnp.asarray(mask), ids, 0)
    known = np.asarray(ids, np.int64).ravel()
    if (strays := known[(known < 0) | (known >= vocab_size)]).size:
        raise ValueError(
            f"`suppress_tokens` must be from 0 to {vocab_size - 1}. Received {strays[0]}. Take "
            "them from the model's own tokenizer."
        )
    mask[known] = 0
    if not mask.any():
        raise ValueError("`suppress_tokens` must leave a token to draw. Received all of them.")
    return jnp.asarray(mask)
