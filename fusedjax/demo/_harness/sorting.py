"""A task that a program can check: given `3 1 4 =`, write `1 3 4` and stop."""

import itertools
from collections.abc import Iterator

import numpy as np

SYMBOLS = "0123456789=."
EQUALS, END = SYMBOLS.index("="), SYMBOLS.index(".")
FEWEST_DIGITS, MOST_DIGITS = 2, 4


def prompts(steps: int, rows: int, seed: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields prompts that are padded on the right, and their mask, the same on every call."""
    rng, index = np.random.default_rng(seed), np.arange(MOST_DIGITS + 1)
    for _ in range(steps):
        counts = rng.integers(FEWEST_DIGITS, MOST_DIGITS + 1, size=(rows, 1))
        digits = rng.integers(10, size=(rows, len(index)))
        yield np.select([index < counts, index == counts], [digits, EQUALS], END), index <= counts


def reward(prompt: list[int], completion: list[int]) -> float:
    """Returns the share of places at which the completion is the answer, which ends with `END`."""
    answer = [*sorted(prompt[:-1]), END]
    return float(np.mean([a == b for a, b in itertools.zip_longest(answer, completion)]))
