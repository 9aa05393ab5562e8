"""Sample calls of the experts' ops."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedjax.ops._case import CARDS, Case, HardSize, float32

_FLOAT8 = jnp.float8_e4m3fn


def _mixture(
    name: str, tokens: int, features: int, width: int, experts: int, k: int, **options: Any
) -> Case:
    def call(
        lib: Any, x: Any, gate_up: Any, down: Any, weights: Any, ids: Any, **biases: Any
    ) -> Any:
        # A power of two, so that 16 bits round nothing
        gate_up = gate_up / 2 ** round(math.log2(features) / 2)
        return lib.mixture_of_experts(x, gate_up, down, ids, weights, **options, **biases)

    inputs: dict[str, Any] = {"x": (tokens, features), "weights": float32(tokens, k)}
    inputs |= {"gate_up": (experts, features, 2 * width), "down": (experts, width, features)}
    if options:
        inputs |= {"gate_up_bias": (experts, 2 * width), "down_bias": (experts, features)}
    ids = np.random.default_rng(0).integers(-1, experts - 1, (tokens, k), np.int32)
    return Case(name, inputs, call, {"ids": ids})


def _adapted(
    name: str, tokens: int, features: int, width: int, experts: int, k: int, **options: Any
) -> Case:
    """Adapters on 4-bit weights."""

    def call(lib: Any, x: Any, weights: Any, ids: Any, stacks: Any, **factors: Any) -> Any:
        pairs = {each: (factors[f"{each}_a"] / 8, factors[f"{each}_b"] / 32) for each in shapes}
        packed = map(lib.quantize_nf4, stacks)
        return lib.mixture_of_experts(x, *packed, ids, weights, **pairs, **options)

    rng, shapes = np.random.default_rng(0), {"gate_up_lora": (features, 2 * width)}
    shapes["down_lora"] = width, features
    inputs: dict[str, Any] = {"x": (tokens, features), "weights": float32(tokens, k)}
    for each, (rows, columns) in shapes.items():
        inputs |= {f"{each}_a": (experts, rows, 4), f"{each}_b": (experts, 4, columns)}
    stacks = [rng.standard_normal((experts, *each), np.float32) / 8 for each in shapes.values()]
    constants = {"ids": rng.integers(-1, experts, (tokens, k), np.int32), "stacks": stacks}
    return Case(name, inputs, call, constants, ("float32",))


def _float8(name: str, *sizes: int, **options: Any) -> Case:
    """A value that rounds the other way moves by a tenth, which the usual tolerances forbid."""
    return _mixture(name, *sizes, **options, matmul_dtype=_FLOAT8)._replace(parity_dtypes=())


def _grouped(rows: int, inner: int, columns: int, groups: int) -> Case:
    sizes = np.arange(groups, dtype=np.int32) * (2 * rows // groups**2)
    inputs = {"x": (rows, inner), "kernel": (groups, inner, columns)}
    return Case("grouped_matmul", inputs, None, {"group_sizes": sizes})


def _hard(
    tokens: int, features: int, width: int, experts: int, k: int, **options: Any
) -> list[Case]:
    mixture = _mixture("", tokens, features, width, experts, k, **options)
    return [mixture, _grouped(tokens * k, features, width, experts)]


CASES = [_mixture("mixture_of_experts", 75, 72, 40, 3, 2), _grouped(75, 72, 40, 3)]
CASES += [_adapted("mixture_of_experts, QLoRA", 20, 64, 64, 3, 2)]
CASES += [_float8("experts in float8", 75, 80, 48, 3, 2)]
_PIPELINED = "_experts_product_kernel", "_experts_up_kernel", "_experts_gate_gradient_kernel"
_HARD_IN_FLOAT8 = [
    *(_float8("", x, 2880, 2880, 32, 4, activation="gpt_oss") for x in (2048, 256, 16)),
    _float8("", 700, 360, 360, 32, 4),  # Its rows do not start on multiples of 16 bytes.
    _adapted("", 4096, 512, 256, 4, 2, matmul_dtype=_FLOAT8),
]
HARD_SIZES = [
    HardSize(CARDS[1:], "bfloat16", _hard(16_384, 2048, 768, 128, 8), ("matmul",), _PIPELINED),
    HardSize(CARDS[1:], "bfloat16", _hard(4096, 2880, 2880, 32, 4, activation="gpt_oss")),
    HardSize(CARDS[1:], "bfloat16", _hard(16, 2048, 512, 256, 8)),
    HardSize(CARDS[1:], "bfloat16", [_adapted("", x, 512, 256, 4, 2) for x in (4096, 8)]),
    HardSize([90], "float16", _hard(1000, 1001, 333, 48, 2, activation="gelu")),
    HardSize([75, 90], "float32", _hard(333, 72, 40, 3, 2)),
    HardSize(CARDS[1:], "bfloat16", [_float8("", 16_384, 2048, 768, 64, 8)], (), _PIPELINED),
    HardSize([90], "bfloat16", _HARD_IN_FLOAT8),
    HardSize([90], "float16", [_float8("", 1000, 1001, 333, 12, 2, activation="gelu")]),
    HardSize([90], "float32", [_float8("", 333, 80, 48, 3, 2)]),
]
