"""How a layer's activations are split. Its result is split in the same way."""

import dataclasses
from typing import NamedTuple, Self

import jax

from fusedjax._base.axes import Axes, Dims, among
from fusedjax.parallel._placement import Placement


class Roles(NamedTuple):
    """What each axis of a layer's input is. The token axes come first.

    Attributes:
        tokens: How many there are.
        heads: The axis that `Axes.heads` splits, if any.
        whole: The axes that a kernel cannot work on a part of.
    """

    tokens: int
    heads: int | None = None
    whole: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class ActivationSplit:
    """The mesh axes that split each axis of some arrays of one shape."""

    placement: Placement
    shape: tuple[int, ...]
    roles: Roles
    dims: Dims

    @classmethod
    def of(cls, axes: Axes | None, arrays: list[jax.Array], roles: Roles) -> Self:
        """Reads the split from `axes` and the types. An axis that does not divide stays whole."""
        placement, shape = Placement.of(axes, arrays), arrays[0].shape
        given = [*placement.token_roles(roles.tokens)[: roles.tokens]]
        given += [
            placement.role("heads") if axis == roles.heads else ()
            for axis in range(roles.tokens, len(shape))
        ]
        dims = (
            among(names, placement.mesh.explicit_axes) if size % placement.devices(names) else names
            for size, names in zip(shape, placement.read(arrays, tuple(given)), strict=True)
        )
        return cls(placement, shape, roles, tuple(dims))

    @property
    def cuts_whole_axis(self) -> bool:
        """Whether an Explicit axis splits what a kernel needs whole."""
        return any(self.placement.devices(self.dims[axis]) > 1 for axis in self.roles.whole)

    @property
    def needs_compiler(self) -> bool:
        """Whether only XLA can split the work."""
        return self.cuts_whole_axis or bool(self.placement.out_of_reach(self.dims))

    def guessed(self) -> Self:
        """Splits the tokens along the axes that nothing is known of, and warns of that."""
        names = self.placement.guess("a layer's kernel splits its tokens along them all")
        tokens = slice(self.roles.tokens)
        spread = self.placement.spread(self.shape[tokens], self.dims[tokens], names)
        return dataclasses.replace(self, dims=spread + self.dims[tokens.stop :])
