"""Runs an op that mixes the tokens of each row on each device's part of its arrays."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax

from fusedjax._base import shard, varying
from fusedjax._base.axes import Axes, Dims, Names, among
from fusedjax._base.tokens import as_rows
from fusedjax.parallel._activations import ActivationSplit, Roles
from fusedjax.parallel._placement import Placement


@dataclasses.dataclass(frozen=True)
class RowSplit:
    """The mesh axes that split `[..., length, heads, ...]`. Whatever follows the heads is whole."""

    placement: Placement
    batch: Dims
    sequence: Names
    heads: Names

    @classmethod
    def of(
        cls,
        what: str,
        axes: Axes | None,
        implementation: str | None,
        arrays: list[jax.Array],
        token_axes: int,
    ) -> Self:
        """Reads the split from `axes` and the types. The first of `arrays` has the fewest heads."""
        split = ActivationSplit.of(axes, arrays, Roles(token_axes, heads=token_axes))
        if implementation == "triton":
            split = split.guessed()
        *batch, sequence, heads = split.dims[: token_axes + 1]
        placement = split.placement
        placement.check_reach(what, split.dims)
        if arrays[0].shape[token_axes] % placement.devices(heads):
            heads = among(heads, placement.mesh.manual_axes)
        return cls(placement, tuple(batch), sequence, heads)

    @property
    def tokens(self) -> Dims:
        """The split of `[..., length]`."""
        return (*self.batch, self.sequence)

    def whole_length(self, length: int) -> int:
        """Returns the length of a row, of which a `shard_map` around the call has `length`."""
        mesh = self.placement.mesh
        return length * math.prod(
            mesh.shape[name] for name in among(self.sequence, mesh.manual_axes)
        )

    def run(
        self, function: Callable[..., Any], arguments: list[tuple[Any, Dims]], results: list[Dims]
    ) -> Any:
        """Returns `function(sequence, *arrays)`, given each pytree of arrays and its split.

        `sequence` names the mesh axes of a `shard_map` that splits the rows, if there are any.
        """
        arrays, structure = jax.tree.flatten([array for array, _ in arguments])
        dims = [each for array, each in arguments for _ in jax.tree.leaves(array)]

        def local(*parts: jax.Array) -> Any:
            sequence = among(self.sequence, varying.axes_of(parts))
            return function(sequence, *jax.tree.unflatten(structure, parts))

        is_typed = bool(self.placement.mesh.explicit_axes) and not self.placement.mesh.manual_axes
        if not (is_typed or self.placement.opens(*dims)):
            return local(*arrays)
        return self.placement.map(local, arrays, dims, tuple(map(self.placement.spec, results)))


def whole_rows(layout: Any, sequence: Names, length: int) -> Any:
    """Returns segment ids or trees as `[batch, whole length]`, where a device has `length` tokens.

    A `shard_map` of ours gives them whole, so that no layer has to gather them.
    """

    def whole(array: jax.Array) -> jax.Array:
        rows = as_rows(array, array.ndim - 1)
        return shard.gather(rows, sequence, axis=1) if rows.shape[1] == length else rows

    return jax.tree.map(whole, layout)
