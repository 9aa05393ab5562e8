"""Translates between an adapter's two factors and PEFT's `lora_A` and `lora_B`.

PEFT transposes both. For a stack of experts it keeps two matrices still: the rows of `lora_A` go by
expert and then by rank, and the columns of `lora_B` by rank and then by expert.
"""

from typing import NamedTuple

import numpy as np

PREFIX = "base_model.model."


class Factors(NamedTuple):
    """Adds `scale * first @ second`. They are `[..., inputs, rank]` and `[..., rank, outputs]`."""

    first: np.ndarray
    second: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return self.first.shape[-1]

    def transposed(self) -> "Factors":
        return Factors(self.second.swapaxes(-1, -2), self.first.swapaxes(-1, -2), self.scale)


def stored_shapes(shape: tuple[int, ...], rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns those of `lora_A` and `lora_B`, for weights of this shape."""
    ranks = rank * (shape[0] if len(shape) == 3 else 1)
    return (ranks, shape[-2]), (shape[-1], ranks)


def from_stored(a: np.ndarray, b: np.ndarray, stack: tuple[int, ...], scale: float) -> Factors:
    first, second = a.reshape(*stack, -1, a.shape[1]), b.reshape(len(b), -1, *stack)
    return Factors(first.swapaxes(-1, -2), second.T, scale)


def stored_first(first: np.ndarray) -> np.ndarray:
    return first.swapaxes(-1, -2).reshape(-1, first.shape[-2])


def stored_second(second: np.ndarray) -> np.ndarray:
    return second.T.reshape(second.shape[-1], -1)


def stacked(shape: tuple[int, ...], members: dict[tuple[int, int], Factors]) -> Factors:
    """Returns one adapter for a stack, given some by expert and by their first output.

    An expert's gate and up projections keep ranks of their own, and what is absent is 0.
    """
    experts, inputs, outputs = shape
    ends, starts = [0] * experts, {}
    for key in sorted(members):
        starts[key] = ends[key[0]]
        ends[key[0]] += members[key].rank
    first = np.zeros((experts, inputs, max(ends)), np.float32)
    second = np.zeros((experts, max(ends), outputs), np.float32)
    scale = max((each.scale for each in members.values()), key=abs) or 1.0
    for (expert, column), each in members.items():
        ranks = slice(starts[expert, column], starts[expert, column] + each.rank)
        first[expert, :, ranks] = each.first
        columns = slice(column, column + each.second.shape[1])
        second[expert, ranks, columns] = each.second * (each.scale / scale)
    return Factors(first, second, scale)
