"""Runs one call on one device, and on a mesh in each of the three ways that a user can."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from fusedjax import Axes

WAYS = ("explicit", "auto", "manual")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh's sizes by name, and what its axes split."""

    sizes: tuple
    axes: Axes

    def mesh(self, way):
        names, sizes = zip(*self.sizes, strict=True)
        count = int(np.prod(sizes))
        devices = jax.devices()
        if len(devices) < count:
            # A GPU's mesh is of one device. The kernels then run compiled, inside `shard_map`.
            sizes, count = (1,) * len(sizes), 1
        kind = AxisType.Auto if way == "auto" else AxisType.Explicit
        return Mesh(np.reshape(devices[:count], sizes), names, (kind,) * len(names))

    def spec(self, letters):
        """Turns "bs." into a spec: batch, sequence, vocab, features, heads, or whole.

        A capital V is the vocabulary of logits, which no axis of the tokens can split too.
        """
        axes = self.axes
        tokens = axes.batch + axes.sequence
        roles = {"b": axes.batch, "s": axes.sequence, "v": axes.vocab, "f": axes.features}
        roles |= {"h": axes.heads, "V": tuple(each for each in axes.vocab if each not in tokens)}
        return P(*(roles.get(letter) or None for letter in letters))


def layout(axes, **sizes):
    return Layout(tuple(sizes.items()), axes)


LAYOUTS = {
    "data": layout(Axes(batch="x"), x=8),
    "sequence": layout(Axes(sequence="x"), x=8),
    "fsdp": layout(Axes(batch="x", features="x"), x=8),
    "fsdp_of_vocab": layout(Axes(batch="x", vocab="x"), x=8),
    "vocab": layout(Axes(vocab="x", heads="x"), x=8),
    "fsdp_and_vocab": layout(Axes(batch="x", features="x", vocab="y", heads="y"), x=2, y=4),
    "replicas": layout(Axes(batch=("x", "y"), vocab=("z", "y")), x=2, y=2, z=2),
    "all": layout(Axes(batch="x", sequence="y", features="x", vocab="z", heads="z"), x=2, y=2, z=2),
}

needs_eight_devices = pytest.mark.skipif(
    jax.device_count() < 8, reason="needs eight devices, and this GPU is alone"
)


def program(call, way, where, letters, output_letters):
    """Returns `call(axes, **arrays)` as a function of a dictionary of whole arrays."""
    if way is None:
        return lambda arrays: call(None, **arrays)
    if way != "manual":
        return lambda arrays: call(where.axes if way == "auto" else None, **arrays)

    def per_shard(arrays):
        return jax.shard_map(
            lambda arrays: call(where.axes, **arrays),
            mesh=where.mesh(way),
            in_specs=({name: where.spec(letters[name]) for name in arrays},),
            out_specs=jax.tree.map(where.spec, output_letters),
        )(arrays)

    return per_shard


def place(arrays, way, where, letters):
    if way is None:
        return arrays
    sharding = functools.partial(NamedSharding, where.mesh(way))
    return {
        name: jax.device_put(array, sharding(where.spec(letters[name])))
        for name, array in arrays.items()
    }


def with_gradients(function):
    """Returns a jitted function of inputs and constants that gives outputs and gradients."""

    def cotangent(output):
        return np.cos(1 + np.arange(output.size, dtype=np.float32)).reshape(output.shape)

    def scalar(inputs, constants):
        outputs = function(inputs | constants)
        floats = [each for each in jax.tree.leaves(outputs) if each.dtype.kind != "i"]
        return sum((each * cotangent(each)).sum() for each in floats), outputs

    return jax.jit(jax.grad(scalar, has_aux=True))


def run(call, inputs, constants, letters, output_letters="", way=None, where=None):
    """Returns the gradients of `inputs`, and the outputs."""
    function = with_gradients(program(call, way, where, letters, output_letters))
    return function(*(place(each, way, where, letters) for each in (inputs, constants)))
