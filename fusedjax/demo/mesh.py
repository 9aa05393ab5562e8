"""From `--mesh` to a mesh and its `Axes`, and the sizes that a mesh demands of a batch."""

import argparse
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AxisType

from fusedjax import Axes
from fusedjax.demo._harness.errors import DemoError

# Outermost first, since the last ones talk the most and so should be neighbours.
NAMES = ("data", "fsdp", "sequence", "tensor")
_ROWS = ("data", "fsdp")

Sizes = dict[str, int]


def parse(text: str) -> Sizes:
    """Reads `data=2,tensor=4`."""
    sizes: Sizes = {}
    for part in text.split(","):
        name, _, size = (each.strip() for each in part.partition("="))
        if name not in NAMES or name in sizes or not size.isdecimal() or int(size) < 1:
            raise argparse.ArgumentTypeError(
                f"must give each of {', '.join(NAMES)} at most once, with a size of at least 1. "
                f"Received {part!r} in {text!r}. An example is data=2,tensor=4."
            )
        sizes[name] = int(size)
    return {name: sizes[name] for name in NAMES if name in sizes}


def request_devices(sizes: Sizes | None, processes: int) -> None:
    """Makes a CPU as many virtual devices as this process needs. An accelerator is not changed."""
    count = math.prod((sizes or {}).values())
    if count % processes:
        received = "no --mesh" if sizes is None else f"{_text(sizes)}, which has {count}"
        raise DemoError(
            f"The {processes} processes must share the devices of --mesh equally. Received "
            f"{received}. An example is --mesh data={processes}."
        )
    if sizes is not None:
        with contextlib.suppress(RuntimeError):  # It is too late if the caller has started JAX.
            jax.config.update("jax_num_cpu_devices", count // processes)


@contextlib.contextmanager
def entered(sizes: Sizes | None) -> Iterator[Axes | None]:
    """Sets the mesh, and yields the axes to make a model with."""
    if sizes is None:
        yield None
        return
    shape, kinds = [sizes.get(name, 1) for name in NAMES], (AxisType.Auto,) * len(NAMES)
    with jax.set_mesh(jax.make_mesh(shape, NAMES, kinds, devices=_devices(sizes))):
        yield Axes(
            batch=_ROWS, features="fsdp", sequence="sequence", heads="tensor", vocab="tensor"
        )


def describe() -> str:
    """Returns what the demo runs on."""
    mesh, kind = jax.sharding.get_abstract_mesh(), jax.local_devices()[0].device_kind
    if mesh.empty:
        return kind
    sizes = {name: size for name, size in mesh.shape.items() if size > 1}
    processes = f", in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{mesh.size} x {kind} ({_text(sizes or {'data': 1})}){processes}"


def row_devices() -> int:
    """Returns how many ways the rows of a batch are split."""
    return _devices_along(*_ROWS)


def batch_size(given: int | None, default: int, rows_each: int = 1) -> int:
    """Returns a size that the mesh can split, where each unit of it puts `rows_each` in a step."""
    multiple = row_devices() // math.gcd(row_devices(), rows_each)
    if given is not None and given % multiple:
        raise DemoError(
            f"--batch-size must be a multiple of {multiple}, to split over the {row_devices()} "
            f"devices along data and fsdp. Received {given}. Change it or --mesh."
        )
    return given or default + -default % multiple


def check_length(length: int) -> None:
    _check_divides("sequence", length, "the {} tokens in a row")


def check_model(config: dict[str, Any]) -> None:
    """Checks that the mesh can split one of the demo's own models, whose MLPs follow the heads."""
    _check_divides("tensor", config["num_attention_heads"], "the model's {} heads")
    _check_divides("fsdp", config["hidden_size"], "the model's {} features")


def _check_divides(name: str, size: int, what: str) -> None:
    if size % (devices := _devices_along(name)):
        raise DemoError(
            f"`{name}` in --mesh must divide {what.format(size)}. Received {devices}. Give those "
            "devices to `data`."
        )


def _devices_along(*names: str) -> int:
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape.get(name, 1) for name in names)


def _devices(sizes: Sizes) -> list[jax.Device]:
    count, devices, processes = math.prod(sizes.values()), jax.devices(), jax.process_count()
    if count > len(devices) or (processes > 1 and count != len(devices)):
        rule = "all" if processes > 1 else "at most"
        raise DemoError(
            f"--mesh must use {rule} the {len(devices)} devices that JAX found. Received "
            f"{_text(sizes)}, which needs {count}. Change it, or set JAX_PLATFORMS=cpu to try it "
            "on virtual devices."
        )
    return devices[:count]


def _text(sizes: Sizes) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())
