"""Sample calls of attention."""

from typing import Any

import numpy as np

from fusedjax.ops._case import SEGMENT_IDS, TOKENS, Case, HardSize, float32
from fusedjax.ops.packing.cases import sample_packing


def _plain(segment_ids: np.ndarray, heads: int, key_heads: int, head_dim: int) -> Case:
    query, key = ((*segment_ids.shape, each, head_dim) for each in (heads, key_heads))
    inputs = {"query": query, "key": key, "value": key}
    return Case("attention", inputs, None, {"segment_ids": segment_ids}, ("float32", "bfloat16"))


def _with_options(lib: Any, query: Any, key: Any, value: Any, **arrays: Any) -> Any:
    return lib.attention(query, key, value, window=20, softcap=5.0, **arrays)


def _trees(tokens: tuple[int, int], head_dim: int) -> Case:
    query, key = ((*tokens, heads, head_dim) for heads in (2, 1))
    inputs: dict[str, Any] = {"query": query, "key": key, "value": key, "sinks": float32(2)}
    constants = {"packing": sample_packing(*tokens)}
    return Case("attention, trees", inputs, _with_options, constants, ("float32",))


def _large(length: int, head_dim: int) -> list[Case]:
    packed = _plain(np.ones((2, length), np.int32), 8, 2, head_dim)
    return [packed, packed._replace(constants={}), _trees((2, length), head_dim)]


CASES = [_plain(SEGMENT_IDS, 2, 1, 128), _trees(TOKENS, 16)]
HARD_SIZES = [
    *(HardSize([80, 89, 90, 100], "bfloat16", _large(2048, dim)) for dim in (128, 64, 256, 512)),
    HardSize([90], "float16", _large(333, 200)),
    HardSize([90], "bfloat16", _large(8, 8)),
    HardSize([90], "float32", _large(333, 72)),
    HardSize([75], "float16", _large(333, 256)),
]
