"""Fine-tunes a model on conversations or text. Only the assistant's tokens count."""

from typing import Any

import jax

import fusedjax
from common import batches, options, rows, training
from common.chat import Chat
from common.run import Run


def loss_fn(model: Any, batch: batches.Rows, count: Any) -> tuple[jax.Array, training.Metrics]:
    """Returns a micro-batch's share of the mean over `count` tokens."""
    hidden = model(batch.tokens, segment_ids=batch.segment_ids)
    return fusedjax.linear_cross_entropy(hidden, model.head, batch.labels(), denominator=count), {}


def train(args: Any) -> None:
    chat = Chat(args.model, args.length, args.today)
    data, held_out = (
        batches.fill_rows([each for example in part for each in example], args.length)
        for part in rows.load(args, chat.demonstration)
    )
    steps = batches.count_steps(args, data)
    model, optimizer = training.model_and_optimizer(args, steps)
    run = Run(args, steps, model, optimizer)

    def evaluate() -> None:
        if run.evaluates():
            parts, count = batches.micro_batches(args, held_out)
            run.log_held_out(training.evaluate(loss_fn, model, parts, count))

    evaluate()
    for step in run.steps():
        parts, count = batches.micro_batches(args, batches.of_step(args, data, step))
        metrics = training.train_step(loss_fn, model, optimizer, parts, count)
        run.log(metrics, tokens=sum((each.segment_ids != 0).sum() for each in parts))
        evaluate()
    run.finish(chat.tokenizer)


if __name__ == "__main__":
    options.launch(options.parser(__doc__, "packed rows", learning_rate=2e-5), train)
