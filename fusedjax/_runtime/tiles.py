"""The matmul's tile sizes, by card and shape. `python -m benchmarks.tune_tiles` writes the table.

An entry with no shape has not been tuned, and is only known to fit its card's shared memory.
"""

import json
import math
import pathlib
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import interpreter_block

PATH = pathlib.Path(__file__).with_suffix(".json")
TABLE: list[dict[str, Any]] = json.loads(PATH.read_text())


class Tile(NamedTuple):
    """What one program multiplies at a time, and how."""

    rows: int
    columns: int
    inner: int
    num_warps: int
    num_stages: int


def tile_for(gpu: Gpu, dtype: DTypeLike, shape: tuple[int, int, int]) -> Tile:
    """Returns the card's entry for the nearest `(rows, inner, columns)`, or a tile that fits."""
    if gpu.interpreted:
        return Tile(interpreter_block(shape[0], 32), interpreter_block(shape[2], 128), 32, 4, 1)
    bits = 8 * jnp.dtype(dtype).itemsize

    def distance(entry: dict[str, Any]) -> float:
        if entry["shape"] is None:
            return math.inf
        return sum(abs(math.log(max(a, 1) / b)) for a, b in zip(shape, entry["shape"], strict=True))

    entries = [
        each for each in TABLE if (each["capability"], each["bits"]) == (gpu.capability, bits)
    ]
    if entries:
        return Tile(*min(entries, key=distance)["tile"])
    return Tile(64, 64, 32, 4, 2) if bits == 32 or gpu.capability < 80 else Tile(128, 128, 32, 8, 3)
