"""The columns of the logits that one device holds."""

import dataclasses
from typing import Self, TypeVar

import jax
import jax.numpy as jnp

from fusedjax._base import shard, varying
from fusedjax._base.axes import Names

Tree = TypeVar("Tree")
Other = TypeVar("Other")

# The column of a label that another shard holds. It counts, and no column of any kernel is it.
_ELSEWHERE = 2**30


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """An equal share of a vocabulary. With no `axes` it is the whole, and changes nothing.

    Attributes:
        size: The real tokens of all the shards.
        width: The columns of each. Those of the last shards may be padding.
        axes: The mesh axes that split it.
    """

    size: int
    width: int
    axes: Names = ()

    @classmethod
    def of(cls, columns: int, axes: Names = (), size: int | None = None) -> Self:
        """Returns the first `size` tokens, by default all, of shards of `columns` each."""
        size = size or columns * jax.lax.axis_size(axes)
        return cls(size, columns if axes else size, axes)

    @property
    def shards(self) -> int:
        return jax.lax.axis_size(self.axes)

    def first(self, size: int) -> Self:
        """Returns at most `size` tokens of it."""
        return self.of(self.width, self.axes, min(size, self.size))

    def start(self) -> jax.Array | int:
        """Returns the id of this shard's first column."""
        return jax.lax.axis_index(self.axes) * self.width if self.axes else 0

    def limit(self) -> jax.Array | None:
        """Returns how many of this shard's columns are real, or `None` if all of each shard's are.

        One program serves all the shards, so this cannot be static.
        """
        if self.size == self.width * self.shards:
            return None
        return jnp.clip(self.size - self.start(), 0, self.width).astype(jnp.int32)

    def fill_padding(self, array: jax.Array, value: float, axis: int = 1) -> jax.Array:
        """Puts `value` in the columns that are padding."""
        limit = self.limit()
        if limit is None:
            return array
        columns = jax.lax.broadcasted_iota(jnp.int32, array.shape, axis)
        return jnp.where(columns < limit, array, jnp.asarray(value, array.dtype))

    def owns(self, ids: jax.Array) -> jax.Array:
        """Returns which ids have a column on this shard."""
        return (ids >= self.start()) & (ids < self.start() + self.width) & (ids < self.size)

    def columns(self, ids: jax.Array) -> jax.Array:
        """Returns the ids' columns on this shard: past them all if it has none. Negatives stay."""
        if not self.axes:
            return ids
        return jnp.where(self.owns(ids), ids - self.start(), jnp.where(ids < 0, ids, _ELSEWHERE))

    def sum(self, tree: Tree) -> Tree:
        return shard.psum(tree, self.axes)

    def max(self, array: jax.Array) -> jax.Array:
        """Returns the largest of the shards' arrays, without a gradient."""
        array = varying.along(frozenset(self.axes), jax.lax.stop_gradient(array))
        return jax.lax.pmax(array, self.axes) if self.axes else array

    def gather(self, array: jax.Array) -> jax.Array:
        """Lays the shards' `[rows, few]` arrays side by side."""
        return shard.gather(array, self.axes, axis=1)

    def vary(self, own: Tree, common: Other) -> tuple[Tree, Other]:
        """As `varying.alike`, but only `own` is typed as differing between these shards.

        Each shard forms a part of the gradients of `own`, which JAX then adds up. It forms the
        whole of those of `common`.
        """
        axes = varying.axes_of((own, common)) - set(self.axes)
        return varying.along(axes | set(self.axes), own), varying.along(axes, common)
