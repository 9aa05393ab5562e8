"""Sample calls of the gated MLP."""

from typing import Any

import jax.numpy as jnp

from fusedjax.ops._case import CARDS, Case, HardSize


def _case(name: str, tokens: int, features: int, width: int, **options: Any) -> Case:
    def call(lib: Any, x: Any, gate: Any, up: Any, down: Any) -> Any:
        return lib.gated_mlp(x / 8, gate, up, down, **options)

    inputs = {"x": (tokens, features), "gate": (features, width), "up": (features, width)}
    return Case(name, inputs | {"down": (width, features)}, call)


def _hard(*sizes: int, **options: Any) -> list[Case]:
    return [_case("", *sizes, **options, matmul_dtype=x) for x in (None, jnp.float8_e4m3fn)]


CASES = [_case("gated_mlp", 150, 80, 264)]
_PIPELINED = "_mlp_up_kernel", "_mlp_pull_back_kernel"
HARD_SIZES = [
    HardSize(CARDS[1:], "bfloat16", _hard(16_384, 2048, 8192), pipelined=_PIPELINED),
    HardSize([90], "float16", _hard(1001, 576, 332, activation="gelu")),
    HardSize([75, 90], "float32", _hard(333, 64, 72)),
]
