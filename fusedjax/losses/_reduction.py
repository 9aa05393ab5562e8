"""The `reduction` and `denominator` arguments of a loss."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax._base.shard import Shard

Reduction = Literal["mean", "sum", "none"]
Metrics = dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counts:
    """A whole batch's divisors, to pass as each micro-batch's `denominator`.

    It is a pytree, so `jax.lax.psum` adds it up over shards.

    Attributes:
        divisor: What divides the objective's main term.
        tokens: What divides an added mean over tokens: an entropy bonus or a likelihood term.
    """

    divisor: jax.Array
    tokens: jax.Array


def check(reduction: Reduction, denominator: Any) -> Scalar | None:
    """Checks the two arguments together, and returns the denominator."""
    checks.one_of("reduction", reduction, ("mean", "sum", "none"))
    if denominator is None:
        return None
    if reduction != "mean":
        raise ValueError(
            '`denominator` replaces the divisor of a mean, so it needs reduction="mean". '
            f"Received reduction={reduction!r}. Leave one of them out."
        )
    return checks.scalar("denominator", denominator, 0.0)


def finish(
    shard: Shard,
    losses: jax.Array,
    weights: jax.Array,
    reduction: Reduction,
    denominator: Scalar | None,
) -> jax.Array:
    """Returns the sum or mean over all shards of weighted losses, which may be summed already."""
    total = shard.sum(losses)
    if reduction == "sum":
        return total
    return divide(total, shard.sum(weights) if denominator is None else denominator)


def divide(total: jax.Array, divisor: Scalar) -> jax.Array:
    """Returns the quotient, or 0 if the divisor is."""
    divisor = jnp.asarray(divisor, total.dtype)
    is_empty = divisor == 0
    return jnp.where(is_empty, 0, total / jnp.where(is_empty, 1, divisor))


def divisors(own: Counts, reduction: Reduction, denominator: Any) -> tuple[Scalar, jax.Array]:
    """Checks the arguments of a loss that adds a mean over tokens to its main term.

    Args:
        own: This call's counts.
        reduction: As the caller gave it.
        denominator: `None`, a number, or a whole batch's `Counts`.

    Returns:
        The main term's divisor, and what to multiply the mean over this call's tokens by so that
        it can be added before that division.
    """
    if not isinstance(denominator, Counts):
        number = check(reduction, denominator)
        return 1.0 if reduction == "sum" else own.divisor if number is None else number, own.divisor
    check(reduction, denominator.divisor)
    divisor = jnp.asarray(denominator.divisor, own.divisor.dtype)
    return divisor, divide(own.tokens * divisor, denominator.tokens)


def scheduled(weight: jax.Array, values: jax.Array) -> jax.Array:
    """Returns `weight * values`. A schedule that reaches 0 turns even an infinite term off."""
    return weight * jnp.where((weight == 0) & jnp.isinf(values), 0, values)
