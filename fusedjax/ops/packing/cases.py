"""Sample calls of `unpack`, and the packings that other ops' samples use."""

from typing import Any

import numpy as np

from fusedjax.ops._case import CARDS, TOKENS, Case, HardSize
from fusedjax.ops.packing.api import Packing, pack


def sample_packing(rows: int, length: int) -> Packing:
    """Returns rows that each hold a fork within a fork, and some padding."""
    tree = np.array([[0, 0, 1, 2], [0, 0, 1, 3], [0, 0, 4, 5]]).repeat(length // 8, axis=1)
    return pack(np.stack([tree + 6 * row for row in range(rows)]), length=length, rows=rows)


def _call(lib: Any, x: Any, packing: Any) -> Any:
    if hasattr(lib, "unpack"):  # The reference's is a function.
        return lib.unpack(packing, x)
    return packing.unpack(x, implementation=lib.implementation)


def _case(rows: int, length: int, features: int) -> Case:
    packing = {"packing": sample_packing(rows, length)}
    return Case("unpack", {"x": (rows, length, features)}, _call, packing)


CASES = [_case(*TOKENS, 72)]
HARD_SIZES = [
    HardSize(CARDS, "bfloat16", [_case(2, 4096, 4096)]),
    HardSize([75], "float32", [_case(1, 333, 1)]),
]
