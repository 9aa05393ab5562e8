"""Reads a loss's `Axes` from a Tunix model's sharding config and the current mesh."""

import dataclasses
import math
from typing import Any

import jax
from jax.interpreters import pxla
from jax.sharding import AbstractMesh, Mesh

from fusedjax._base.axes import Axes, Names, among, without
from fusedjax.losses.head import Head


def of_head(model: Any, weights: jax.Array, is_tied: bool) -> Axes | None:
    """Returns what the config says of the head and the hidden states, or None on one device."""
    mesh = _current_mesh(weights)
    if not _auto_axes(mesh):
        return None
    config = model.config.shd_config
    spec, features_axis = (config.emb_vd, 1) if is_tied else (config.emb_dv, 0)
    vocab, features = (_entry(mesh, spec, axis) for axis in (1 - features_axis, features_axis))
    # The losses pad a vocabulary that the mesh does not divide, but not the features.
    features = _dividing(mesh, weights.shape[features_axis], features)
    batch, sequence = (_entry(mesh, config.act_btd, axis) for axis in (0, 1))
    return Axes(batch=batch, sequence=sequence, vocab=vocab, features=features, mesh=mesh)


def of_call(given: Axes | None, head: Head, shape: tuple[int, ...]) -> Axes | None:
    """Returns the user's axes, or else the head's, fitted to `[rows, length]` tokens."""
    axes = head.axes
    if given is not None:
        mesh = _current_mesh(head.kernel) if given.mesh is None else given.mesh
        return given if mesh.empty else dataclasses.replace(given, mesh=mesh)
    if axes is None or axes.mesh is None:
        return None
    # Tunix accepts a batch that the mesh does not divide.
    sequence = _dividing(axes.mesh, shape[1], axes.sequence)
    # Along any axis that splits nothing else, each device would repeat the others' work.
    spare = without(_auto_axes(axes.mesh), axes.batch + sequence + axes.vocab)
    batch = _dividing(axes.mesh, shape[0], axes.batch + spare)
    return dataclasses.replace(axes, batch=batch, sequence=sequence)


def rows_per_device(axes: Axes | None, rows: int) -> int:
    if axes is None or axes.mesh is None:
        return rows
    return rows // math.prod(axes.mesh.shape[name] for name in axes.batch)


def _current_mesh(weights: jax.Array) -> Mesh | AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        # Tunix enters its meshes by `with mesh:`, which only this deprecated name shows.
        mesh = pxla.thread_resources.env.physical_mesh
    return jax.typeof(weights).sharding.mesh if mesh.empty else mesh


def _auto_axes(mesh: Mesh | AbstractMesh) -> Names:
    """Returns the axes that need naming. The arrays' types show the Explicit ones."""
    return () if mesh.empty else tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1)


def _entry(mesh: Mesh | AbstractMesh, spec: Any, axis: int) -> Names:
    """Returns the Auto axes of this mesh that a partition spec splits `axis` along."""
    entry: Any = spec[axis] if axis < len(spec or ()) else None
    return among(entry if isinstance(entry, tuple) else (entry,), _auto_axes(mesh))


def _dividing(mesh: Mesh | AbstractMesh, size: int, names: Names) -> Names:
    """Returns the names, as far as together they split `size` evenly."""
    kept: Names = ()
    for name in names:
        if size % mesh.shape[name] == 0:
            kept, size = (*kept, name), size // mesh.shape[name]
    return kept
