"""Prints versions, devices and each op's implementation, and checks the kernels against XLA."""

import argparse
import collections
import contextlib
import importlib.metadata
import platform
import textwrap

import jax
import numpy as np

from fusedjax._runtime import assembler, hardware
from fusedjax._runtime.default_device import default_dtype
from fusedjax._runtime.implementation import choose, mismatched_plugin
from fusedjax._self_check import comparison
from fusedjax._self_check.discovery import CASES
from fusedjax._self_check.worker import Worker, WorkerError

_PACKAGES = ("fusedjax", "jax", "jaxlib", "flax", "optax", "triton", "jax-triton")


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status, which is 1 if the install is broken or a kernel fails."""
    argparse.ArgumentParser(prog="python -m fusedjax", description=__doc__).parse_args(arguments)
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    plugin = hardware.cuda_plugin()
    print(*map(_version, _PACKAGES if plugin is None else (*_PACKAGES, plugin.name)), sep=", ")
    if mismatch := mismatched_plugin():
        print(f"\nJAX cannot run kernels, because {mismatch.reason}.\nTo fix it, {mismatch.fix}.")
        return 1
    if hardware.interpreter_requested() and not hardware.version("triton"):
        print("\nTRITON_INTERPRET is set, but triton is not installed. Install it.")
        return 1
    with contextlib.closing(Worker()) as worker:
        return int(not _check_machine(worker))


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def _check_machine(worker: Worker) -> bool:
    """Leaves all use of a device to `worker`, so that a new one finds the card free."""
    try:
        print(f"Devices: {worker.run(_devices)}")
    except WorkerError as error:
        print(f"JAX cannot start: {error}")
        return False
    try:
        dtype = worker.run(default_dtype)
        print(worker.run(_defaults, dtype))
    except WorkerError as error:
        print(f"fusedjax cannot start: {error}")
        print("Install it again, so that pip chooses versions that work together.")
        return False
    if reason := worker.run(_why_no_kernel_runs, dtype):
        print(f"\nNo kernel was checked, because {reason}.")
        print("With Triton installed, TRITON_INTERPRET=1 checks them slowly on a CPU.")
        return True
    return _check_kernels(worker, dtype)


def _devices() -> str:
    counts = collections.Counter(device.device_kind for device in jax.devices())
    listed = ", ".join(f"{count} x {kind}" for kind, count in counts.items())
    gpu = hardware.find_gpu()
    if gpu is None:
        return listed
    return f"{listed} (sm_{gpu.capability})\nAssembler: {assembler.find() or 'none found'}"


def _defaults(dtype: np.dtype) -> str:
    groups = collections.defaultdict(list)
    for name, case in CASES.items():
        if name.isidentifier():
            choice = comparison.default_choice(case, dtype)
            groups[choice.name, choice.reason].append(name)
    lines = [f"\nWith {dtype.name} inputs, the default implementation is:"]
    for (implementation, reason), names in groups.items():
        lines.append(f"  {implementation}, because {reason}, for")
        lines.append(textwrap.indent(textwrap.fill(", ".join(names), 76), "    "))
    return "\n".join(lines)


def _why_no_kernel_runs(dtype: np.dtype) -> str | None:
    choice = choose(None, dtype, matmul=False)
    return choice.reason if choice.gpu is None and not hardware.interpreter_requested() else None


def _distance(name: str, dtype: np.dtype) -> float:
    return comparison.distance(CASES[name], dtype)


def _check_kernels(worker: Worker, dtype: np.dtype) -> bool:
    tolerance, failures = comparison.TOLERANCES[dtype.name], 0
    where = "in Triton's interpreter" if hardware.interpreter_requested() else "on the GPU"
    print(f"\nThe kernels {where}, against XLA. Relative errors may be up to {tolerance:.0e}.")
    for name in CASES:
        print(f"  {name:<32}", end="", flush=True)
        try:
            error = worker.run(_distance, name, dtype)
        except WorkerError as problem:  # One kernel that cannot run should not hide the others.
            failures += 1
            print(f"FAILED with {problem}")
            continue
        failures += not error <= tolerance
        print(f"{error:.1e}  {'ok' if error <= tolerance else 'FAILED'}")
    if failures:
        print(f'\n{failures} of {len(CASES)} failed. Pass implementation="xla" to those ops.')
    else:
        print("\nAll values and gradients agree.")
    return not failures
