"""Prints versions, devices and each op's implementation, and checks the kernels against XLA."""

import argparse
import collections
import importlib.metadata
import platform
import textwrap

import jax
import numpy as np

from fusedjax._core import hardware
from fusedjax._core.implementation import choose
from fusedjax._self_check import comparison
from fusedjax._self_check.cases import CASES

_PACKAGES = ("fusedjax", "jax", "jaxlib", "flax", "optax", "triton", "jax-triton")


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status, which is 1 if a kernel is wrong or cannot run."""
    argparse.ArgumentParser(prog="python -m fusedjax", description=__doc__).parse_args(arguments)
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(*map(_version, _PACKAGES), sep=", ")
    try:
        print(f"Devices: {_devices()}")
    except RuntimeError as error:
        print(f"JAX cannot start: {error}")
        return 1
    # This imports Flax, so it waits until the versions are out, in case they are the fault.
    from fusedjax.models.hardware import default_dtype

    dtype = default_dtype()
    _print_defaults(dtype)
    choice = choose(None, dtype, matmul=False)
    if choice.gpu is None and not hardware.interpreter_requested():
        print(f"\nNo kernel was checked, because {choice.reason}.")
        print("With Triton installed, TRITON_INTERPRET=1 checks them slowly on a CPU.")
        return 0
    if not hardware.version("triton"):
        print("\nTRITON_INTERPRET is set, but triton is not installed. Install it.")
        return 1
    return int(not _check_kernels(dtype))


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def _devices() -> str:
    counts = collections.Counter(device.device_kind for device in jax.devices())
    listed = ", ".join(f"{count} x {kind}" for kind, count in counts.items())
    gpu = hardware.find_gpu()
    return listed if gpu is None else f"{listed} (sm_{gpu.capability})"


def _print_defaults(dtype: np.dtype) -> None:
    groups = collections.defaultdict(list)
    for name, case in CASES.items():
        if name.isidentifier():
            choice = comparison.default_choice(case, dtype)
            groups[choice.name, choice.reason].append(name)
    print(f"\nWith {dtype.name} inputs, the default implementation is:")
    for (implementation, reason), names in groups.items():
        print(f"  {implementation}, because {reason}, for")
        print(textwrap.indent(textwrap.fill(", ".join(names), 76), "    "))


def _check_kernels(dtype: np.dtype) -> bool:
    tolerance, failures = comparison.TOLERANCES[dtype.name], 0
    where = "in Triton's interpreter" if hardware.interpreter_requested() else "on the GPU"
    print(f"\nThe kernels {where}, against XLA. Relative errors may be up to {tolerance:.0e}.")
    for name, case in CASES.items():
        print(f"  {name:<26}", end="", flush=True)
        try:
            error = comparison.distance(case, dtype)
        except Exception as problem:  # One kernel that cannot run should not hide the others.
            failures += 1
            print(f"FAILED with {type(problem).__name__}: {problem}")
            continue
        failures += not error <= tolerance
        print(f"{error:.1e}  {'ok' if error <= tolerance else 'FAILED'}")
    if failures:
        print(f'\n{failures} of {len(CASES)} failed. Pass implementation="xla" to those ops.')
    else:
        print("\nAll values and gradients agree.")
    return not failures
