"""Sample calls of the gated delta rule."""

from typing import Any

import jax
import numpy as np

from fusedjax.ops._case import PER_HEAD, SEGMENT_IDS, TOKENS, Case, HardSize, Shape, float32
from fusedjax.ops.packing.cases import sample_packing


def _call(lib: Any, query: Any, key: Any, value: Any, gate: Any, **layout: Any) -> Any:
    """A long call, and one token that goes on from its state, as in decoding."""
    xp = lib.xp
    arrays = query, key, value, -xp.logaddexp(gate, 0 * gate) / 16, (1 + xp.tanh(gate / 2)) / 2
    output, state = lib.gated_delta_rule(*arrays, **layout)
    if "packing" in layout:
        return output
    ids = layout["segment_ids"][:, :1] if layout else None
    decoded = lib.gated_delta_rule(*(each[:, :1] for each in arrays), segment_ids=ids, state=state)
    # Its gradient would only compile the chunked kernels again.
    stop = jax.lax.stop_gradient if xp is jax.numpy else lambda tensor: tensor.detach()
    return output, *map(stop, decoded)


def _case(keys: Shape, values: Shape, gate: Any, **constants: Any) -> Case:
    inputs = {"query": keys, "key": keys, "value": values, "gate": gate}
    name = "gated_delta_rule" + (", trees" if "packing" in constants else "")
    return Case(name, inputs, _call, constants, parity_dtypes=("float32",))


def _large(keys: Shape, values: Shape, *, is_packed: bool = True) -> list[Case]:
    """Takes the heads and features of the keys and of the values."""
    tokens = (2, 1000 if is_packed else 8192)
    shapes = (*tokens, *keys), (*tokens, *values), float32(*tokens, values[0])
    if not is_packed:
        return [_case(*shapes)]
    segments = _case(*shapes, segment_ids=np.ones(tokens, np.int32))
    return [segments, _case(*shapes, packing=sample_packing(*tokens))]


_ONE_HEAD = (*TOKENS, 1, 128)
_WALKS = ("_delta_walk_kernel", "_delta_walk_back_kernel")
CASES = [
    _case(PER_HEAD, PER_HEAD, PER_HEAD[:-1], segment_ids=SEGMENT_IDS),
    _case(_ONE_HEAD, _ONE_HEAD, _ONE_HEAD[:-1], packing=sample_packing(*TOKENS)),
]
HARD_SIZES = [
    HardSize([90], "bfloat16", _large((16, 128), (16, 128), is_packed=False), pipelined=_WALKS),
    HardSize([90], "float32", _large((4, 256), (8, 72))),
    HardSize([89, 90, 100], "bfloat16", _large((16, 128), (32, 128))),
    HardSize([80], "float16", _large((3, 20), (6, 130))),
    HardSize([75], "float16", _large((16, 128), (16, 128))),
]
