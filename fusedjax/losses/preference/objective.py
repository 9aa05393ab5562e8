"""A preference objective, and each type's loss for a pair."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.shard import Shard
from fusedjax.losses._exponential import finite_exp
from fusedjax.losses._reduction import Counts
from fusedjax.parallel._tokens import check_varies, on_tokens

# ORPO's odds are infinite at a mean log-probability of 0, which an empty row has.
_MOST_LOG_PROB = -(2.0**-23)


class Pair(NamedTuple):
    """A number for the chosen row, and one for the rejected."""

    chosen: jax.Array
    rejected: jax.Array

    @property
    def margin(self) -> jax.Array:
        return self.chosen - self.rejected


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PreferenceObjective:
    """What `objectives.dpo` and its kin return. Its numbers are the leaves of a pytree."""

    loss_type: str = dataclasses.field(metadata={"static": True})
    has_reference: bool = dataclasses.field(metadata={"static": True})
    beta: Scalar
    label_smoothing: Scalar | None = None
    nll_weight: Scalar | None = None
    gamma: Scalar | None = None
    discopop_tau: Scalar | None = None

    def denominator(self, mask: ArrayLike, *, axes: Axes | None = None) -> Counts:
        """Returns a whole batch's counts, with which its micro-batches add up to its loss.

        Args:
            mask: `[pairs, 2, T]`: the tokens that count, such as `labels >= 0`.
            axes: Inside `shard_map`, what to add the counts up over.
        """
        arrays = {"mask": checks.as_array("mask", mask)}
        check_varies("`denominator`", axes, arrays, "batch", "sequence")
        return on_tokens(_denominator, axes, arrays)


def _denominator(shard: Shard, mask: jax.Array) -> Counts:
    check_pairs("mask", mask.shape)
    return counts(shard, mask != 0, float)


def check_pairs(name: str, shape: tuple[int, ...]) -> None:
    """Checks the token axes of the argument `name`."""
    if len(shape) < 3 or shape[-2] != 2:
        raise ValueError(
            f"`{name}` must hold pairs of rows, [pairs, 2, length], the chosen one first. Received "
            f"token axes {shape}. Join the rows with `jnp.stack([chosen, rejected], axis=1)`, "
            "and keep each pair on one device."
        )


def counts(shard: Shard, mask: jax.Array, dtype: DTypeLike) -> Counts:
    """Returns the number of pairs, and of the chosen rows' counted tokens."""
    pairs = jnp.asarray(math.prod(mask.shape[:-2]) * shard.rows.count, dtype)
    return Counts(pairs, shard.sum(mask[..., 0, :]).astype(dtype))


def rewards(objective: PreferenceObjective, sums: Pair, lengths: Pair) -> Pair:
    """Returns the implicit rewards. `sums` are of the log-probabilities less the reference's."""
    scores = _means(sums, lengths) if objective.loss_type in ("orpo", "simpo") else sums
    return Pair(objective.beta * scores.chosen, objective.beta * scores.rejected)


def pair_losses(objective: PreferenceObjective, sums: Pair, lengths: Pair) -> jax.Array:
    """Returns each pair's loss, without the likelihood term."""
    if objective.loss_type == "ipo":
        return jnp.square(_means(sums, lengths).margin - 0.5 / objective.beta)
    if objective.loss_type == "orpo":
        return -objective.beta * log_sigmoid(Pair(*map(_log_odds, _means(sums, lengths))).margin)
    return _OF_REWARDS[objective.loss_type](rewards(objective, sums, lengths), objective)


def _means(sums: Pair, lengths: Pair) -> Pair:
    return jax.tree.map(lambda total, length: total / jnp.maximum(length, 1), sums, lengths)


def _log_odds(log_prob: jax.Array) -> jax.Array:
    log_prob = jnp.minimum(log_prob, _MOST_LOG_PROB)
    return log_prob - jnp.log(-jnp.expm1(log_prob))


def _mixed(margin: jax.Array, flipped: Scalar | None) -> jax.Array:
    if flipped is None:
        return -log_sigmoid(margin)
    return -(1 - flipped) * log_sigmoid(margin) - flipped * log_sigmoid(-margin)


def _logistic(reward: Pair, objective: PreferenceObjective) -> jax.Array:
    target = 0.0 if objective.gamma is None else objective.gamma
    return _mixed(reward.margin - target, objective.label_smoothing)


def _robust(reward: Pair, objective: PreferenceObjective) -> jax.Array:
    flipped = 0.0 if objective.label_smoothing is None else objective.label_smoothing
    unbiased = flipped * log_sigmoid(-reward.margin) - (1 - flipped) * log_sigmoid(reward.margin)
    return unbiased / (1 - 2 * flipped)


def _exo_pair(reward: Pair, objective: PreferenceObjective) -> jax.Array:
    margin, flipped = reward.margin, jnp.asarray(objective.label_smoothing)
    right = sigmoid(margin) * (log_sigmoid(margin) - jnp.log1p(-flipped))
    return right + sigmoid(-margin) * (log_sigmoid(-margin) - jnp.log(flipped))


def _nca_pair(reward: Pair, _: PreferenceObjective) -> jax.Array:
    both = log_sigmoid(-reward.chosen) + log_sigmoid(-reward.rejected)
    return -log_sigmoid(reward.chosen) - both / 2


def _sppo_hard(reward: Pair, objective: PreferenceObjective) -> jax.Array:
    errors = jnp.square(reward.chosen - 0.5) + jnp.square(reward.rejected + 0.5)
    return errors / jnp.square(objective.beta)


def _discopop(reward: Pair, objective: PreferenceObjective) -> jax.Array:
    gate = reward.margin / jnp.asarray(objective.discopop_tau)
    # One exponential, since `exp(-margin)` overflows just where its gate is 0.
    exponential = finite_exp(log_sigmoid(gate) - reward.margin)
    return exponential - sigmoid(-gate) * log_sigmoid(reward.margin)


_OF_REWARDS: dict[str, Callable[[Pair, PreferenceObjective], jax.Array]] = {
    "sigmoid": _logistic,
    "simpo": _logistic,
    "hinge": lambda reward, _: jax.nn.relu(1 - reward.margin),
    "exo_pair": _exo_pair,
    "nca_pair": _nca_pair,
    "robust": _robust,
    "bco_pair": lambda reward, _: -log_sigmoid(reward.chosen) - log_sigmoid(-reward.rejected),
    "sppo_hard": _sppo_hard,
    "apo_zero": lambda reward, _: sigmoid(-reward.chosen) + sigmoid(reward.rejected),
    "apo_down": lambda reward, _: sigmoid(reward.chosen) + sigmoid(-reward.margin),
    "discopop": _discopop,
}
