"""The names of the mesh axes that split a call's arrays."""

import dataclasses
import itertools
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from fusedjax._base import checks

Names = tuple[str, ...]
Dims = tuple[Names, ...]  # For each axis of an array, the mesh axes that split it, major first.

ROLES = ("batch", "sequence", "vocab", "features", "heads", "experts")
# Each of these names axes of one array.
_EXCLUSIVE = (("batch", "sequence", "heads"), ("vocab", "features"))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Axes:
    """Says which mesh axes split what. Each is a name or a tuple of names, and is kept as a tuple.

    On an Explicit mesh the arrays' types say this already. An Auto mesh needs it. Inside your own
    `shard_map` it names the axes to reduce over.

    Args:
        batch: Splits the first token axis.
        sequence: Splits the last token axis.
        vocab: Splits a head's vocabulary, or that of logits. An axis that also splits the tokens
            is FSDP: the weights are gathered along it.
        features: Splits a head's features, for FSDP. The weights are gathered along it.
        heads: Splits attention's heads, and the wide axis of an MLP.
        experts: Splits a mixture's experts. Along an axis that also splits the tokens, those travel
            to their experts. Along any other, the devices add up their experts' parts.
        mesh: By default the arrays' own, and then that of `jax.set_mesh`.

    Examples:
        >>> Axes(batch="data", vocab="model", features="data")
        Axes(batch=('data',), vocab=('model',), features=('data',))
    """

    batch: Names
    sequence: Names
    vocab: Names
    features: Names
    heads: Names
    experts: Names
    mesh: Mesh | AbstractMesh | None

    def __init__(
        self,
        *,
        batch: str | Names | None = None,
        sequence: str | Names | None = None,
        vocab: str | Names | None = None,
        features: str | Names | None = None,
        heads: str | Names | None = None,
        experts: str | Names | None = None,
        mesh: Mesh | AbstractMesh | None = None,
    ) -> None:
        given = zip(ROLES, (batch, sequence, vocab, features, heads, experts), strict=True)
        vars(self).update({role: _as_names(role, value) for role, value in given}, mesh=mesh)
        for roles in _EXCLUSIVE:
            for first, second in itertools.combinations(roles, 2):
                if shared := set(getattr(self, first)) & set(getattr(self, second)):
                    raise ValueError(
                        f"`{first}` and `{second}` are axes of one array, so they need different "
                        f"mesh axes. Received {sorted(shared)} in both. Take it out of one."
                    )
        if mesh is not None:
            checks.instance("mesh", mesh, (Mesh, AbstractMesh), "a mesh, as `jax.make_mesh` gives")
            check_names(self, mesh)

    def __repr__(self) -> str:
        given = (f"{name}={value}" for name, value in vars(self).items() if value not in ((), None))
        return f"Axes({', '.join(given)})"


def check(axes: Any) -> Axes | None:
    if axes is not None:
        checks.instance("axes", axes, Axes, 'a `fusedjax.Axes`, such as `Axes(batch="data")`')
    return axes


def names_in(axes: Axes | None) -> Names:
    return () if axes is None else flat(tuple(getattr(axes, role) for role in ROLES))


def check_names(axes: Axes, mesh: Mesh | AbstractMesh) -> None:
    """Checks that the mesh has each axis that is named."""
    if unknown := [name for name in names_in(axes) if name not in mesh.axis_names]:
        raise ValueError(
            f"`axes` must name axes of the mesh, which are {mesh.axis_names}. Received "
            f"{unknown[0]!r} in {axes}. Use the names that the mesh was made with."
        )


def flat(dims: Dims) -> Names:
    """Returns all the names, in order."""
    return tuple(itertools.chain.from_iterable(dims))


def among(names: Names, others: Any) -> Names:
    """Returns the names that are also in `others`, in order."""
    return tuple(name for name in names if name in others)


def without(names: Names, others: Any) -> Names:
    """Returns the names that are not in `others`, in order."""
    return tuple(name for name in names if name not in others)


def _as_names(role: str, value: Any) -> Names:
    names = () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"`{role}` must be the name of a mesh axis, a tuple of names, or None. Received "
            f"{value!r}. The mesh gives the sizes."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"`{role}` must name each mesh axis once. Received {names}.")
    return names
