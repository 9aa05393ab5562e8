"""The models, data and sizes that the three post-training loops are shown on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from fusedjax import Axes, models
from fusedjax.demo import distill, dpo, grpo, mesh, training
from fusedjax.demo._harness import plan, sorting, text, tokens, whole_logits
from fusedjax.demo._harness.errors import TOO_LARGE, DemoError, if_it_fits
from fusedjax.demo._harness.side_by_side import Experiment
from fusedjax.models._common.decoder import Decoder

_VOCAB_SIZE = 4096
_LENGTH = 32
_HELD_OUT_ROWS = 64


def sorting_with_grpo(
    architecture: str, steps: int = 200, rows: int | None = None, axes: Axes | None = None
) -> Experiment:
    """A model learns to sort digits from rewards alone. `rows` counts prompts."""
    rows = mesh.batch_size(rows, 32, rows_each=grpo.GROUP_SIZE // grpo.MINI_BATCHES)
    config = plan.model_config(
        architecture, len(sorting.SYMBOLS), hidden_size=32, layers=2, heads=4
    )
    # Small weights and a head of its own make the first policy nearly uniform, so it explores.
    config |= {"initializer_range": 0.05, "tie_word_embeddings": False, "eos_token_id": sorting.END}
    prompts, prompt_mask = held_out = next(sorting.prompts(1, rows * grpo.GROUP_SIZE, seed=1))
    mesh.check_length(prompts.shape[1] + grpo.MAX_NEW_TOKENS)

    def evaluate(model: Decoder) -> dict[str, float]:
        answers, mask, _ = models.generate(
            model,
            prompts,
            None,
            max_new_tokens=grpo.MAX_NEW_TOKENS,
            segment_ids=prompt_mask,
            temperature=0,
        )
        rewards = map(sorting.reward, grpo.unpadded(*held_out), grpo.unpadded(answers, mask))
        return {"Greedy answers wholly right": float(np.mean([each == 1 for each in rewards]))}

    return Experiment(
        description={
            "Model": _describe(architecture, config),
            "Task": f"sort {sorting.FEWEST_DIGITS} to {sorting.MOST_DIGITS} digits and stop; "
            "the reward is the share of places that are right",
            "Steps": plan.describe_steps(steps, f"{rows} prompts x {grpo.GROUP_SIZE} completions"),
        },
        steps=steps,
        start=_starter(config, 5e-3, steps * grpo.MINI_BATCHES, axes),
        train=lambda model, optimizer, loss_fn: grpo.train(
            model,
            optimizer,
            sorting.prompts(steps, rows),
            sorting.reward,
            jax.random.key(0),
            loss_fn,
        ),
        losses=(grpo.fused_loss, whole_logits.grpo_loss),
        curve=("reward", "Reward"),
        evaluate=evaluate,
        is_sampled=True,
    )


def word_order_with_dpo(
    architecture: str,
    steps: int = 50,
    rows: int | None = None,
    file: Path | None = None,
    axes: Axes | None = None,
) -> Experiment:
    """A model learns to prefer real text to the same words shuffled. `rows` counts pairs."""
    rows = mesh.batch_size(rows, 32)
    config = plan.model_config(architecture, _VOCAB_SIZE, hidden_size=64, layers=2, heads=2)
    source, train_tokens, held_out = _words(file)
    start = _starter(config, 1e-2, steps, axes)
    reference, _ = start()

    def packed(rows: Any, seed: int = 0) -> Any:
        length = 2 * _LENGTH - _LENGTH // 4  # A quarter of each row is its prompt.
        return (dpo.as_batch(*each, length) for each in tokens.shuffled_pairs(rows, seed))

    held_out_pairs = next(packed([held_out], seed=1))

    def batches() -> Any:
        return packed(tokens.batches(train_tokens, steps, rows, _LENGTH))

    def evaluate(model: Decoder) -> dict[str, float]:
        _, metrics = jax.jit(dpo.fused_loss)(model, reference, held_out_pairs)
        return {f"Held-out {name}": float(metrics[name]) for name in ("margin", "accuracy")}

    return Experiment(
        description={
            "Model": _describe(architecture, config),
            "Task": "prefer a text's real continuation to the same words shuffled",
            "Text": source,
            "Steps": plan.describe_steps(steps, f"{rows} pairs x {_LENGTH} tokens"),
        },
        steps=steps,
        start=start,
        train=lambda model, optimizer, loss_fn: dpo.train(model, optimizer, batches(), loss_fn),
        losses=(dpo.fused_loss, whole_logits.dpo_loss),
        curve=("margin", "Margin"),
        evaluate=evaluate,
        lower=lambda model, optimizer, loss_fn: dpo.train_step.lower(
            model, optimizer, reference, next(batches()), loss_fn
        ),
    )


def text_with_distillation(
    architecture: str,
    steps: int = 40,
    rows: int | None = None,
    file: Path | None = None,
    axes: Axes | None = None,
) -> Experiment:
    """Trains a teacher on a text, for a smaller student to learn from."""
    rows = mesh.batch_size(rows, 64)
    config = plan.model_config(architecture, _VOCAB_SIZE, hidden_size=32, layers=1, heads=2)
    teacher_config = plan.model_config(architecture, _VOCAB_SIZE, hidden_size=64, layers=2, heads=2)
    source, train_tokens, held_out = _words(file)
    start = _starter(config, 3e-2, steps, axes)
    print("teacher: compiling...", flush=True)
    teacher = if_it_fits(lambda: _trained(teacher_config, 2 * steps, rows, train_tokens, axes))
    if teacher is None:
        raise DemoError(TOO_LARGE)

    def batches() -> Any:
        return tokens.batches(train_tokens, steps, rows, _LENGTH)

    def evaluate(student: Decoder) -> dict[str, float]:
        _, metrics = jax.jit(distill.fused_loss)(student, teacher, held_out)
        return {
            "Held-out KL from the teacher": float(metrics["soft_loss"]),
            "Held-out cross-entropy": float(metrics["hard_loss"]),
        }

    teacher_loss = float(jax.jit(training.fused_loss)(teacher, held_out))
    return Experiment(
        description={
            "Teacher": f"{_describe(architecture, teacher_config)}, "
            f"held-out cross-entropy {teacher_loss:.4f}",
            "Student": _describe(architecture, config),
            "Text": source,
            "Steps": plan.describe_steps(steps, f"{rows} x {_LENGTH} tokens"),
        },
        steps=steps,
        start=start,
        train=lambda student, optimizer, loss_fn: distill.train(
            student, optimizer, teacher, batches(), loss_fn
        ),
        losses=(distill.fused_loss, whole_logits.distillation_loss),
        curve=("soft_loss", "KL from the teacher"),
        evaluate=evaluate,
        lower=lambda student, optimizer, loss_fn: distill.train_step.lower(
            student, optimizer, teacher, next(batches()), loss_fn
        ),
    )


def _starter(
    config: dict[str, Any], learning_rate: float, updates: int, axes: Axes | None
) -> Callable[[], tuple[Decoder, nnx.Optimizer]]:
    mesh.check_model(config)

    def start() -> tuple[Decoder, nnx.Optimizer]:
        model = models.from_config(config, rngs=nnx.Rngs(0), axes=axes)
        return model, training.make_optimizer(model, learning_rate, updates)

    # One program compiles sooner than one for each initialiser and shape. But under `jit`, on an
    # Auto mesh, the optimizer's zeros would not be split as the weights are.
    return jax.jit(start) if axes is None else start


def _trained(config: Any, steps: int, rows: int, ids: np.ndarray, axes: Axes | None) -> Any:
    model, optimizer = _starter(config, 1e-2, steps, axes)()
    batches = tokens.batches(ids, steps, rows, _LENGTH)
    results = training.train(model, optimizer, batches, training.fused_loss)
    with tqdm(results, "teacher", steps, unit="step", mininterval=0.5) as progress:
        for model, loss in progress:  # noqa: B007
            progress.set_postfix_str(f"loss {float(loss):.3f}", refresh=False)
    return model


def _words(file: Path | None) -> tuple[str, np.ndarray, np.ndarray]:
    """Returns a line about the text, the tokens to train on, and the held-out rows."""
    mesh.check_length(_LENGTH)
    name, corpus = text.load(file)
    ids = tokens.encode_words(corpus, _VOCAB_SIZE)
    source = f"{name}, {len(ids):,} tokens"
    return source, *tokens.hold_out(ids, _HELD_OUT_ROWS, _LENGTH, mesh.row_devices())


def _describe(architecture: str, config: dict[str, Any]) -> str:
    return (
        f"a {plan.ARCHITECTURES[architecture]} of depth {config['num_hidden_layers']} and width "
        f"{config['hidden_size']}, vocabulary {config['vocab_size']:,}"
    )
