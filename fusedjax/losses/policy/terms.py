"""Each policy objective's term for a token.

Every term sees zeros where a token does not count, and `old_log_probs` filled in.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax.losses._exponential import finite_exp
from fusedjax.losses.policy.rollout import Batch, Rollout

Level = Literal["token", "sequence", "sequence_token"]
TermFn = Callable[[jax.Array, Rollout], jax.Array]

# Its exponential is finite in float32, and far past any bound.
_HUGE_LOG_RATIO = 80.0
_VESPO_LOWEST, _VESPO_HIGHEST = math.log(1e-8), 20.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Term:
    """A pytree of an objective's own numbers."""

    level: Level = dataclasses.field(default="token", metadata={"static": True})

    def __call__(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        """Returns each token's term."""
        raise NotImplementedError

    @property
    def spans_sequences(self) -> bool:
        """Whether a token's term depends on the others of its sequence."""
        return self.level != "token"

    def factor(self, sampler_ratio: jax.Array) -> jax.Array:
        """Returns what the sampler's correction multiplies the term by."""
        return sampler_ratio

    def is_clipped(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        """Returns the tokens that `clip_ratio` counts."""
        return jnp.zeros(log_probs.shape, bool)

    def log_ratio(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        """Returns the log of the importance ratio, at this term's level."""
        difference = log_probs - batch.rollout.old_log_probs
        if self.level == "token":
            return difference
        if self.level == "sequence":
            return batch.sequence_mean(difference)
        own = log_probs - stop_gradient(log_probs)
        return batch.sequence_mean(stop_gradient(difference)) + own


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clipped(Term):
    """PPO's pessimistic ratio."""

    epsilon_low: Scalar
    epsilon_high: Scalar
    delta: Scalar | None

    def __call__(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        advantages, log_ratio = batch.rollout.advantages, self.log_ratio(log_probs, batch)
        # The minimum of the two products is the ratio clipped to bounds that the sign chooses.
        high, delta = 1 + self.epsilon_high, jnp.inf if self.delta is None else self.delta
        is_gain = advantages >= 0
        upper = jnp.where(is_gain == (delta < high), delta, high)
        lower = jnp.where(is_gain, 0, 1 - self.epsilon_low)
        ratio = jnp.exp(stop_gradient(log_ratio))
        is_above, is_below = ratio > upper, ratio < lower
        # Selected, since `minimum` would halve the gradient on a bound, and a clipped ratio that
        # overflows would make its zero gradient NaN.
        free = finite_exp(jnp.where(is_above | is_below, 0, log_ratio))
        return -advantages * jnp.where(is_above, upper, jnp.where(is_below, lower, free))

    def is_clipped(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        advantages, ratio = batch.rollout.advantages, jnp.exp(self.log_ratio(log_probs, batch))
        is_high = (ratio > 1 + self.epsilon_high) & (advantages > 0)
        return is_high | (ratio < 1 - self.epsilon_low) & (advantages < 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cispo(Term):
    """REINFORCE, weighted by a capped ratio."""

    max_ratio: Scalar

    def __call__(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        weight = jnp.minimum(jnp.exp(self.log_ratio(log_probs, batch)), self.max_ratio)
        return -stop_gradient(weight) * batch.rollout.advantages * log_probs

    def is_clipped(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        ratio = jnp.exp(self.log_ratio(log_probs, batch))
        return (ratio > self.max_ratio) & (batch.rollout.advantages > 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sapo(Term):
    """A sigmoid in place of the clip."""

    temperature_pos: Scalar
    temperature_neg: Scalar

    def __call__(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        advantages = batch.rollout.advantages
        temperature = jnp.where(advantages > 0, self.temperature_pos, self.temperature_neg)
        excess = jnp.expm1(jnp.minimum(self.log_ratio(log_probs, batch), _HUGE_LOG_RATIO))
        return -advantages * jax.nn.sigmoid(temperature * excess) * 4 / temperature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vespo(Term):
    """REINFORCE, weighted by a gamma-shaped function of the sequence's whole ratio."""

    k_pos: Scalar
    lambda_pos: Scalar
    k_neg: Scalar
    lambda_neg: Scalar

    def __call__(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        advantages = batch.rollout.advantages
        log_weight = self._log_weight(stop_gradient(log_probs), batch)
        power = jnp.where(advantages >= 0, self.k_pos, self.k_neg)
        decay = jnp.where(advantages >= 0, self.lambda_pos, self.lambda_neg)
        phi = finite_exp(power * log_weight - decay * jnp.expm1(log_weight))
        return -stop_gradient(phi) * advantages * log_probs

    @property
    def spans_sequences(self) -> bool:
        return True

    def factor(self, sampler_ratio: jax.Array) -> jax.Array:
        # The ratio's size is in the weight already.
        return (sampler_ratio != 0).astype(sampler_ratio.dtype)

    def _log_weight(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        ratio = batch.rollout.sampler_ratio
        steps = jnp.clip(log_probs - batch.rollout.old_log_probs, -_VESPO_HIGHEST, _VESPO_HIGHEST)
        if ratio is None:
            total = batch.sequence_sum(steps)
        else:
            correction = jnp.clip(jnp.log(ratio), _VESPO_LOWEST, _VESPO_HIGHEST)
            each, once = (0, correction) if batch.is_ratio_per_sequence else (correction, 0)
            total = batch.sequence_sum(jnp.where(ratio == 0, 0, steps + each)) + once
        return jnp.clip(total, _VESPO_LOWEST, _VESPO_HIGHEST)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Own(Term):
    """A user's function of the whole batch."""

    term_fn: TermFn = dataclasses.field(metadata={"static": True})

    def __call__(self, log_probs: jax.Array, batch: Batch) -> jax.Array:
        terms = self.term_fn(log_probs, batch.rollout)
        if getattr(terms, "shape", None) != log_probs.shape:
            raise ValueError(
                f"`term_fn` must return one term for each token, shape {log_probs.shape}. It "
                f"returned {checks.describe(terms)}. Every field of its rollout has that shape."
            )
        return jnp.asarray(terms, log_probs.dtype)
