"""Chooses a call's implementation: the one that it names, or the first with no objection."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.typing import DTypeLike

from fusedjax._base import checks
from fusedjax._runtime import assembler, hardware
from fusedjax._runtime.hardware import Gpu

Implementation = Literal["xla", "triton"] | None
Result = TypeVar("Result")

_INSTALL = "install fusedjax with its `cuda` extra (or `cuda12`), on Python 3.12 or newer"
_OLDEST_CUDA = (12, 0)


class Objection(NamedTuple):
    """Why an implementation is not the default for a call, and perhaps cannot run it at all.

    Attributes:
        reason: A clause that completes "... because".
        error: What naming the implementation raises, or `None` if it can still run.
        received: What the call gave, for that error.
        fix: A clause that completes "To fix it, ...".
        warns: Whether the installation is at fault, so that the default says so once.
    """

    reason: str
    error: type[Exception] | None = None
    received: object = None
    fix: str = "leave `implementation` out"
    warns: bool = False


class Candidate(NamedTuple):
    """An implementation, and its answer to "can you run this call?". No objection means yes."""

    name: str
    objections: Iterable[Objection] = ()


XLA = Candidate("xla")
UNFUSED_MATMUL = Objection("Triton's matmul is no faster with nothing fused into it")


def matmul_precision() -> str | None:
    return jax.default_matmul_precision.value


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which implementation a call takes, and why.

    Attributes:
        gpu: What Triton kernels are built for, or `None` if `library` does the work.
        reason: A clause that completes "... because".
        is_named: Whether the caller named the implementation, which rules out a fallback.
        library: The name of the implementation, where it is not Triton.
        precision: JAX's default matmul precision when the call was made.
    """

    gpu: Gpu | None
    reason: str
    is_named: bool = False
    library: str = "xla"
    precision: str | None = dataclasses.field(default_factory=matmul_precision)

    def __post_init__(self) -> None:
        for choices in _recorders:
            choices.append(self)

    @property
    def name(self) -> str:
        """What a caller would pass as `implementation`."""
        return self.library if self.gpu is None else "triton"

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Returns `function(gpu, *args)`, with `gpu=None` wherever XLA is to do the work."""
        chosen = functools.partial(function, self.gpu)
        # A backward rule may be traced after the caller's precision context has closed.
        with jax.default_matmul_precision(self.precision):
            if self.gpu is None or self.is_named:
                return chosen(*args)
            # A process with a GPU can still compile for its CPU.
            fallback = functools.partial(function, None)
            return jax.lax.platform_dependent(*args, cuda=chosen, default=fallback)

    def run_loop(self, function: Callable[..., Result], *args: Any) -> Result:
        """As `run`, for a loop that skips chunks. Plain `vmap` would make it run them all."""
        return sequential_vmap(functools.partial(self.run, function))(*args)


_recorders: list[list[Choice]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collects the choices that calls make, so that a report need not repeat their rules."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def would_gather() -> Objection:
    """Returns the objection to arrays that may be split in a way that a kernel is not told of."""
    return Objection("a kernel would gather its inputs onto every device")


def check_name(implementation: Implementation) -> None:
    checks.one_of("implementation", implementation, (None, "xla", "triton"))


def choose(
    implementation: Implementation, dtype: DTypeLike, *objections: Objection, matmul: bool = True
) -> Choice:
    """As `choose_among`, for the usual list: Triton, as `triton` describes it, and then XLA."""
    return choose_among(implementation, triton(dtype, *objections, matmul=matmul), XLA)


def choose_among(implementation: str | None, *candidates: Candidate) -> Choice:
    """Returns the named candidate or raises. For `None`, returns the first with no objection."""
    by_name = dict(candidates)
    checks.one_of("implementation", implementation, (None, *reversed(by_name)))
    if implementation is not None:
        for reason, error, received, fix, _ in by_name[implementation]:
            if error is not None:
                came = "" if received is None else f" Received {received}."
                raise error(
                    f'implementation="{implementation}" cannot run, because {reason}.{came} '
                    f"To fix it, {fix}."
                )
        return Choice(_target(implementation), "it was asked for", True, implementation)
    reasons = []
    for name, objections in candidates:
        if (objection := next(iter(objections), None)) is None:
            if gpu := _target(name):
                reasons.append(f"an NVIDIA GPU (sm_{gpu.capability}) and jax-triton are present")
            return Choice(gpu, "; ".join(reasons) or "it is the fastest", library=name)
        if objection.warns:
            _warn_once(objection)
        reasons.append(objection.reason)
    raise ValueError(f"The last candidate must have no objection. Received {reasons}. Add `XLA`.")


def triton(dtype: DTypeLike, *objections: Objection, matmul: bool) -> Candidate:
    """Returns an op's Triton kernels as a candidate.

    Args:
        dtype: The dtype of the activations.
        *objections: The op's own, which come before those that hold for any kernel.
        matmul: Whether the kernels multiply matrices.
    """
    return Candidate("triton", itertools.chain(objections, _to_any_kernel(dtype, matmul)))


def _target(name: str) -> Gpu | None:
    if name != "triton":
        return None
    return hardware.INTERPRETER if hardware.interpreter_requested() else hardware.find_gpu()


def _to_any_kernel(dtype: DTypeLike, matmul: bool) -> Iterator[Objection]:
    """Yields one at a time, so that a call which has its answer does not probe the machine."""
    if dtype == jnp.float64:
        fix = 'cast the inputs, or pass implementation="xla"'
        yield Objection(
            "Triton takes only float16, bfloat16 and float32", TypeError, "float64", fix
        )
    gpu = hardware.find_gpu()
    if hardware.interpreter_requested():
        yield from (each._replace(error=None) for each in _to_the_machine(gpu))
        if not hardware.version("triton"):
            yield _install_fault(
                "TRITON_INTERPRET is set, but triton is not installed", "install it"
            )
        yield Objection("TRITON_INTERPRET is set, and the interpreter is slow")
    else:
        yield from _to_the_machine(gpu)
    if gpu is not None and gpu.capability < (80 if matmul else 75):
        yield Objection(f"Triton does not use the tensor cores of an sm_{gpu.capability} GPU")
    if matmul and dtype == jnp.float32:
        yield Objection("XLA's float32 matmuls are faster than Triton's")


def _to_the_machine(gpu: Gpu | None) -> Iterator[Objection]:
    if gpu is None:
        backend, mismatch = jax.default_backend(), mismatched_plugin()
        fault = mismatch or _install_fault("JAX cannot use this machine's NVIDIA GPU")
        if backend == "cpu" and _has_unused_gpu():
            yield fault._replace(error=None)  # The error below says more.
        yield Objection(
            f"JAX is running on a {backend.upper()}, not on CUDA",
            RuntimeError,
            fix="leave `implementation` out, as Triton needs an NVIDIA GPU, or set "
            "TRITON_INTERPRET=1 to run the kernels slowly on a CPU. If this machine has such a "
            f"GPU, {fault.fix}",
        )
    elif missing := missing_package():
        yield missing


def _install_fault(reason: str, fix: str = _INSTALL) -> Objection:
    return Objection(reason, ImportError, fix=fix, warns=True)


def missing_package() -> Objection | None:
    """Returns what keeps this environment from compiling kernels, if anything."""
    if mismatch := mismatched_plugin():
        return mismatch
    if hardware.version("jax-triton") < (0, 4, 1):
        return _install_fault("jax-triton 0.4.1 is not installed")
    if hardware.version("triton") < (3, 7, 1):
        return _install_fault("Triton 3.7.1 or newer is not installed")
    if hardware.version("jax") < (0, 11):
        return _install_fault(f"jax-triton needs JAX 0.11 or newer, not {jax.__version__}")
    gpu = hardware.find_gpu()
    return None if gpu is None else _unfit_assembler(gpu)


def mismatched_plugin() -> Objection | None:
    """Finds a CUDA plugin that was left behind when another package changed JAX's version."""
    plugin = hardware.cuda_plugin()
    if plugin is None or hardware.version(plugin.name) == hardware.version("jaxlib"):
        return None
    installed, jaxlib = (
        ".".join(map(str, hardware.version(name))) for name in (plugin.name, "jaxlib")
    )
    return _install_fault(
        f"the CUDA plugin must have jaxlib's version, {jaxlib}, and {plugin.name} is {installed}",
        f'run `pip install "{plugin.name}[with-cuda]=={jaxlib}"`',
    )


def _unfit_assembler(gpu: Gpu) -> Objection | None:
    found = assembler.find()
    if found is None:
        return _install_fault("JAX needs CUDA's ptxas to assemble a kernel, and there is none")
    if found.release >= _OLDEST_CUDA and assembler.knows_card(found, gpu.capability):
        return None
    return _install_fault(
        f"the kernels need a ptxas of CUDA {_OLDEST_CUDA[0]} or newer that knows "
        f"sm_{gpu.capability}, and the first that JAX finds is {found}",
        "put the `bin` folder of a newer CUDA first on PATH",
    )


def _has_unused_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    turned_off = jax.config.values["jax_platforms"] or is_hidden
    return sys.platform == "linux" and not turned_off and os.path.exists("/dev/nvidiactl")


@functools.cache
def _warn_once(objection: Objection) -> None:
    warnings.warn(
        f"fusedjax is using its slower XLA implementation, because {objection.reason}. "
        f'To fix it, {objection.fix}. To silence this, pass implementation="xla".',
        stacklevel=5,
    )
