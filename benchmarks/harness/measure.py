"""Time and memory of contenders that share one card."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

GIB = 2**30
# Compiler options that leave every matmul to cuBLAS's own choice of kernel
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_ROUNDS = 6
_SECONDS_A_TURN = 0.2


@dataclasses.dataclass
class Contender:
    """Something to time, and what is known about it.

    Attributes:
        run: Does the work, waits for it, and returns its results.
        figures: `gib` is the memory beyond inputs and results. `race` adds `ms`.
    """

    name: str
    run: Callable[[], Any]
    figures: dict[str, float]


def compile_only(function: Callable[..., Any], *arrays: Any) -> tuple[Any, float]:
    """Returns `function` compiled, and the GiB that XLA plans to use beyond inputs and results."""
    compiled = jax.jit(function).lower(*arrays).compile()
    analysis: Any = compiled.memory_analysis()
    return compiled, analysis.temp_size_in_bytes / GIB


def jax_contender(name: str, function: Callable[..., Any], *arrays: Any) -> Contender:
    """Compiles and runs a JAX function once, timing that as its first call."""
    jax.block_until_ready(arrays)
    start = time.perf_counter()
    compiled, gib = compile_only(function, *arrays)

    def run() -> Any:
        return jax.block_until_ready(compiled(*arrays))

    run()
    return Contender(name, run, {"gib": gib, "first_call_s": time.perf_counter() - start})


def race(contenders: Sequence[Contender]) -> dict[str, dict[str, float]]:
    """Returns each one's figures, with its median wall time.

    They take turns in shuffled order, because the card is held to a power limit, and so its clock
    depends on what ran last. The first call of a turn is dropped.
    """
    samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    order = random.Random(0)
    for _ in range(_ROUNDS):
        for contender in order.sample(contenders, len(contenders)):
            contender.run()
            deadline = time.perf_counter() + _SECONDS_A_TURN
            while (start := time.perf_counter()) < deadline:
                contender.run()
                samples[contender.name].append(1000 * (time.perf_counter() - start))
    return {
        each.name: {"ms": statistics.median(samples[each.name]), **each.figures}
        for each in contenders
    }
