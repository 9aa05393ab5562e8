"""Saves a model that several processes hold. All of them fetch each tensor, and one writes."""

import contextlib
import functools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from fusedjax.models._checkpoint.weights import PendingTensor
from fusedjax.models._common.sharding import on_host

Tensors = dict[str, PendingTensor]


def write_once(model: nnx.Module, tensors: Tensors, write: Callable[[Tensors], None]) -> None:
    """Calls `write`, which fetches in order, in one process. All return when it has, or raise."""
    shared = [each for each in jax.tree.leaves(model) if not each.is_fully_addressable]
    if not shared:
        return write(tensors)
    mesh = shared[0].sharding.mesh
    writer = min(device.process_index for device in mesh.devices.flat)
    unfetched, has_failed = dict(tensors), False

    def fetch(name: str) -> np.ndarray:
        return unfetched.pop(name).fetch()

    try:
        if jax.process_index() == writer:
            write({n: t._replace(fetch=functools.partial(fetch, n)) for n, t in tensors.items()})
    except BaseException:
        has_failed = True
        raise
    finally:
        # A writer that has failed must still take its part, or the others would wait for ever.
        for name in list(unfetched):
            with contextlib.suppress(ValueError):  # The writer meets it too, and reports it.
                fetch(name)
        has_failed = _is_true_anywhere(mesh, has_failed)
    if has_failed:
        raise OSError(f"Process {writer} could not write the checkpoint. Its own error says why.")


def _is_true_anywhere(mesh: Mesh, flag: bool) -> bool:
    sharding = NamedSharding(mesh, jax.P(mesh.axis_names))
    flags = jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.array([flag]))
    return bool(on_host(flags).any())
