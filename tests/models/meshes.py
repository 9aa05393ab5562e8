"""Meshes of virtual devices, and what a compiled program moves between them."""

import math
import re

import jax
import pytest
from jax.sharding import AxisType

from fusedjax import Axes

AXES = Axes(
    batch=("data", "fsdp"), features="fsdp", sequence="sequence", heads="tensor", vocab="tensor"
)

needs_eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def make_mesh(kind, **sizes):
    """Returns an "Auto" or "Explicit" mesh with every axis that `AXES` names."""
    sizes = {"data": 1, "fsdp": 1, "sequence": 1, "tensor": 1} | sizes
    devices = jax.devices()[: math.prod(sizes.values())]
    kinds = (AxisType[kind],) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices)


def moved(compiled, collective):
    """Returns the shape of each array of floats that a device gets from one kind of collective."""
    results = re.findall(rf"= (\(.*?\)|\S+) {collective}(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"f\d+\[([\d,]+)\]", " ".join(results))
    return [tuple(map(int, shape.split(","))) for shape in shapes]


def part_shape(array):
    return array.sharding.shard_shape(array.shape)
