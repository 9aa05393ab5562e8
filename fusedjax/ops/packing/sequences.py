"""Finds a batch's sequences on the host, and how much each shares with the next in sorted order."""

import itertools
from typing import NamedTuple

import numpy as np


class Leaf(NamedTuple):
    """A sequence that begins no other.

    Attributes:
        start: Where it lies in the flat batch.
        size: Its tokens.
        shared: How many of them it has in common with the leaf before it.
        members: The start and size of each sequence that it stands for: itself, and any that
            repeat it or are a prefix of it.
    """

    start: int
    size: int
    shared: int
    members: list[tuple[int, int]]


def find_sequences(segment_ids: np.ndarray) -> list[tuple[int, int]]:
    """Returns the flat start and the size of each run of one id in `[rows, length]`, but for 0."""
    is_start = np.ones(segment_ids.shape, bool)
    is_start[:, 1:] = segment_ids[:, 1:] != segment_ids[:, :-1]
    starts = np.flatnonzero(is_start)
    sizes = np.diff(starts, append=segment_ids.size)
    is_real = segment_ids.ravel()[starts] != 0
    return list(zip(starts[is_real].tolist(), sizes[is_real].tolist(), strict=True))


def find_leaves(symbols: np.ndarray, sequences: list[tuple[int, int]]) -> list[Leaf]:
    """Returns the leaves in an order that keeps those with a common prefix together."""
    ordered = sorted(sequences, key=lambda each: _read(symbols, each).tobytes())
    leaves: list[Leaf] = []
    for before, (start, size) in itertools.pairwise([(0, 0), *ordered]):
        shared = _common_prefix(_read(symbols, before), symbols[start : start + size])
        members: list[tuple[int, int]] = []
        if leaves and shared == leaves[-1].size:
            _, _, shared, members = leaves.pop()
        members.append((start, size))
        leaves.append(Leaf(start, size, shared, members))
    return leaves


def _read(symbols: np.ndarray, sequence: tuple[int, int]) -> np.ndarray:
    return symbols[sequence[0] : sum(sequence)]


def _common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size
