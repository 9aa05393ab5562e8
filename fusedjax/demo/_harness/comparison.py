"""The same training run with fusedjax's cross-entropy and with Optax's, side by side."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from fusedjax import Axes
from fusedjax._runtime.implementation import choose
from fusedjax.demo import mesh, training
from fusedjax.demo._harness import plan, text, tokens
from fusedjax.demo._harness.errors import DemoError, if_it_fits
from fusedjax.demo._harness.measurement import Measurement, measure
from fusedjax.models._common.decoder import Decoder

_ROWS: dict[str, Callable[[Measurement], str]] = {
    "Training loss, first step": lambda run: f"{run.losses[0]:.4f}",
    "Training loss, last step": lambda run: f"{run.losses[-1]:.4f}",
    "Held-out loss, before": lambda run: f"{run.held_out_before:.4f}",
    "Held-out loss, after": lambda run: f"{run.held_out_after:.4f}",
    "Step time, median": lambda run: f"{run.step_seconds * 1e3:,.1f} ms",
    "Step memory*": lambda run: f"{run.step_bytes / 2**20:,.0f} MiB" if run.step_bytes else "n/a",
    "Compile time": lambda run: f"{run.compile_seconds:.1f} s",
}


def run(
    architecture: str,
    checkpoint: str | None,
    file: Path | None,
    steps: int | None,
    rows: int | None,
    axes: Axes | None = None,
) -> None:
    """Trains twice from the same weights on the same batches, and prints the results."""
    corpus = text.builtin_text() if file is None else text.read_text(file)
    chosen = (
        plan.from_scratch(architecture, axes)
        if checkpoint is None
        else plan.fine_tuning(checkpoint, axes)
    )
    schedule = dataclasses.replace(
        chosen.schedule,
        steps=steps or chosen.schedule.steps,
        batch_size=mesh.batch_size(rows, chosen.schedule.batch_size),
    )
    mesh.check_length(schedule.length)
    model = chosen.make_model()
    ids = chosen.encode(model, corpus)
    data = tokens.hold_out(ids, schedule.batch_size, schedule.length, mesh.row_devices())
    source = text.name_of(file)
    print(_introduction(chosen.model_name, model, source, ids, schedule), flush=True)

    fused = if_it_fits(lambda: measure("fusedjax", model, training.fused_loss, schedule, *data))
    if fused is None:
        raise DemoError(
            f"A step of {schedule.batch_size} rows does not fit in the device's memory. Pass a "
            "smaller --batch-size, or a smaller --model."
        )
    plain = if_it_fits(
        lambda: measure("Optax", chosen.make_model(), training.plain_loss, schedule, *data)
    )
    print(report(fused, plain))


def report(fused: Measurement, plain: Measurement | None) -> str:
    """Returns the closing table. `plain` is `None` if it ran out of memory."""
    lines = ["", f"{'':26}{'fusedjax':>14}{'Optax':>14}"]
    for label, cell in _ROWS.items():
        lines.append(f"{label:26}{cell(fused):>14}{cell(plain) if plain else '-':>14}")
    lines += ["* What the compiled step needs besides the weights and optimizer state.", ""]
    if plain is None:
        lines.append("Optax's whole logits did not fit in memory. Try a smaller --batch-size.")
    else:
        gaps = np.abs(np.subtract(fused.losses, plain.losses))
        lines.append(
            f"Largest gap between the two loss curves: {gaps.max():.1e}, "
            f"at step {gaps.argmax() + 1} of {len(gaps)}."
        )
    return "\n".join(lines)


def _introduction(
    name: str, model: Decoder, source: str, ids: np.ndarray, schedule: plan.Schedule
) -> str:
    parameters = sum(leaf.size for leaf in jax.tree.leaves(model))
    choice = choose(None, model.dtype)
    logits_bytes = 4 * schedule.batch_size * schedule.length * model.config.vocab_size
    return (
        f"Model:          {name}, {parameters / 1e6:,.1f}M parameters, "
        f"vocabulary {model.config.vocab_size:,}\n"
        f"Text:           {source}, {len(ids):,} tokens, {len(np.unique(ids)):,} distinct\n"
        f"Steps:          {schedule.steps:,} of {schedule.batch_size} x {schedule.length} tokens, "
        f"in {model.dtype} on {mesh.describe()}\n"
        f"Whole logits:   {logits_bytes / 2**20:,.0f} MiB a step in float32\n"
        f"Implementation: {choice.name}, because {choice.reason}\n"
    )
