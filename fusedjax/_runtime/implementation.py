"""The choice between the Triton and the XLA implementation."""

import contextlib
import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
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


class Obstacle(NamedTuple):
    """Clauses that complete "The kernels cannot run, because ..." and "To fix it, ..."."""

    problem: str
    fix: str = _INSTALL


def matmul_precision() -> str | None:
    """Returns JAX's current default precision for matmuls."""
    return jax.default_matmul_precision.value


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which implementation a call takes, and why.

    Attributes:
        gpu: What Triton kernels are built for, or `None` for XLA.
        reason: A clause that completes "... because".
        is_named: Whether the caller named the implementation, which rules out a fallback.
        precision: JAX's default matmul precision when the call was made.
    """

    gpu: Gpu | None
    reason: str
    is_named: bool = False
    precision: str | None = dataclasses.field(default_factory=matmul_precision)

    def __post_init__(self) -> None:
        for choices in _recorders:
            choices.append(self)

    @property
    def name(self) -> str:
        """`"triton"` or `"xla"`."""
        return "xla" if self.gpu is None else "triton"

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


def would_gather() -> Choice:
    """Returns the default for arrays that may be split in a way that a kernel is not told of."""
    return Choice(None, "a kernel would gather its inputs onto every device")


def check_name(implementation: Implementation) -> None:
    """Checks the `implementation` argument."""
    checks.one_of("implementation", implementation, (None, "xla", "triton"))


def choose(implementation: Implementation, dtype: DTypeLike, *, matmul: bool = True) -> Choice:
    """Returns the implementation for a call that computes in `dtype`.

    Args:
        implementation: What the caller asked for.
        dtype: The dtype of the activations.
        matmul: Whether the op's kernels multiply matrices.
    """
    check_name(implementation)
    if implementation == "xla":
        return Choice(None, "it was asked for", is_named=True)
    if implementation == "triton":
        return Choice(_require_triton(dtype), "it was asked for", is_named=True)
    gpu = hardware.find_gpu()
    if gpu is None:
        if jax.default_backend() == "cpu" and _has_unused_gpu():
            _warn_once(mismatched_plugin() or Obstacle("JAX cannot use this machine's NVIDIA GPU"))
        return Choice(None, f"JAX is running on a {jax.default_backend().upper()}, not on CUDA")
    if missing := missing_package():
        _warn_once(missing)
        return Choice(None, missing.problem)
    if reason := _why_xla_is_better(gpu, dtype, matmul):
        return Choice(None, reason)
    return Choice(gpu, f"an NVIDIA GPU (sm_{gpu.capability}) and jax-triton are present")


def choose_triton_if_named(implementation: Implementation, dtype: DTypeLike) -> Choice:
    """As `choose`, for a matmul with nothing fused into it."""
    if implementation is None:
        return Choice(None, "Triton's matmul is no faster with nothing fused into it")
    return choose(implementation, dtype)


def _why_xla_is_better(gpu: Gpu, dtype: DTypeLike, matmul: bool) -> str | None:
    if hardware.interpreter_requested():
        return "TRITON_INTERPRET is set, and the interpreter is slow"
    if dtype == jnp.float64:
        return "the Triton kernels do not take float64"
    if gpu.capability < (80 if matmul else 75):
        return f"Triton does not use the tensor cores of an sm_{gpu.capability} GPU"
    if matmul and dtype == jnp.float32:
        return "its float32 matmuls are faster than Triton's"
    return None


def _require_triton(dtype: DTypeLike) -> Gpu:
    if dtype == jnp.float64:
        raise TypeError(
            'implementation="triton" takes float16, bfloat16 and float32. Received float64. '
            'Cast the inputs, or pass implementation="xla".'
        )
    if hardware.interpreter_requested():
        if not hardware.version("triton"):
            raise ImportError("TRITON_INTERPRET is set, but triton is not installed. Install it.")
        return hardware.INTERPRETER
    gpu = hardware.find_gpu()
    if gpu is None:
        mismatch = mismatched_plugin()
        raise RuntimeError(
            'implementation="triton" needs an NVIDIA GPU, and JAX is running on a '
            f"{jax.default_backend().upper()}. Leave `implementation` out, or set "
            "TRITON_INTERPRET=1 to run the kernels slowly on a CPU. If this machine has such a "
            f"GPU, {mismatch.fix if mismatch else _INSTALL}."
        )
    if missing := missing_package():
        raise ImportError(
            f'implementation="triton" cannot run: {missing.problem}. To fix it, {missing.fix}.'
        )
    return gpu


def missing_package() -> Obstacle | None:
    """Returns what keeps this environment from compiling kernels, if anything."""
    if mismatch := mismatched_plugin():
        return mismatch
    if hardware.version("jax-triton") < (0, 4, 1):
        return Obstacle("jax-triton 0.4.1 is not installed")
    if hardware.version("triton") < (3, 7, 1):
        return Obstacle("Triton 3.7.1 or newer is not installed")
    if hardware.version("jax") < (0, 11):
        return Obstacle(f"jax-triton needs JAX 0.11 or newer, not {jax.__version__}")
    gpu = hardware.find_gpu()
    return None if gpu is None else _unfit_assembler(gpu)


def mismatched_plugin() -> Obstacle | None:
    """Finds a CUDA plugin that was left behind when another package changed JAX's version."""
    plugin = hardware.cuda_plugin()
    if plugin is None or hardware.version(plugin.name) == hardware.version("jaxlib"):
        return None
    installed, jaxlib = (
        ".".join(map(str, hardware.version(name))) for name in (plugin.name, "jaxlib")
    )
    return Obstacle(
        f"the CUDA plugin must have jaxlib's version, {jaxlib}, and {plugin.name} is {installed}",
        f'run `pip install "{plugin.name}[with-cuda]=={jaxlib}"`',
    )


def _unfit_assembler(gpu: Gpu) -> Obstacle | None:
    found = assembler.find()
    if found is None:
        return Obstacle("JAX needs CUDA's ptxas to assemble a kernel, and there is none")
    if found.release >= _OLDEST_CUDA and assembler.knows_card(found, gpu.capability):
        return None
    return Obstacle(
        f"the kernels need a ptxas of CUDA {_OLDEST_CUDA[0]} or newer that knows "
        f"sm_{gpu.capability}, and the first that JAX finds is {found}",
        "put the `bin` folder of a newer CUDA first on PATH",
    )


def _has_unused_gpu() -> bool:
    turned_off = jax.config.values["jax_platforms"] or os.environ.get("CUDA_VISIBLE_DEVICES") in (
        "",
        "-1",
    )
    return sys.platform == "linux" and not turned_off and os.path.exists("/dev/nvidiactl")


@functools.cache
def _warn_once(obstacle: Obstacle) -> None:
    warnings.warn(
        f"fusedjax is using its slower XLA implementation, because {obstacle.problem}. "
        f'To fix it, {obstacle.fix}. To silence this, pass implementation="xla".',
        stacklevel=4,
    )
