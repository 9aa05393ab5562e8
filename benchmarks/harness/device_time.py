"""Time spent in kernels. A layer takes less than the host needs to launch it and wait for it."""

import pathlib
import random
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from benchmarks.harness.measure import Contender

_ROUNDS, _CALLS_A_TURN = 5, 4
# The profiler's clocks for the host and the card differ by much less than this.
_MARGIN_SECONDS = 0.001
_PREFIX = "turn of contender "
_TENSOR_CORES = re.compile("nvjet|gemm|xmma|cutlass|cudnn")


class Event(NamedTuple):
    """A kernel, a copy, or a contender's turn, with its start and length in nanoseconds."""

    name: str
    start: float
    length: float


def race_on_device(contenders: Sequence[Contender]) -> dict[str, dict[str, float]]:
    """Returns each one's figures, with the median time of a call's kernels and copies.

    `other_ms` leaves out those on tensor cores, whose time swings with the card's power limit.
    """
    figures = {}
    for contender, turns in zip(contenders, kernels_of_turns(contenders), strict=True):
        if not (turns and all(turns)):
            raise SystemExit(f"The profiler saw no kernel of {contender.name}.")
        others = [[each for each in turn if not _TENSOR_CORES.search(each.name)] for turn in turns]
        times = {"ms": _milliseconds(turns), "other_ms": _milliseconds(others)}
        figures[contender.name] = times | contender.figures
    return figures


def _milliseconds(turns: list[list[Event]]) -> float:
    nanoseconds = statistics.median(sum(each.length for each in turn) for turn in turns)
    return nanoseconds / 1e6 / _CALLS_A_TURN


def kernels_of_turns(contenders: Sequence[Contender]) -> list[list[list[Event]]]:
    """Profiles shuffled turns, PyTorch's too, and returns each contender's kernels by turn."""
    order, options = random.Random(0), jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_ROUNDS):
                for index in order.sample(range(len(contenders)), len(contenders)):
                    _take_turn(index, contenders[index])
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(path)).planes)
        on_card = _events([each for each in planes if each.name.startswith("/device:")], "Stream")
        on_host = _events([each for each in planes if each.name.startswith("/host:")], "")
    turns: list[list[list[Event]]] = [[] for _ in contenders]
    for name, start, length in on_host:
        if name.startswith(_PREFIX):
            within = [each for each in on_card if start <= each.start < start + length]
            turns[int(name.removeprefix(_PREFIX))].append(within)
    return turns


def _take_turn(index: int, contender: Contender) -> None:
    contender.run()
    time.sleep(_MARGIN_SECONDS)
    with jax.profiler.TraceAnnotation(f"{_PREFIX}{index}"):
        time.sleep(_MARGIN_SECONDS)
        for _ in range(_CALLS_A_TURN):
            contender.run()
        time.sleep(_MARGIN_SECONDS)
    time.sleep(_MARGIN_SECONDS)


def _events(planes: list[Any], line_prefix: str) -> list[Event]:
    lines = [line for plane in planes for line in plane.lines if line.name.startswith(line_prefix)]
    return [Event(each.name, each.start_ns, each.duration_ns) for at in lines for each in at.events]
