"""One AdamW step of one array. It is all elementwise, so XLA makes one kernel of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax.optim import _moments, _noise
from fusedjax.optim._rounding import round_to


class Average(NamedTuple):
    """The numbers of one moment's moving average, in one step.

    Attributes:
        kept: The weight of the old average, which is `b1` or `b2`.
        added: The weight of the new term.
        correction: What takes out the bias of having started from 0.
        last_correction: The same, a step earlier.
    """

    kept: Scalar
    added: Scalar
    correction: jax.Array
    last_correction: jax.Array

    @classmethod
    def at(cls, count: jax.Array, kept: Scalar) -> "Average":
        added = 1 - kept

        def correction(count: jax.Array) -> jax.Array:
            # `1 - kept**count` would cancel, and keep only four of float32's digits.
            return -1 / jnp.expm1(jnp.maximum(count, 1) * jnp.log1p(-added))

        return cls(kept, added, correction(count), correction(count - 1))


class Step(NamedTuple):
    """What all the arrays share in one step. `number` starts from 1."""

    number: jax.Array
    learning_rate: Scalar
    eps: Scalar
    first: Average
    second: Average


@jax.jit  # A model's layers repeat a few shapes, and each is traced once.
def update(
    weight: jax.Array,
    gradient: jax.Array,
    stored: _moments.Stored,
    step: Step,
    weight_decay: Scalar,
    seed: jax.Array,
) -> tuple[jax.Array, _moments.Stored]:
    """Returns what to add to `weight`, in its dtype, and the new moments."""
    dtype = wide_dtype(weight.dtype)
    step, weight_decay = jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        (step, weight_decay),
    )
    # Constants would be compiled in, and then no two arrays could share a kernel.
    seed = jax.lax.optimization_barrier(seed)
    old, gradient = weight.astype(dtype), gradient.astype(dtype)
    noise = _noise.draw(weight, step.number, seed)

    first, second = _moments.load(stored, step.second.last_correction.astype(jnp.float32))
    first = step.first.kept * first + step.first.added * gradient
    second = step.second.kept * second + step.second.added * gradient * gradient
    correction = step.second.correction
    stored = _moments.store(stored, first, second, correction.astype(jnp.float32), noise)

    direction = first * step.first.correction / (jnp.sqrt(second * correction) + step.eps)
    change = -step.learning_rate * (direction + weight_decay * old)
    if weight.dtype != dtype:
        # The way to a value that the weight can hold, so `apply_updates` has nothing left to round.
        change = round_to(weight.dtype, old + change, noise.weight) - old
    return change.astype(weight.dtype), stored
