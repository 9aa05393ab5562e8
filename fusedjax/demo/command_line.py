"""The demo's options, and how it exits."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fusedjax.demo import comparison
from fusedjax.demo.errors import DemoError


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the demo with the options in `argv`, by default the process's own."""
    options = _parser().parse_args(argv)
    try:
        comparison.run(options.model, options.text, options.steps, options.batch_size)
    except DemoError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fusedjax.demo",
        description="Trains a language model twice, with fusedjax's cross-entropy and with "
        "Optax's on whole logits, and compares loss, step time and memory.",
    )
    parser.add_argument(
        "--model",
        metavar="FOLDER_OR_HUB_ID",
        help="a checkpoint to fine-tune, such as HuggingFaceTB/SmolLM2-135M-Instruct "
        "(default: a small Llama with random weights)",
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
        "--batch-size", type=_count, metavar="N", help="rows a step (default: to suit the device)"
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1. Received {text!r}.")
    return int(text)
