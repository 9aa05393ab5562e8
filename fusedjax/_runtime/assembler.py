"""The `ptxas` that turns a kernel's PTX into machine code. JAX runs it, and Triton does not."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from fusedjax._runtime import hardware

# Where NVIDIA's wheel for each major release of CUDA puts its toolkit.
_WHEEL_FOLDERS = {13: "nvidia/cu13", 12: "nvidia/cuda_nvcc"}


@dataclasses.dataclass(frozen=True)
class Assembler:
    """A `ptxas`, and the major and minor number of the CUDA that it belongs to."""

    path: Path
    release: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.path} (CUDA {self.release[0]}.{self.release[1]})"


@functools.cache
def find() -> Assembler | None:
    """Returns the `ptxas` that JAX's CUDA plugin will run, which has no way to be asked."""
    for folder in _search_path():
        path = folder / "ptxas"
        found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)\b", _version_text(path))
        version = tuple(map(int, found.groups())) if found else ()
        # The plugin passes over the same ones.
        if version >= (11, 8) and version != (12, 3, 103):
            return Assembler(path, (version[0], version[1]))
    return None


@functools.cache
def knows_card(assembler: Assembler, capability: int) -> bool:
    """Returns whether it writes code for this generation of GPU."""
    return bool(_version_text(assembler.path, f"-arch=sm_{capability}"))


def _search_path() -> Iterator[Path]:
    """Yields folders in XLA's order, in which a system's toolkit comes before pip's."""
    yield from map(Path, os.get_exec_path())
    for root in filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda")):
        yield Path(root, "bin")
    if plugin := hardware.cuda_plugin():
        yield plugin.site_packages / _WHEEL_FOLDERS[plugin.cuda] / "bin"
    yield Path(sys.prefix, "bin")  # conda's


def _version_text(path: Path, *options: str) -> str:
    try:
        command = [str(path.absolute()), *options, "--version"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
