"""Lays sequences out in arrays of few shapes, in an order that depends on the step alone."""

import bisect
import functools
import math
from typing import Any, NamedTuple

import numpy as np

import fusedjax
from common.chat import Sequence
from fusedjax.demo import mesh


class Rows(NamedTuple):
    """Each array is `[rows, length]`. `counts` marks the tokens to predict."""

    tokens: np.ndarray
    segment_ids: np.ndarray
    counts: np.ndarray

    def labels(self) -> Any:
        return fusedjax.shift_labels(self.tokens, segment_ids=self.segment_ids, where=self.counts)


def fill_rows(sequences: list[Sequence], length: int) -> list[list[Sequence]]:
    """Puts each sequence, longest first, in the fullest row that has room for it."""
    rows: list[list[Sequence]] = []
    rooms: list[tuple[int, int]] = []
    for each in sorted(sequences, key=lambda each: -len(each.tokens)):
        at = bisect.bisect_left(rooms, (len(each.tokens), 0))
        room, row = rooms.pop(at) if at < len(rooms) else (length, len(rows))
        rows += [[]] * (row == len(rows))
        rows[row].append(each)
        if room > len(each.tokens):
            bisect.insort(rooms, (room - len(each.tokens), row))
    return rows


def as_arrays(rows: list[list[Sequence]], count: int, length: int) -> Rows:
    """Returns `count` rows, of which any past those given are padding."""
    tokens, segment_ids = np.zeros((2, count, length), np.int32)
    counts = np.zeros((count, length), bool)
    for row, sequences in enumerate(rows):
        end = 0
        for number, each in enumerate(sequences, 1):
            start, end = end, end + len(each.tokens)
            tokens[row, start:end], segment_ids[row, start:end] = each.tokens, number
            counts[row, start + 1 : end] = each.counts[1:]
    return Rows(tokens, segment_ids, counts)


def micro_batches(args: Any, rows: list[list[Sequence]]) -> tuple[list[Rows], float]:
    """Returns filled rows as batches, and how many tokens count in all of them."""
    parts = in_parts(rows, args.batch_size)
    arrays = [as_arrays(each, args.batch_size, args.length) for each in parts]
    return arrays, float(sum(each.counts.sum() for each in arrays))


def packed(tokens: Any, is_real: Any, length: int) -> fusedjax.Packing:
    """Packs into 1, 2, 3, 4, 6, 8, 12... rows a device, since each shape is compiled anew."""
    pack = functools.partial(fusedjax.pack, tokens, length=length, segment_ids=is_real)
    needed = math.ceil(pack().shape[0] / mesh.row_devices())
    unit = 2 ** max(needed.bit_length() - 2, 0)
    return pack(rows=math.ceil(needed / unit) * unit * mesh.row_devices())


def in_parts(items: list[Any], size: int) -> list[list[Any]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def count_steps(args: Any, items: list[Any]) -> int:
    per_step = args.batch_size * args.accumulate
    return args.steps or math.ceil(args.epochs * len(items) / per_step)


def of_step(args: Any, items: list[Any], step: int) -> list[Any]:
    """Returns a step's items. Each pass over them has an order of its own."""
    size = args.batch_size * args.accumulate
    places = (divmod(at, len(items)) for at in range(step * size, (step + 1) * size))
    return [items[_order(args.seed, epoch, len(items))[at]] for epoch, at in places]


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(count)
