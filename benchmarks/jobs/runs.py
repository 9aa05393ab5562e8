"""Which steps are timed, and the check that the libraries agree.

JAX and PyTorch each get a process, and so the whole card. Neither gives memory back to the other.
"""

import concurrent.futures
import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks.jobs.problems import (
    GEMMA3,
    GPT_OSS,
    LLAMA,
    LLAMA_8B,
    QWEN3_5,
    QWEN3_MOE,
    FineTuning,
    Iteration,
    Outcome,
    Problem,
)
from benchmarks.results.markdown import Results

_TASKS = ("SFT", "GRPO", "distillation")
_LENGTH = 2048
_FLOAT8 = "float8_e4m3fn"
_MODELS = {
    "Llama": (LLAMA, (8, _LENGTH), (*_TASKS, "packed SFT")),
    "Qwen3.5": (QWEN3_5, (4, 4096), _TASKS),
}
_FAMILIES = {
    "Gemma 3 1B, SFT": Problem(GEMMA3, "SFT", (8, _LENGTH)),
    "4 layers of gpt-oss-20b, SFT": Problem(GPT_OSS, "SFT", (4, _LENGTH)),
}
_TOKENS = (1024, 4096, 16_384, 65_536, 163_840)
_VOCABULARIES = (32_000, 128_256, 262_144)
# Each has a job, the options of `generate`, and whether every projection has an adapter.
SAMPLING_STEPS: dict[str, tuple[Any, ...]] = {
    "Qwen3 1.7B, 128 rows": (Iteration(), {}),
    "The same with `top_k=50`": (Iteration(), {"top_k": 50}),
    "The same with `top_p=0.95`": (Iteration(), {"top_p": 0.95}),
    "The same with LoRA of rank 16": (Iteration(), {}, True),
    "Qwen3.5 752M, 128 rows": (Iteration(QWEN3_5), {}),
    "Llama 8B, one row": (Iteration(LLAMA_8B, 1, 1), {}),
    "The same from 4 bits": (Iteration(LLAMA_8B, 1, 1, quantize="nf4"), {}),
    "Llama 8B, one row, in float8": (Iteration(LLAMA_8B, 1, 1, matmul_dtype=_FLOAT8), {}),
    "Qwen3 1.7B, 128 rows, in float8": (Iteration(matmul_dtype=_FLOAT8), {}),
}
FINE_TUNINGS = {
    "LoRA": FineTuning(),
    "QLoRA": FineTuning(quantize="nf4"),
    "QLoRA, one long row": FineTuning(shape=(1, 81_920), quantize="nf4", remat="offload"),
    "Every weight, with 8-bit moments": FineTuning(has_lora=False),
}
QUEUES = {
    "1,024 rows in 128 slots, in groups of 8": Iteration(prompts=128, completion=256),
    "The same, each with its own prompt": Iteration(prompts=1024, group=1, completion=256),
}
_SLOTS, _MOST_NEW_TOKENS = 128, 4096
# Two bfloat16 networks round differently at every layer.
_MOST_LOSS_GAP, _MOST_GRADIENT_GAP = 0.02, 0.3


def steps() -> Results:
    """Returns each model's figures for each task."""
    problems = {
        f"{name}, {task}": Problem(settings, task, shape)
        for name, (settings, shape, tasks) in _MODELS.items()
        for task in tasks
    }
    return _measure_by_name(problems)


def families() -> Results:
    """Returns the figures of fine-tuning Gemma 3 and gpt-oss."""
    return _measure_by_name(_FAMILIES)


def experts_step() -> Results:
    """Returns each library's figures for fine-tuning a mixture of experts."""
    with tempfile.TemporaryDirectory() as folder:
        return _measure([Problem(QWEN3_MOE, "SFT", (4, _LENGTH))], folder)[0]


def scaling() -> Results:
    """Returns Llama's SFT step against its tokens and vocabulary, with rematerialised layers."""
    base = Problem(LLAMA, "SFT", (8, _LENGTH), remat=True, is_tuned=False)
    problems = [base._replace(shape=(-(-each // _LENGTH), min(each, _LENGTH))) for each in _TOKENS]
    problems += [base._replace(settings=LLAMA | {"vocab_size": each}) for each in _VOCABULARIES]
    with tempfile.TemporaryDirectory() as folder:
        timed = _measure(problems, folder)
        with _process("with_flax") as call:
            most = call("most_tokens", base._replace(shape=(16, _LENGTH)), folder)
    points = [[size, each] for size, each in zip(_TOKENS + _VOCABULARIES, timed, strict=True)]
    return {"tokens": points[: len(_TOKENS)], "vocab": points[len(_TOKENS) :], "most_tokens": most}


def iteration() -> Results:
    """Returns the figures of sampling, and of a GRPO iteration in each library."""
    with _process("iteration") as call:
        results = {
            "steps": {name: call("step", *each) for name, each in SAMPLING_STEPS.items()},
            "queues": {
                name: call("queue", job, _SLOTS, _MOST_NEW_TOKENS) for name, job in QUEUES.items()
            },
            "whole": {"fusedjax": call("whole", Iteration())},
            "bandwidth": call("bandwidth"),
        }
    with _process("with_torch") as call:
        results["whole"]["transformers"] = call("iteration", Iteration())
    return results


def fine_tuning() -> Results:
    """Returns the figures of Llama 8B's steps on one card, and those of PEFT's."""
    with _process("fine_tuning") as call:
        timed = {name: call("measure", job) for name, job in FINE_TUNINGS.items()}
    with _process("with_torch") as call:
        return {"timed": timed, "peft": call("lora", FINE_TUNINGS["LoRA"])}


def compared(problem: Problem, outcomes: dict[str, Outcome | None]) -> Results:
    """Returns each library's figures, and stops the run if a first step differs from ours."""
    ours, timed = outcomes["fusedjax"], {}
    for name, each in outcomes.items():
        timed[name] = each and dict(each.figures)
        if ours and each and each is not ours:
            loss_gap = abs(each.loss / ours.loss - 1)
            gap = np.linalg.norm(each.gradient - ours.gradient) / np.linalg.norm(ours.gradient)
            if not (loss_gap <= _MOST_LOSS_GAP and gap <= _MOST_GRADIENT_GAP):
                raise SystemExit(
                    f"The results disagree: for {problem}, the loss of {name} is {loss_gap:.1e} "
                    f"from ours, and its gradient {gap:.1e}."
                )
            timed[name] = each.figures | {"gradient_gap": float(gap)}
    return timed


def _measure_by_name(problems: dict[str, Problem]) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        return {"timed": dict(zip(problems, _measure([*problems.values()], folder), strict=True))}


def _measure(problems: list[Problem], folder: str) -> list[Results]:
    with _process("with_flax") as call:
        in_flax = [call("measure", problem, folder) for problem in problems]
    with _process("with_torch") as call:
        peers = [{"transformers": call("measure", problem, folder)} for problem in problems]
    return [compared(each, a | b) for each, a, b in zip(problems, in_flax, peers, strict=True)]


@contextmanager
def _process(module: str) -> Iterator[Callable[..., Any]]:
    """Gives a way to call a module's functions in a new process."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        yield lambda *arguments: pool.submit(_call, module, *arguments).result()


def _call(module: str, function: str, *arguments: Any) -> Any:
    # One pool, taken at the start, has no gaps between its regions.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    jobs = [(job.settings["model_type"], *job[1:]) for job in arguments[:1]]
    print(f"{module}.{function}", *jobs, flush=True)
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
