"""Sample calls of the rotary embedding."""

from typing import Any

import numpy as np

from fusedjax.ops._case import CARDS, PER_HEAD, Case, HardSize, Shape


def _multimodal(lib: Any, x: Any, positions: Any) -> Any:
    return lib.rope(x, positions, rotary_dim=12, sections=(2, 2, 2), interleave_sections=True)


def _cases(shape: Shape) -> list[Case]:
    positions = np.arange(shape[1])
    kinds = np.stack([positions, positions // 2, positions % 5])
    return [
        Case("rope", {"x": shape}, constants={"positions": positions}),
        Case("rope, multimodal", {"x": shape}, _multimodal, {"positions": kinds}),
    ]


CASES = _cases(PER_HEAD)[:1]
HARD_SIZES = [
    HardSize(CARDS, "bfloat16", _cases((8, 2048, 32, 128))),
    HardSize([75], "float32", _cases((2, 1000, 64, 256))),
    HardSize([89], "float16", _cases((1, 333, 7, 2602))),
]
