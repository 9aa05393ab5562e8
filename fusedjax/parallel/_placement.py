"""Finds a call's mesh and how its arrays lie on it, and runs a function on each device's part."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from fusedjax._base import axes as named
from fusedjax._base import varying
from fusedjax._base.axes import Axes, Dims, Names, among, flat, without

_WHOLE_MESH = "Make the `shard_map` span the whole mesh."


def typed_dims(array: jax.Array) -> Dims:
    """Returns the Explicit axes that split each axis of `array`."""
    spec = tuple(jax.typeof(array).sharding.spec)
    entries = spec + (None,) * (array.ndim - len(spec))
    return tuple(each if isinstance(each, tuple) else (each,) if each else () for each in entries)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh of one call, which is empty on a single device.

    Attributes:
        mesh: Its axes are Manual if a `shard_map` is around the call.
        axes: What the caller named, or what a head remembers.
        is_checked: Whether Explicit axes must be as `axes` says. The types overrule a head's.
    """

    mesh: Mesh | AbstractMesh
    axes: Axes | None
    is_checked: bool

    @classmethod
    def of(cls, axes: Axes | None, arrays: Any, remembered: Axes | None = None) -> Self:
        """Returns the placement of a call on a pytree of `arrays`."""
        is_checked = named.check(axes) is not None
        axes = axes or remembered
        mesh = _find_mesh(None if axes is None else axes.mesh, arrays)
        if axes is not None and (names := named.names_in(axes)):
            if mesh.empty:
                raise ValueError(
                    f"`axes` names axes of a mesh, and neither the arrays nor the context has one. "
                    f"Received {axes}. Call `jax.set_mesh(mesh)`, or pass `Axes(..., mesh=mesh)`."
                )
            named.check_names(axes, mesh)
            _check_types_are_tracked(among(mesh.manual_axes, names))
        return cls(mesh, axes, is_checked)

    @property
    def unknown(self) -> Names:
        """The axes along which XLA may split the arrays in a way that nothing has told us."""
        is_told = self.axes is not None or self.mesh.empty
        return () if is_told else tuple(n for n in self.mesh.auto_axes if self.mesh.shape[n] > 1)

    @property
    def is_blind(self) -> bool:
        """Whether the arrays may be so split. Even with no mesh in sight, `jit` can split them."""
        if self.mesh.empty and self.axes is None:
            return jax.device_count() > 1
        return bool(self.unknown)

    def role(self, *roles: str) -> Names:
        """Returns the mesh axes that `axes` gives to these roles."""
        return () if self.axes is None else flat(tuple(getattr(self.axes, r) for r in roles))

    def token_roles(self, count: int) -> Dims:
        """Returns what `axes` says of `count` token axes. If there is one, both roles split it."""
        if count <= 1:
            return (self.role("batch", "sequence"),)
        return (self.role("batch"), *[()] * (count - 2), self.role("sequence"))

    def devices(self, names: Names) -> int:
        """Returns how many ways a `shard_map` of ours would split an axis along `names`."""
        return math.prod(self.mesh.shape[name] for name in without(names, self.mesh.manual_axes))

    def split(self, what: str, typed: Names, given: Names, arrays: Any) -> Names:
        """Returns the mesh axes that split one axis of some arrays.

        Args:
            what: Names that axis, in an error.
            typed: What the arrays' types say.
            given: What `axes` says.
            arrays: If they are equal along a Manual axis, that one does not split them.
        """
        if not given:
            return typed
        explicit = among(given, self.mesh.explicit_axes)
        if self.is_checked and explicit and explicit != typed:
            raise ValueError(
                f"On an Explicit mesh, `axes` must agree with the arrays' types. It splits {what} "
                f"along {explicit}, and the type along {typed}. Leave `axes` out, or reshard."
            )
        rest = without(given, self.mesh.manual_axes)
        rest = rest if explicit == typed else typed + without(rest, explicit)
        return among(given, varying.axes_of(arrays)) + rest

    def read(self, arrays: list[jax.Array], given: Dims) -> Dims:
        """As `split`, for the leading axes that `given` covers. The first type with one wins."""
        typed = [Names()] * len(given)
        for array in arrays:
            for axis, names in enumerate(typed_dims(array)[: len(given)]):
                if not typed[axis] and not among(names, flat(tuple(typed))):
                    typed[axis] = names
        pairs = enumerate(zip(typed, given, strict=True))
        return tuple(self.split(f"axis {axis}", *names, arrays) for axis, names in pairs)

    def guess(self, consequence: str) -> Names:
        """Returns the unknown axes to split the tokens along, having warned of them."""
        if not self.unknown:
            return ()
        if self.mesh.manual_axes:
            _warn_once(
                self.unknown, "a kernel or a loop gathers its inputs along them", _WHOLE_MESH
            )
            return ()
        _warn_once(self.unknown, consequence, "Pass `axes=fusedjax.Axes(batch=..., ...)`.")
        return self.unknown

    def spread(self, shape: tuple[int, ...], dims: Dims, names: Names) -> Dims:
        """Also splits the first axis, or else the last, along each of `names` that divides it."""
        spread = list(dims)
        for name in without(names, flat(dims)) if not self.mesh.manual_axes else ():
            for axis in (0, -1) if shape else ():
                if shape[axis] % self.devices((*spread[axis], name)) == 0:
                    spread[axis] += (name,)
                    break
        return tuple(spread)

    def check_divides(self, what: str, size: int, names: Names, fix: str) -> None:
        if size % self.devices(names):
            raise ValueError(
                f"{what} must be a multiple of the {self.devices(names)} devices along {names}. "
                f"Received {size}. {fix}"
            )

    def opens(self, *dims: Dims) -> bool:
        """Returns whether a call on arrays split like these runs in a `shard_map` of ours."""
        if self.mesh.manual_axes:
            return False
        # Outside a mesh's context, arrays of its type cannot mix with those that a loop makes.
        lacks_context = self.mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
        return bool(lacks_context or any(map(flat, dims)))

    def out_of_reach(self, *dims: Dims) -> Names:
        """Returns the axes that split these arrays, and that a `shard_map` around us left out.

        JAX 0.10 and 0.11 cannot differentiate a second `shard_map` inside it.
        """
        names = dict.fromkeys(name for each in dims for name in flat(each))
        return tuple(name for name in names if self.mesh.manual_axes and self.devices((name,)) > 1)

    def check_reach(self, what: str, *dims: Dims) -> None:
        """Checks that there are no such axes."""
        if names := self.out_of_reach(*dims):
            raise NotImplementedError(
                f"Inside `shard_map`, {what} needs every axis that splits its arrays to be Manual. "
                f"Received arrays split along {names} too. {_WHOLE_MESH}"
            )

    def spec(self, dims: Dims, kept: Names | None = None) -> PartitionSpec:
        """Returns `dims` for JAX, without the Manual axes or with only those that are `kept`."""
        kept = without(self.mesh.axis_names, self.mesh.manual_axes) if kept is None else kept
        return PartitionSpec(*(among(names, kept) or None for names in dims))

    def typed(self, dims: Dims) -> NamedSharding:
        """Returns the part of `dims` that shows in an array's type."""
        return NamedSharding(self.mesh.abstract_mesh, self.spec(dims, self.mesh.explicit_axes))

    def map(
        self,
        function: Callable[..., Any],
        arrays: list[jax.Array],
        dims: list[Dims],
        out_specs: Any,
    ) -> Any:
        """Returns `function(*arrays)`, run on each device's part of them."""
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=tuple(map(self.spec, dims)),
            out_specs=out_specs,
        )(*self.reshard(arrays, dims))

    def reshard(self, arrays: list[jax.Array], dims: list[Dims]) -> list[jax.Array]:
        """Gives the arrays these types."""
        return _reshard(arrays, tuple(map(self.typed, dims))) if self.mesh.explicit_axes else arrays

    def through_compiler(self, function: Callable[..., Any], dims: Dims, *arrays: Any) -> Any:
        """Returns `function(*arrays)`, split as `dims`, with XLA left to work out how."""
        if not self.mesh.explicit_axes or self.mesh.manual_axes:
            return function(*arrays)
        automatic = jax.sharding.auto_axes(
            function, axes=self.mesh.explicit_axes, out_sharding=self.typed(dims)
        )
        return jax.jit(automatic)(*arrays)

    def resize(self, array: jax.Array, axis: int, size: int, dims: Dims) -> jax.Array:
        """Cuts an axis, or pads it with zeros, and returns the array split as `dims`."""
        if array.shape[axis] == size:
            return array
        changes = [(0, (size - own) * (at == axis), 0) for at, own in enumerate(array.shape)]
        return self.through_compiler(
            lambda x: jax.lax.pad(x, x.dtype.type(0), changes), dims, array
        )


