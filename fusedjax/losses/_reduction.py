"""The `reduction` and `denominator` arguments of a loss."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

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


class Reducer(NamedTuple):
    """The two arguments. `denominator` is `None`, a number, or a whole batch's `Counts`."""

    reduction: Reduction = "mean"
    denominator: Any = None

    def checked(self) -> Self:
        """Checks the two together, for a loss that takes no `Counts`."""
        checks.one_of("reduction", self.reduction, ("mean", "sum", "none"))
        if self.denominator is None:
            return self
        if self.reduction != "mean":
            raise ValueError(
                '`denominator` replaces the divisor of a mean, so it needs reduction="mean". '
                f"Received reduction={self.reduction!r}. Leave one of them out."
            )
        return self._replace(denominator=checks.scalar("denominator", self.denominator, 0.0))

    def finish(self, shard: Shard, losses: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns the sum or mean over all shards of weighted losses, or of their sums."""
        total = shard.sum(losses)
        if self.reduction == "sum":
            return total
        return divide(total, shard.sum(weights) if self.denominator is None else self.denominator)

    def divisors(self, own: Counts) -> tuple[Scalar, jax.Array]:
        """Checks the arguments of a loss that adds a mean over tokens to its main term.

        Returns:
            The main term's divisor, and what to multiply the mean over the call's `own` tokens by
            so that it can be added before that division.
        """
        reduction, whole = self
        if not isinstance(whole, Counts):
            number = self.checked().denominator
            divisor = own.divisor if number is None else number
            return 1.0 if reduction == "sum" else divisor, own.divisor
        Reducer(reduction, whole.divisor).checked()
        divisor = jnp.asarray(whole.divisor, own.divisor.dtype)
        return divisor, divide(own.tokens * divisor, whole.tokens)


def divide(total: jax.Array, divisor: Scalar) -> jax.Array:
    """Returns the quotient, or 0 if the divisor is."""
    divisor = jnp.asarray(divisor, total.dtype)
    is_empty = divisor == 0
    return jnp.where(is_empty, 0, total / jnp.where(is_empty, 1, divisor))


def scheduled(weight: jax.Array, values: jax.Array) -> jax.Array:
    """Returns `weight * values`. A schedule that reaches 0 turns even an infinite term off."""
    return weight * jnp.where((weight == 0) & jnp.isinf(values), 0, values)
