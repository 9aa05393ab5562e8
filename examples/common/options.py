"""The flags that every example takes."""

import argparse
import math
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from fusedjax.demo import mesh

# The file of the output folder that holds when its run began
STARTED = "started.txt"


class Mistake(Exception):
    """Something that the user can put right. It is reported without a traceback."""


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}. Received {text}.")
        return value

    return number


def parser(description: str | None, unit: str, learning_rate: float) -> argparse.ArgumentParser:
    """`unit` is what a batch is counted in."""
    style = argparse.ArgumentDefaultsHelpFormatter
    flags = argparse.ArgumentParser(description=description, formatter_class=style)
    add, count = flags.add_argument, at_least(1)
    add("model", help="a checkpoint's folder, or its id on the Hugging Face Hub")
    add("data", type=Path, help="a JSONL or Parquet file")
    add("output", type=Path, help="the folder for the model, the logs and the checkpoints")
    add("--length", type=at_least(2), default=1024, help="the most tokens of a sequence")
    add("--batch-size", type=count, default=4, help=f"the {unit} of a micro-batch")
    add("--accumulate", type=count, default=1, help="the micro-batches of a step")
    add("--epochs", type=at_least(0, float), default=1.0, help="the passes over the data")
    add("--steps", type=count, help="the steps to take, in place of --epochs")
    add("--learning-rate", type=at_least(0, float), default=learning_rate, help="at its peak")
    add("--held-out", type=at_least(0, float), default=0.05, help="the share to evaluate on")
    add("--most-held-out", type=count, default=512, help="the most rows to evaluate on")
    add("--evaluate-every", type=count, default=100, help="in steps")
    add("--save-every", type=count, default=100, help="in steps")
    add("--skip-bad-rows", action="store_true", help="report bad rows, and go on without them")
    add("--lora-rank", type=count, help="train adapters of this rank, and not all the weights")
    add("--merge", action="store_true", help="save whole weights, with the adapters added in")
    add("--four-bit", action="store_true", help="hold the frozen weights in 4 bits")
    add("--float8", action="store_true", help="run the layers' projections in float8")
    add("--remat", action="store_true", help="recompute the layers, to save memory")
    add("--mesh", type=mesh.parse, help="such as data=2,fsdp=2,sequence=1,tensor=2")
    add("--seed", type=at_least(0), default=0, help="for the order of the data, and every draw")
    return flags


def launch(flags: argparse.ArgumentParser, train: Callable[[Any], None]) -> None:
    """Calls `train` on the mesh that the flags ask for, whose `Axes` it finds in `args.axes`."""
    args = flags.parse_args()
    if (args.four_bit or args.merge) and args.lora_rank is None:
        flags.error("--four-bit and --merge go with adapters. Add --lora-rank 16.")
    if args.held_out >= 1:
        flags.error(f"--held-out is a share, which must be below 1. Received {args.held_out:g}.")
    # Some chat templates print the date, and a run that goes on tomorrow must read the same text.
    try:
        args.today = datetime.fromisoformat((args.output / STARTED).read_text().strip())
    except FileNotFoundError:
        args.today = datetime.now()
    except (OSError, ValueError) as error:
        flags.error(f"{args.output / STARTED} must hold the date of a run in that folder: {error}")
    try:
        mesh.request_devices(args.mesh, processes=1)
        with mesh.entered(args.mesh) as args.axes:
            mesh.check_length(args.length)
            mesh.batch_size(args.batch_size, args.batch_size)
            train(args)
    except (Mistake, mesh.DemoError) as error:
        flags.exit(2, f"{flags.prog}: error: {error}\n")