@functools.cache
def _warn_once(names: Names, consequence: str, fix: str) -> None:
    warnings.warn(
        f"fusedjax cannot see how arrays are split along the Auto mesh axes {names}, so "
        f"{consequence}. {fix}",
        stacklevel=2,
    )


# Under `jit`, an array that is on no mesh goes to the devices of those that are.
@functools.partial(jax.jit, static_argnums=1)
def _reshard(arrays: list[jax.Array], shardings: tuple[NamedSharding, ...]) -> list[jax.Array]:
    return jax.reshard(arrays, list(shardings))


def _find_mesh(given: Mesh | AbstractMesh | None, arrays: Any) -> Mesh | AbstractMesh:
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return context
    if given is not None:
        # `jax.sharding.auto_axes` changes the types of a mesh's axes, for the context alone.
        is_retyped = context.shape == given.shape and context.axis_types != given.axis_types
        return context if is_retyped else given
    leaves = [each for each in jax.tree.leaves(arrays) if isinstance(each, jax.Array)]
    typed = [each for each in leaves if not jax.typeof(each).sharding.mesh.empty]
    if not typed or (jax.typeof(typed[0]).sharding.mesh.shape == context.shape):
        return context
    # Only an array that is not traced knows its devices, which a `jit` with no arguments needs.
    known: list[Any] = [each.sharding for each in typed if not isinstance(each, jax.core.Tracer)]
    return (known or [jax.typeof(typed[0]).sharding])[0].mesh


def _check_types_are_tracked(manual: Names) -> None:
    if manual and not varying.axes_of(jax.lax.axis_index(manual)):
        raise ValueError(
            f"Inside `shard_map`, `axes` needs `check_vma=True`, or gradients would be scaled by "
            f"the number of devices. Received {manual} with it off. Leave `check_vma` out."
        )
