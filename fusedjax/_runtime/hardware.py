"""What the Triton kernels will run on."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU, or Triton's interpreter standing in for one."""

    capability: int
    multiprocessors: int
    interpreted: bool = False

    @property
    def has_descriptors(self) -> bool:
        """Whether kernels may move tiles with the tensor memory accelerator."""
        if self.interpreted:
            return True
        # Under Triton 3.7, descriptors fail inside `scan`. Cards after Hopper are untried.
        return (
            self.capability == 90 and version("triton") >= (3, 9) and version("jax") >= (0, 11, 2)
        )


@dataclasses.dataclass(frozen=True)
class CudaPlugin:
    """The package through which JAX launches kernels, and the major release of its CUDA."""

    cuda: int
    site_packages: Path

    @property
    def name(self) -> str:
        """What pip calls it."""
        return f"jax-cuda{self.cuda}-plugin"


# Few multiprocessors, so that each program of a persistent kernel walks several tiles.
INTERPRETER = Gpu(capability=90, multiprocessors=3, interpreted=True)

_assumed: list[Gpu] = []


def interpreter_requested() -> bool:
    """Returns whether `TRITON_INTERPRET` is on, reading it as Triton does."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def find_gpu() -> Gpu | None:
    """Returns this process's NVIDIA GPU, if JAX can use one."""
    return _assumed[-1] if _assumed else _local_gpu()


@contextlib.contextmanager
def assume(gpu: Gpu) -> Iterator[None]:
    """Traces for `gpu` whatever this machine has, so that kernels can be compiled without one."""
    _assumed.append(gpu)
    try:
        yield
    finally:
        _assumed.pop()


@functools.cache
def version(package: str) -> tuple[int, ...]:
    """Returns an installed package's release numbers, or `()` if it is absent."""
    try:
        release = re.findall(r"\d+(?:\.\d+)*", importlib.metadata.version(package))[0]
    except importlib.metadata.PackageNotFoundError:
        return ()
    return tuple(map(int, release.split(".")))


@functools.cache
def cuda_plugin() -> CudaPlugin | None:
    """Returns the installed plugin, which need not work. Of two, JAX takes the newer CUDA's."""
    for cuda in (13, 12):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            package = importlib.metadata.distribution(f"jax-cuda{cuda}-plugin")
            return CudaPlugin(cuda, Path(str(package.locate_file(""))))
    return None


@functools.cache
def _local_gpu() -> Gpu | None:
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = device.compute_capability.split(".")
    return Gpu(capability=10 * int(major) + int(minor), multiprocessors=device.core_count)
