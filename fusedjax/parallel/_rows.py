"""Runs an op that carries a state along each row on each device's part of its arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax

from fusedjax._base import shard, varying
from fusedjax._base.axes import Axes, Dims, Names, among
from fusedjax._base.spans import Spans
from fusedjax._base.tokens import as_rows
from fusedjax._runtime.implementation import Implementation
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
        implementation: Implementation,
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

    def run(
        self, function: Callable[..., Any], arguments: list[tuple[Any, Dims]], results: list[Dims]
    ) -> Any:
        """Returns `function(sequence, *arrays)`, given each array, or `None`, and its split.

        `sequence` names the mesh axes of a `shard_map` that splits the rows, if there are any.
        """
        given = [(array, dims) for array, dims in arguments if array is not None]

        def local(*parts: jax.Array) -> Any:
            sequence, remaining = among(self.sequence, varying.axes_of(parts)), iter(parts)
            arrays = (None if array is None else next(remaining) for array, _ in arguments)
            return function(sequence, *arrays)

        arrays, dims = map(list, zip(*given, strict=True))
        is_typed = bool(self.placement.mesh.explicit_axes) and not self.placement.mesh.manual_axes
        if not (is_typed or self.placement.opens(*dims)):
            return local(*arrays)
        return self.placement.map(local, arrays, dims, tuple(map(self.placement.spec, results)))


def whole_spans(segment_ids: jax.Array, sequence: Names) -> Spans:
    """Returns the spans of the whole rows of which `segment_ids` is this device's part."""
    rows = shard.gather(as_rows(segment_ids, segment_ids.ndim - 1), sequence, axis=1)
    return Spans.of(rows, (rows.shape[0], rows.shape[1]))
