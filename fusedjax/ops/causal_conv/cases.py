"""Sample calls of the causal convolution."""

from typing import Any

import numpy as np

from fusedjax.ops._case import ROWS, SEGMENT_IDS, TOKENS, Case, HardSize, float32
from fusedjax.ops.packing.cases import sample_packing


def _call(lib: Any, x: Any, kernel: Any, **options: Any) -> Any:
    output, state = lib.causal_conv1d(x, kernel, activation="silu", **options)
    return output if state is None else (output, state)


def _large(channels: int, width: int, *, is_packed: bool = True) -> list[Case]:
    """A long call, and one token that goes on from a state."""
    kernel, length = float32(width, 1, channels), 1000 if is_packed else 8192
    going_on: dict[str, Any] = {"bias": float32(channels), "state": (2, width - 1, channels)}
    return [
        Case(
            "causal_conv1d",
            {"x": (2, tokens, channels), "kernel": kernel, **more},
            _call,
            {"segment_ids": np.ones((2, tokens), np.int32)} if is_packed else {},
        )
        for tokens, more in ((length, {}), (1, going_on))
    ]


_INPUTS = {"x": ROWS, "kernel": (4, 1, ROWS[-1])}
CASES = [
    Case("causal_conv1d", _INPUTS, _call, {"segment_ids": SEGMENT_IDS}),
    Case(
        "causal_conv1d, trees", _INPUTS, _call, {"packing": sample_packing(*TOKENS)}, ("float32",)
    ),
]
HARD_SIZES = [
    HardSize([90], "bfloat16", _large(2048, 4, is_packed=False)),
    HardSize([90], "float32", _large(576, 3)),
    HardSize([89, 100], "bfloat16", _large(4096, 3)),
    HardSize([80], "float16", _large(780, 2)),
    HardSize([75], "float16", _large(2048, 3)),
]
