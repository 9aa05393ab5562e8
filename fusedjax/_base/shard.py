"""One device's share of a batch of tokens, and the sums and gathers that make it global."""

import dataclasses
import itertools
from typing import Any, Self

import jax

from fusedjax._base import varying
from fusedjax._base.axes import Dims, Names, flat
from fusedjax._base.varying import Tree


def psum(tree: Tree, names: Names) -> Tree:
    """Adds up what the shards along `names` hold."""
    return jax.lax.psum(varying.along(frozenset(names), tree), names) if names else tree


def gather(array: jax.Array, names: Names, axis: int) -> jax.Array:
    """Joins the shards along `names`. Each then has the same, and the gradient is a slice."""
    if not names:
        return array
    array = varying.along(frozenset(names), array)
    return jax.lax.all_gather(array, names, axis=axis, tiled=True, to="invarying")


@dataclasses.dataclass(frozen=True)
class Shard:
    """What a loss must reduce over. The default, for one device, changes nothing.

    Attributes:
        tokens: The mesh axes that split each token axis.
        vocab: Those that split the vocabulary. The same tokens lie all along them.
    """

    tokens: Dims = ()
    vocab: Names = ()

    @property
    def sequence(self) -> Names:
        """The mesh axes that split each row."""
        return self.tokens[-1] if self.tokens else ()

    @property
    def rows(self) -> Self:
        """This shard once its rows are whole."""
        return dataclasses.replace(self, tokens=(*self.tokens[:-1], ()))

    @property
    def count(self) -> int:
        """How many shards the tokens are split into."""
        return jax.lax.axis_size(flat(self.tokens))

    @property
    def splits_rows(self) -> bool:
        """Whether a row spans several devices."""
        return jax.lax.axis_size(self.sequence) > 1

    def sum(self, array: jax.Array) -> jax.Array:
        """Returns the sum of the entries that all the shards hold."""
        return psum(array.sum(), flat(self.tokens))

    def row_sums(self, array: jax.Array) -> jax.Array:
        """Returns the sum of each whole row."""
        return psum(array.sum(axis=-1), self.sequence)

    def gather(self, tree: Tree, larger: "Shard") -> Tree:
        """Turns this shard's per-token arrays into those of a `larger` one."""
        for axis, names in self._splits_beyond(larger):
            tree = jax.tree.map(lambda each, at=(names, axis): gather(each, *at), tree)
        return tree

    def cut(self, tree: Tree, larger: "Shard") -> Tree:
        """Undoes `gather`."""
        for axis, names in self._splits_beyond(larger):
            tree = jax.tree.map(lambda each, at=(names, axis): _own_part(each, *at), tree)
        return tree

    def _splits_beyond(self, larger: "Shard") -> list[tuple[int, Any]]:
        pairs = itertools.zip_longest(self.tokens, larger.tokens, fillvalue=())
        return [(axis, own) for axis, (own, other) in enumerate(pairs) if own and not other]


def _own_part(array: jax.Array, names: Names, axis: int) -> jax.Array:
    size = array.shape[axis] // jax.lax.axis_size(names)
    return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index(names) * size, size, axis)
