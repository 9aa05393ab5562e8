"""Teaches a model to prefer chosen answers to rejected ones, more than it did at the start."""

from typing import Any, NamedTuple

import jax
import numpy as np

import fusedjax
from common import batches, options, rows, training
from common.chat import Chat, Sequence
from common.run import Run
from fusedjax import models, objectives


class Pairs(NamedTuple):
    """Packed pairs, in which each prompt lies once, and `[pairs, 2, length]` of their answers."""

    packing: fusedjax.Packing
    counts: np.ndarray


def as_batch(pairs: list[list[Sequence]], size: int, length: int) -> Pairs:
    arrays = batches.as_arrays([[each] for pair in pairs for each in pair], 2 * size, length)
    tokens, is_real, counts = (each.reshape(size, 2, length) for each in arrays)
    return Pairs(batches.packed(tokens, is_real, length), counts)


def train(args: Any) -> None:
    chat = Chat(args.model, args.length, args.today)
    data, held_out = rows.load(args, chat.pair)
    steps = batches.count_steps(args, data)
    model, optimizer = training.model_and_optimizer(args, steps)
    reference, objective = training.load_reference(args), objectives.dpo(beta=args.beta)
    run = Run(args, steps, model, optimizer)

    def loss_fn(model: Any, batch: Pairs, reference: Any, count: Any) -> tuple[jax.Array, Any]:
        """Returns a micro-batch's share of the means over `count` pairs."""
        packing, reference = batch.packing, reference or models.without_adapters(model)
        labels = fusedjax.shift_labels(packing.unpack(packing.tokens), where=batch.counts)
        before = fusedjax.linear_log_probs(reference(packing), reference.head, labels)
        loss, means = fusedjax.linear_preference_loss(
            model(packing), model.head, labels, objective, ref_log_probs=before, denominator=count
        )
        share = batch.counts.any((1, 2)).sum() / count
        return loss, {name: share * each for name, each in means.items()}

    def micro_batches(pairs: list[Any]) -> list[Pairs]:
        parts = batches.in_parts(pairs, args.batch_size)
        return [as_batch(each, args.batch_size, args.length) for each in parts]

    def evaluate() -> None:
        if run.evaluates():
            parts, count = micro_batches(held_out), float(len(held_out))
            run.log_held_out(training.evaluate(loss_fn, model, parts, reference, count))

    evaluate()
    for step in run.steps():
        pairs = batches.of_step(args, data, step)
        parts, count = micro_batches(pairs), float(len(pairs))
        metrics = training.train_step(loss_fn, model, optimizer, parts, reference, count)
        run.log(metrics, tokens=sum(len(each.tokens) for pair in pairs for each in pair))
        evaluate()
    run.finish(chat.tokenizer)


if __name__ == "__main__":
    flags = options.parser(__doc__, "pairs", learning_rate=1e-6)
    beta = options.at_least(1e-6, float)
    flags.add_argument("--beta", type=beta, default=0.1, help="how near to stay to the start")
    options.launch(flags, train)
