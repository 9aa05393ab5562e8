"""Sample projections."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedjax._runtime.implementation import choose
from fusedjax.ops._case import CARDS, Case, HardSize, float32
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.linear import few_rows, gated_passes
from fusedjax.ops.linear.nf4 import quantize_nf4


def _lora(name: str, tokens: int, features: int, widths: tuple[int, ...], rank: int) -> Case:
    def call(lib: Any, x: Any, **arrays: Any) -> Any:
        lists = ([arrays[f"{kind}{at}"] for at in range(len(widths))] for kind in "wab")
        return lib.lora_matmul(x, *lists, scale=0.25)

    inputs: dict[str, Any] = {"x": (tokens, features)}
    for at, width in enumerate(widths):
        inputs |= {f"w{at}": (features, width), f"a{at}": (features, rank), f"b{at}": (rank, width)}
    return Case(name, inputs, call)


def _gated(name: str, tokens: int, features: int, width: int, rank: int, is_gelu: bool) -> Case:
    def call(lib: Any, **arrays: Any) -> Any:
        choice = choose(lib.implementation, arrays["gate"].dtype)
        return gated_passes.apply(choice, Gated(is_gelu), gated_passes.Arrays(**arrays))

    rank += -rank % few_rows.RANK_STEP
    inputs = {"gate": (tokens, width), "up": (tokens, width), "kernel": (width, features)}
    return Case(name, inputs | {"lora_a": (width, rank), "lora_b": (rank, features)}, call, {}, ())


def _nf4(name: str, tokens: int, features: int, width: int) -> Case:
    def call(lib: Any, x: Any, kernel: Any) -> Any:
        return lib.nf4_matmul(x, lib.quantize_nf4(kernel))

    kernel = np.random.default_rng(0).standard_normal((features, width), np.float32)
    return Case(name, {"x": (tokens, features)}, call, {"kernel": kernel})


def _float8(name: str, tokens: int, features: int, width: int) -> Case:
    def call(lib: Any, x: Any, kernel: Any) -> Any:
        return lib.float8_dot_general(x, kernel, (((1,), (0,)), ((), ())))

    return Case(name, {"x": (tokens, features), "kernel": (features, width)}, call)


def _step(name: str, rows: int, features: int, widths: tuple[int, ...], is_packed: bool) -> Case:
    """Two projections have a gate."""
    columns, ranks = np.cumsum((0, *widths)), few_rows.RANK_STEP * np.arange(len(widths) + 1)
    parts = few_rows.Parts(tuple(columns.tolist()), tuple(ranks.tolist()), len(widths) == 2)
    is_own = np.repeat(np.repeat(np.eye(len(widths), dtype=bool), few_rows.RANK_STEP, 0), widths, 1)

    def call(lib: Any, x: Any, kernel: Any, lora_a: Any, lora_b: Any, bias: Any) -> Any:
        weights = quantize_nf4(kernel) if is_packed else kernel
        arrays = few_rows.SideBySide(weights, lora_a, jnp.where(is_own, lora_b / 8, 0), bias)
        return few_rows.project(choose(lib.implementation, x.dtype), parts, x / 8, arrays)

    inputs: dict[str, Any] = {"x": (rows, features), "kernel": (features, sum(widths))}
    inputs |= {"lora_a": (features, len(is_own)), "lora_b": is_own.shape}
    return Case(name, inputs | {"bias": float32(sum(widths))}, call, {}, (), has_gradients=False)


def _hard(tokens: int, rows: int, features: int, width: int, rank: int) -> list[Case]:
    shapes = (width, width), (features, width // 4, width // 4)
    steps = [_step("", rows, features, x, is_packed) for x in shapes for is_packed in (False, True)]
    gated = _gated("", tokens, features, width, rank, is_gelu=rank > few_rows.RANK_STEP)
    lora = _lora("", tokens, features, (width, features), rank)
    return [lora, gated, _float8("", tokens, features, width), *steps]


CASES = [
    _lora("lora_matmul", 300, 72, (40, 24), 4),
    _gated("an adapter after SwiGLU", 300, 40, 72, 4, is_gelu=False),
    _nf4("nf4_matmul", 5, 128, 72),
    _float8("float8_dot_general", 150, 80, 72),
    _step("decoding projections", 3, 128, (64, 64), False),
]
_PIPELINED = (
    "_sum_of_products_kernel",
    "_factor_gradient_kernel",
    "_few_rows_kernel",
    "_gated_factor_gradient_kernel",
)
HARD_SIZES = [
    HardSize(CARDS[1:], "bfloat16", _hard(16_384, 128, 2048, 6144, 16), pipelined=_PIPELINED),
    HardSize(CARDS[1:], "bfloat16", _hard(4096, 1, 4096, 14_336, 64)),
    HardSize([90], "float16", _hard(1001, 40, 576, 332, 7)),
    HardSize([75, 90], "float32", _hard(333, 5, 64, 64, 64)),
]
