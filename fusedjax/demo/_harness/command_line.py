"""The demo's options, and how it exits."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fusedjax import Axes
from fusedjax.demo import mesh
from fusedjax.demo._harness import comparison, experiments, plan, processes, side_by_side
from fusedjax.demo._harness.errors import DemoError

_EXPERIMENTS: dict[str, Callable[..., side_by_side.Experiment]] = {
    "grpo": experiments.sorting_with_grpo,
    "dpo": experiments.word_order_with_dpo,
    "distill": experiments.text_with_distillation,
}


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        mesh.request_devices(options.mesh, options.processes or 1)
        with (
            processes.joined(options.coordinator, options.processes, options.process_id),
            mesh.entered(options.mesh) as axes,
        ):
            _run(options, axes)
    except DemoError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run(options: argparse.Namespace, axes: Axes | None) -> None:
    given = {"steps": options.steps, "rows": options.batch_size, "file": options.text, "axes": axes}
    given = {name: each for name, each in given.items() if each}
    if options.demo is None:
        return comparison.run(options.architecture, options.model, **given)
    if options.model is not None:
        raise DemoError(
            f"--model is for the cross-entropy demo, and `{options.demo}` trains a small model of "
            f"its own. To use a checkpoint, copy the loop in fusedjax/demo/{options.demo}.py."
        )
    if options.demo == "grpo" and options.text is not None:
        raise DemoError("`grpo` makes its own prompts, and reads no text. Leave --text out.")
    side_by_side.run(_EXPERIMENTS[options.demo](options.architecture, **given))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fusedjax.demo",
        description="Trains a language model twice, with fusedjax's cross-entropy and with "
        "Optax's on whole logits, and compares loss, step time and memory.",
    )
    parser.add_argument(
        "demo",
        nargs="?",
        choices=list(_EXPERIMENTS),
        help="instead of cross-entropy, run this post-training loop, with fusedjax's loss and "
        "with whole logits",
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--architecture",
        choices=list(plan.ARCHITECTURES),
        default="llama",
        help="that of the small model with random weights (default: llama)",
    )
    model.add_argument(
        "--model",
        metavar="FOLDER_OR_HUB_ID",
        help="a checkpoint to fine-tune, such as HuggingFaceTB/SmolLM2-135M-Instruct "
        "(default: a small model with random weights)",
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="a text file to train on (default: the language reference that comes with Python)",
    )
    parser.add_argument(
        "--steps", type=_count, metavar="N", help="steps in each run (default: to suit the device)"
    )
    parser.add_argument(
        "--batch-size",
        type=_count,
        metavar="N",
        help="rows, prompts or pairs a step (default: to suit the device)",
    )
    parser.add_argument(
        "--mesh",
        type=mesh.parse,
        metavar="NAME=N,...",
        help=f"split the run over devices, along any of {', '.join(mesh.NAMES)}, such as "
        "data=2,fsdp=2,tensor=2; a CPU becomes that many virtual devices (default: one device)",
    )
    several = parser.add_argument_group(
        "several processes", "Start the same command in each, with its own --process-id."
    )
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--processes", type=_count, metavar="N", help="how many there are")
    several.add_argument("--process-id", type=int, metavar="I", help="from 0, which alone prints")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1. Received {text!r}.")
    return int(text)
