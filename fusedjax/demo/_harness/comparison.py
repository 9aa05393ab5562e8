"""The same training run with fusedjax's cross-entropy and with Optax's, side by side."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fusedjax import Axes
from fusedjax.demo import mesh, training
from fusedjax.demo._harness import plan, text, tokens
from fusedjax.demo._harness.errors import DemoError
from fusedjax.demo._harness.side_by_side import Experiment, Run, train_twice

_evaluate = jax.jit(training.fused_loss)


def run(
    architecture: str,
    checkpoint: str | None,
    steps: int | None = None,
    rows: int | None = None,
    file: Path | None = None,
    axes: Axes | None = None,
) -> None:
    """Trains a new model or else a checkpoint, and prints the results."""
    source, corpus = text.load(file)
    chosen = (
        plan.from_scratch(architecture, axes)
        if checkpoint is None
        else plan.fine_tuning(checkpoint, axes)
    )
    steps, length = steps or chosen.steps, chosen.length
    rows = mesh.batch_size(rows, chosen.rows)
    mesh.check_length(length)
    untrained = [model := chosen.make_model()]
    size, vocab_size = sum(leaf.size for leaf in jax.tree.leaves(model)), model.config.vocab_size
    if checkpoint is None:
        ids = tokens.encode_words(corpus, vocab_size)
    elif (tokenizer := dict(model.origin.companions).get("tokenizer.json")) is not None:
        ids = tokens.encode_pretrained(corpus, tokenizer, vocab_size)
    else:
        raise DemoError(f"--model must have a tokenizer.json, and {checkpoint} has none.")
    train_tokens, held_out = tokens.hold_out(ids, rows, length, mesh.row_devices())
    batches = functools.partial(tokens.batches, train_tokens, steps, rows, length)

    def start() -> Any:
        model = untrained.pop() if untrained else chosen.make_model()
        return model, training.make_optimizer(model, chosen.learning_rate, steps)

    experiment = Experiment(
        description={
            "Model": f"{chosen.name}, {size / 1e6:,.1f}M parameters, vocabulary {vocab_size:,}",
            "Text": f"{source}, {len(ids):,} tokens, {len(np.unique(ids)):,} distinct",
            "Steps": plan.describe_steps(steps, f"{rows} x {length} tokens"),
            "Whole logits": f"{4 * rows * length * vocab_size / 2**20:,.0f} MiB a step in float32",
        },
        steps=steps,
        start=start,
        train=lambda model, optimizer, loss_fn: _one_behind(
            training.train(model, optimizer, batches(), loss_fn)
        ),
        losses=(training.fused_loss, training.plain_loss),
        curve=("loss", "loss"),
        evaluate=lambda model: {"Held-out loss": float(_evaluate(model, held_out))},
        lower=lambda model, optimizer, loss_fn: training.train_step.lower(
            model, optimizer, np.zeros((rows, length), np.int32), loss_fn
        ),
    )
    too_large = (
        f"A step of {rows} rows does not fit in the device's memory. Pass a smaller --batch-size, "
        "or a smaller --model."
    )
    print(_report(*train_twice(experiment, "Optax", too_large)))


def _one_behind(steps: Iterator[tuple[Any, jax.Array]]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Starts the next step before each loss is read, so the device never waits for Python."""
    model, previous = next(steps)
    for model, loss in steps:
        yield model, {"loss": previous}
        previous = loss
    yield model, {"loss": previous}


def _report(fused: Run, plain: Run | None) -> str:
    lines = ["", f"{'':26}{'fusedjax':>14}{'Optax':>14}"]
    for label, cell in _cells(fused).items():
        lines.append(f"{label:26}{cell:>14}{_cells(plain)[label] if plain else '-':>14}")
    lines += ["* What the compiled step needs besides the weights and optimizer state.", ""]
    if plain is None:
        lines.append("Optax's whole logits did not fit in memory. Try a smaller --batch-size.")
    else:
        gaps = np.abs(np.subtract(fused.curve, plain.curve))
        lines.append(
            f"Largest gap between the two loss curves: {gaps.max():.1e}, "
            f"at step {gaps.argmax() + 1} of {len(gaps)}."
        )
    return "\n".join(lines)


def _cells(run: Run) -> dict[str, str]:
    return {
        "Training loss, first step": f"{run.curve[0]:.4f}",
        "Training loss, last step": f"{run.curve[-1]:.4f}",
        **{label: cell for label, cell in run.cells.items() if label != "Step memory"},
        "Step memory*": run.cells.get("Step memory", "n/a"),
        "Compile time": f"{run.compile_seconds:.1f} s",
    }
