"""Which tokens count, and their layout as the rows of a matrix."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from fusedjax._base import checks
from fusedjax._base.varying import Tree

UNCOUNTED = -1


def mask(where: Any, shape: tuple[int, ...]) -> jax.Array:
    """Returns a `where` argument as booleans of `shape`."""
    if where is None:
        return jnp.ones(shape, bool)
    return checks.per_token("where", where, shape) != 0


def keep(counted: jax.Array, tree: Tree) -> Tree:
    """Zeroes the rows of each array in `tree` that do not count, NaN included."""

    def zeroed(values: jax.Array) -> jax.Array:
        rows = counted.reshape(counted.shape + (1,) * (values.ndim - counted.ndim))
        return jnp.where(rows, values, jnp.zeros((), values.dtype))

    return jax.tree.map(zeroed, tree)


def as_rows(array: jax.Array, batch_axes: int) -> jax.Array:
    """Returns `array` with one batch axis."""
    return array.reshape(math.prod(array.shape[:batch_axes]), *array.shape[batch_axes:])


@dataclasses.dataclass(frozen=True)
class TokenLayout:
    """Maps leading axes to one axis of rows and back.

    An empty batch becomes one row that does not count, so no loop or kernel sees an empty array.
    """

    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, array: jax.Array) -> Self:
        """Returns the layout of an array whose last axis is not a token axis."""
        if array.ndim == 0:
            raise ValueError(f"`{name}` must have at least one axis. Received a scalar.")
        return cls(array.shape[:-1])

    def flatten(self, array: jax.Array, fill: int = 0) -> jax.Array:
        """Turns `[*shape, ...]` into `[rows, ...]`."""
        rows, rest = math.prod(self.shape), array.shape[len(self.shape) :]
        flat = array.reshape(rows, *rest)
        return flat if rows else jnp.concatenate([flat, jnp.full((1, *rest), fill, array.dtype)])

    def unflatten(self, values: jax.Array) -> jax.Array:
        """Turns `[rows, ...]` into `[*shape, ...]`."""
        return values[: math.prod(self.shape)].reshape(self.shape + values.shape[1:])

    def labels(self, labels: Any, where: Any, vocab_size: int) -> jax.Array:
        """Returns flat int32 labels: `UNCOUNTED`, a token, or `vocab_size` for any id past it."""
        labels = checks.integer_array("labels", labels)
        if labels.shape != self.shape:
            raise ValueError(
                f"`labels` must have one id for each token, shape {self.shape}. Received shape "
                f"{labels.shape}. For next-token labels of the same length as the inputs, "
                "use `shift_labels(tokens)`."
            )
        counted = mask(where, self.shape) & (labels >= 0)
        labels = jnp.minimum(checks.token_ids(labels), vocab_size)
        return self.flatten(jnp.where(counted, labels, UNCOUNTED), UNCOUNTED)
