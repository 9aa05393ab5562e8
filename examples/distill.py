"""Brings a model's next-token distributions near a teacher's, on the assistant's tokens."""

from typing import Any

import jax

import fusedjax
from common import batches, options, rows, training
from common.chat import Chat
from common.run import Run
from fusedjax import objectives

OBJECTIVES = {
    "forward_kl": objectives.forward_kl(),
    "reverse_kl": objectives.reverse_kl(),
    "jsd": objectives.jsd(),
}


def train(args: Any) -> None:
    chat = Chat(args.model, args.length, args.today)
    teachers = Chat(args.teacher, args.length, args.today).tokenizer
    if chat.tokenizer.get_vocab() != teachers.get_vocab():
        raise options.Mistake(f"The teacher must have the vocabulary of {args.model}.")
    data, held_out = (
        batches.fill_rows([each for example in part for each in example], args.length)
        for part in rows.load(args, chat.demonstration)
    )
    steps = batches.count_steps(args, data)
    model, optimizer = training.model_and_optimizer(args, steps)
    teacher = training.load_model(args, args.teacher, is_trained=False)
    run = Run(args, steps, model, optimizer)
    # Two models of one tokenizer may pad their heads to different widths.
    vocab_size = min(model.config.vocab_size, teacher.config.vocab_size)

    def head_of(model: Any) -> fusedjax.Head:
        head = model.head
        make: Any = fusedjax.Head.tied if head.is_tied else fusedjax.Head
        return make(head.kernel, softcap=head.softcap, vocab_size=vocab_size, axes=head.axes)

    def loss_fn(model: Any, batch: batches.Rows, teacher: Any, count: Any) -> tuple[jax.Array, Any]:
        """Returns a micro-batch's share of the mean over `count` tokens."""
        hidden, target = (
            each(batch.tokens, segment_ids=batch.segment_ids) for each in (model, teacher)
        )
        return fusedjax.linear_distillation_loss(
            hidden,
            head_of(model),
            fusedjax.Teacher(target, head_of(teacher)),
            batch.labels(),
            OBJECTIVES[args.objective],
            denominator=count,
        )

    def evaluate() -> None:
        if run.evaluates():
            parts, count = batches.micro_batches(args, held_out)
            run.log_held_out(training.evaluate(loss_fn, model, parts, teacher, count))

    evaluate()
    for step in run.steps():
        parts, count = batches.micro_batches(args, batches.of_step(args, data, step))
        metrics = training.train_step(loss_fn, model, optimizer, parts, teacher, count)
        run.log(metrics, tokens=sum((each.segment_ids != 0).sum() for each in parts))
        evaluate()
    run.finish(chat.tokenizer)


if __name__ == "__main__":
    flags = options.parser(__doc__, "packed rows", learning_rate=2e-5)
    flags.add_argument("--teacher", required=True, help="a checkpoint with the same vocabulary")
    flags.add_argument("--objective", choices=OBJECTIVES, default="forward_kl", help="to lower")
    options.launch(flags, train)
