"""Runs the training loop with a progress bar, and measures it."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from fusedjax.demo import training
from fusedjax.demo._harness import tokens
from fusedjax.demo._harness.errors import DemoError
from fusedjax.demo._harness.plan import Schedule

_evaluate = jax.jit(training.fused_loss)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What one run gave.

    Attributes:
        losses: The training loss at each step.
        held_out_before: The loss on text that is not trained on, before the first step.
        held_out_after: The same after the last step.
        step_seconds: The median time of a step.
        compile_seconds: The time to trace and compile the step.
        step_bytes: What the compiled step needs besides the weights and optimizer state, if the
            backend says.
    """

    losses: list[float]
    held_out_before: float
    held_out_after: float
    step_seconds: float
    compile_seconds: float
    step_bytes: int | None


def measure(
    name: str,
    model: nnx.Module,
    loss_fn: training.LossFn,
    schedule: Schedule,
    train_tokens: np.ndarray,
    held_out: np.ndarray,
) -> Measurement:
    """Trains `model`, whose arrays are used up."""
    shape = schedule.batch_size, schedule.length
    batches = tokens.batches(train_tokens, schedule.steps, *shape)
    optimizer = training.make_optimizer(model, schedule.learning_rate, schedule.steps)
    print(f"{name}: compiling...", flush=True)
    held_out_before = float(_evaluate(model, held_out))

    start = time.perf_counter()
    # The loop's own call finds this in JAX's cache.
    lowered = training.train_step.lower(model, optimizer, np.zeros(shape, np.int32), loss_fn)
    memory = lowered.compile().memory_analysis()
    times, losses = [time.perf_counter()], []

    def dispatched_losses() -> Iterator[jax.Array]:
        nonlocal model
        for model, loss in training.train(model, optimizer, batches, loss_fn):  # noqa: B007, B020
            yield loss

    with tqdm(total=schedule.steps, desc=name, unit="step", mininterval=0.5) as progress:
        for loss in _one_behind(dispatched_losses()):
            losses.append(float(loss))
            times.append(time.perf_counter())
            if not math.isfinite(losses[-1]):
                raise DemoError(f"The loss with {name} became {losses[-1]} at step {len(losses)}.")
            progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            progress.update()

    return Measurement(
        losses=losses,
        held_out_before=held_out_before,
        held_out_after=float(_evaluate(model, held_out)),
        step_seconds=statistics.median(b - a for a, b in itertools.pairwise(times)),
        compile_seconds=times[0] - start,
        step_bytes=None if memory is None else memory.temp_size_in_bytes,
    )


def _one_behind(losses: Iterator[jax.Array]) -> Iterator[jax.Array]:
    """Starts the next step before each loss is read, so the device never waits for Python."""
    previous = next(losses)
    for loss in losses:
        yield previous
        previous = loss
    yield previous
