"""Sample calls of the norms over the last axis."""

from typing import Any

from fusedjax.ops._case import CARDS, ROWS, Case, HardSize, Shape, float32


def _add(lib: Any, x: Any, residual: Any, scale: Any) -> Any:
    return lib.add_rms_norm(x, residual, scale, offset=1.0)


def _cases(rows: Shape, scale: Any) -> list[Case]:
    return [
        Case("add_rms_norm", {"x": rows, "residual": rows, "scale": scale}, _add),
        Case("gated_rms_norm", {"x": rows, "gate": rows, "scale": scale}),
        Case("layer_norm", {"x": rows, "scale": scale, "bias": scale}),
    ]


def _large(batch: int, length: int, heads: int, head_dim: int) -> list[Case]:
    x, features = (batch, length, heads, head_dim), heads * head_dim
    of_heads = Case("rms_norm", {"x": x}, lambda lib, x: lib.rms_norm(x, None))
    return [of_heads, *_cases((batch, length, features), float32(features))]


CASES = [Case("rms_norm", {"x": ROWS, "scale": ROWS[-1:]}), *_cases(ROWS, ROWS[-1:])]
HARD_SIZES = [
    HardSize(CARDS, "bfloat16", _large(8, 2048, 32, 128)),
    HardSize([75], "float32", _large(2, 1000, 64, 256)),  # The widest rows, in the least memory.
    HardSize([89], "float16", _large(1, 333, 7, 2602)),  # Odd sizes, and norms of two launches.
]
