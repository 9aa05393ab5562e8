"""Sample calls of the gated activations."""

from fusedjax.ops._case import CARDS, ROWS, Case, HardSize, Shape


def _cases(shape: Shape) -> list[Case]:
    return [Case(name, {"gate": shape, "up": shape}) for name in ("geglu", "swiglu")]


CASES = _cases(ROWS)
HARD_SIZES = [
    HardSize(CARDS, "bfloat16", _cases((8, 2048, 32, 128))),
    HardSize([75], "float32", _cases((2, 1000, 64, 256))),
    HardSize([89], "float16", _cases((1, 333, 7, 2602))),
]
