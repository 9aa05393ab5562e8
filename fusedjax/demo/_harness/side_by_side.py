"""Runs a training loop with fusedjax's loss and with whole logits, and compares the two."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from fusedjax._runtime.default_device import default_dtype
from fusedjax._runtime.implementation import choose
from fusedjax.demo._harness.errors import TOO_LARGE, DemoError, if_it_fits
from fusedjax.models._common.decoder import Decoder

_STRETCHES = 10
# Curves follow each other if no two means differ by more than this share of their whole range.
_TOLERANCE = 0.1


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A loop, and how to judge it. Each function gives the same result on every call.

    Attributes:
        description: The lines of the introduction, by label.
        steps: How many times `train` yields.
        start: Returns a new model and its optimizer.
        train: `(model, optimizer, loss_fn)` to the model and metrics after each step.
        losses: fusedjax's `loss_fn`, and the one with whole logits.
        curve: The metric to follow, and its name in the report.
        evaluate: A model's figures on held-out data, by label.
        lower: `(model, optimizer, loss_fn)` to the lowered step, if its memory is of interest.
        is_sampled: Whether the model trains on its own samples.
    """

    description: dict[str, str]
    steps: int
    start: Callable[[], tuple[Decoder, nnx.Optimizer]]
    train: Callable[[Decoder, nnx.Optimizer, Any], Iterator[tuple[Decoder, dict[str, Any]]]]
    losses: tuple[Any, Any]
    curve: tuple[str, str]
    evaluate: Callable[[Decoder], dict[str, float]]
    lower: Callable[[Decoder, nnx.Optimizer, Any], jax.stages.Lowered] | None = None
    is_sampled: bool = False


@dataclasses.dataclass(frozen=True)
class Run:
    """The followed metric at each step, and the report's other cells by label."""

    curve: list[float]
    cells: dict[str, str]
    compile_seconds: float = 0.0


def run(experiment: Experiment) -> None:
    """Runs a post-training loop, and prints the results."""
    fused, plain = train_twice(experiment, "whole logits", TOO_LARGE)
    print(report(experiment.curve[1], fused, plain, experiment.is_sampled))


def train_twice(experiment: Experiment, rival: str, too_large: str) -> tuple[Run, Run | None]:
    """Trains from the same weights on the same data. The rival's run may not fit in memory."""
    choice = choose(None, default_dtype())
    lines = experiment.description | {"Implementation": f"{choice.name}, because {choice.reason}"}
    print(*(f"{label + ':':16}{text}" for label, text in lines.items()), "", sep="\n", flush=True)

    fused_loss, plain_loss = experiment.losses
    fused = if_it_fits(lambda: _measure("fusedjax", experiment, fused_loss))
    if fused is None:
        raise DemoError(too_large)
    return fused, if_it_fits(lambda: _measure(rival, experiment, plain_loss))


def report(name: str, fused: Run, plain: Run | None, is_sampled: bool = False) -> str:
    """Returns the closing table. `plain` is `None` if it ran out of memory."""

    def line(label: str, left: str, right: str) -> str:
        return f"{label:40}{left:>12}{right:>14}"

    steps = len(fused.curve)
    stretches = np.array_split(np.arange(steps), min(_STRETCHES, steps))
    curves = np.array([fused.curve, plain.curve if plain else fused.curve])
    means = np.stack([curves[:, stretch].mean(1) for stretch in stretches], axis=1)
    lines = ["", line("", "fusedjax", "whole logits")]
    for stretch, (left, right) in zip(stretches, means.T, strict=True):
        label = f"{name}, steps {stretch[0] + 1} to {stretch[-1] + 1}"
        lines.append(line(label, f"{left:.4f}", f"{right:.4f}" if plain else "-"))
    for label, cell in fused.cells.items():
        lines.append(line(label, cell, plain.cells[label] if plain else "-"))
    if plain is None:
        return "\n".join([*lines, "", "Whole logits did not fit. Try a smaller --batch-size."])

    gap = np.abs(means[0] - means[1]).max()
    # A short run has almost no range, so rounding is allowed for too.
    is_close = gap <= _TOLERANCE * np.ptp(curves) + 1e-4
    verdict = (
        f"The curves {'follow each other' if is_close else 'part'}: these means differ by at most "
        f"{gap:.1e}, and single steps by {np.abs(curves[0] - curves[1]).max():.1e}."
    )
    if is_sampled and not is_close:
        verdict += "\nOnce rounding changes one sampled token, the runs train on different data."
    return "\n".join([*lines, "", verdict])


def _measure(name: str, experiment: Experiment, loss_fn: Any) -> Run:
    print(f"{name}: compiling...", flush=True)
    model, optimizer = experiment.start()
    before = experiment.evaluate(model)
    memory, start = None, time.perf_counter()
    if experiment.lower is not None:
        # The loop's own call finds this in JAX's cache.
        memory = experiment.lower(model, optimizer, loss_fn).compile().memory_analysis()

    metric, label = experiment.curve
    curve, times = [], [time.perf_counter()]
    with tqdm(total=experiment.steps, desc=name, unit="step", mininterval=0.5) as progress:
        for model, metrics in experiment.train(model, optimizer, loss_fn):  # noqa: B007, B020
            curve.append(float(metrics[metric]))
            if not math.isfinite(loss := float(metrics["loss"])):
                raise DemoError(f"The loss with {name} became {loss} at step {len(curve)}.")
            times.append(time.perf_counter())
            progress.set_postfix_str(f"{label} {curve[-1]:.3f}", refresh=False)
            progress.update()

    cells: dict[str, str] = {}
    for label, after in experiment.evaluate(model).items():
        cells |= {f"{label}, before": f"{before[label]:.4f}", f"{label}, after": f"{after:.4f}"}
    seconds = statistics.median(b - a for a, b in itertools.pairwise(times))
    cells["Step time, median"] = f"{seconds * 1e3:,.1f} ms"
    if memory is not None and memory.temp_size_in_bytes:
        cells["Step memory"] = f"{memory.temp_size_in_bytes / 2**20:,.0f} MiB"
    return Run(curve, cells, times[0] - start)
