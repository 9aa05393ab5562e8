"""The `reduction` and `denominator` arguments of a loss."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from fusedjax._core import checks
from fusedjax._core.checks import Scalar

Reduction = Literal["mean", "sum", "none"]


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
    total: jax.Array, weights: jax.Array, reduction: Reduction, denominator: Scalar | None
) -> jax.Array:
    """Turns the weighted sum of the tokens' losses into their sum or mean."""
    if reduction == "sum":
        return total
    divisor = weights.sum() if denominator is None else jnp.asarray(denominator, total.dtype)
    is_empty = divisor == 0
    return jnp.where(is_empty, 0, total / jnp.where(is_empty, 1, divisor))
