"""Sample calls of GroupNorm."""

from typing import Any

from fusedjax.ops._case import CARDS, ROWS, Case, HardSize, Shape, float32


def _case(shape: Shape, groups: int, parameters: dict[str, Any], axis: int = -1) -> Case:
    def call(lib: Any, x: Any, scale: Any, bias: Any = None) -> Any:
        return lib.group_norm(x, scale, bias, num_groups=groups, channel_axis=axis)

    return Case("group_norm", {"x": shape, **parameters}, call)


def _both_layouts(batch: int, length: int, groups: int, group_size: int) -> list[Case]:
    channels = groups * group_size
    scale = float32(channels)
    return [
        _case((batch, length, channels), groups, {"scale": scale, "bias": scale}),
        _case((batch, channels, length), groups, {"scale": scale}, axis=1),
    ]


CASES = [_case(ROWS, 3, {"scale": ROWS[-1:], "bias": ROWS[-1:]})]
HARD_SIZES = [
    HardSize(CARDS, "bfloat16", _both_layouts(8, 2048, 32, 128)),
    HardSize([75], "float32", _both_layouts(2, 1000, 64, 256)),
    HardSize([89], "float16", _both_layouts(1, 333, 7, 2602)),
]
