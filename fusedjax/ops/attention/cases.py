"""Sample calls of attention. It is not public, so the reference has no form of it."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedjax._base.sequences import sequence_starts
from fusedjax.ops._case import SEGMENT_IDS, Case, HardSize
from fusedjax.ops.attention.api import causal_attention, choose_attention


def _call(lib: Any, query: Any, key: Any, value: Any, segment_ids: Any) -> Any:
    choice = choose_attention(lib.implementation, None, query, is_masked=True)
    starts = sequence_starts(jnp.asarray(segment_ids))
    return causal_attention(query, key, value, choice, starts=starts)


def _case(segment_ids: np.ndarray, heads: int, key_heads: int, head_dim: int) -> Case:
    query, key = ((*segment_ids.shape, each, head_dim) for each in (heads, key_heads))
    inputs = {"query": query, "key": key, "value": key}
    return Case("attention", inputs, _call, {"segment_ids": segment_ids}, parity_dtypes=())


def _large(length: int, head_dim: int) -> list[Case]:
    return [_case(np.ones((2, length), np.int32), 8, 2, head_dim)]


CASES = [_case(SEGMENT_IDS, 2, 1, 128)]
HARD_SIZES = [
    *(HardSize([80, 89, 90, 100], "bfloat16", _large(2048, dim)) for dim in (64, 128, 256)),
    HardSize([90], "float16", _large(333, 200)),
    HardSize([90], "bfloat16", _large(5, 8)),
    HardSize([90], "float32", _large(333, 72)),
    HardSize([75], "float16", _large(333, 256)),
]
