"""Tensors that bitsandbytes has packed to NF4.

It flattens a tensor and stores two levels in a byte, the first in the high half, as any dtype. The
tensor's name, with a suffix, then names its blocks' scales, its 16 levels and some JSON. With
double quantisation the scales are bytes too, and have scales and levels of their own.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedjax.models._checkpoint.reading import StoredTensor, parse_json
from fusedjax.ops.linear.nf4 import BLOCK, CODES_A_WORD, LEVELS, NF4

_STATE = ".quant_state.bitsandbytes__"
_FORMATS = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_ITEM_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Packed(StoredTensor):
    """Reads as the floats that bitsandbytes would unpack. `parts` are by suffix."""

    state: dict[str, Any] = dataclasses.field(compare=False)
    parts: dict[str, StoredTensor] = dataclasses.field(compare=False)

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        first, *rest = part or (slice(None),)
        span = self.span(first)
        values = LEVELS[self.levels(span)] * self.scales(span, 1)
        values = values.astype(jnp.dtype(self.state["dtype"]))
        return values.reshape(-1, *self.shape[1:])[:, *rest]

    def four_bit(self) -> tuple[StoredTensor, StoredTensor] | None:
        *leading, inputs = self.shape
        if inputs % BLOCK or self.state["blocksize"] % BLOCK:
            return None
        return (
            _Codes(self.file, self.name, (*leading, inputs // CODES_A_WORD), "U16", whole=self),
            _Scales(self.file, self.name, (*leading, inputs // BLOCK), "F32", whole=self),
        )

    def span(self, rows: slice) -> range:
        """Returns where a slice of the first axis lies among the flattened weights."""
        start, stop, _ = rows.indices(self.shape[0])
        return range(start * math.prod(self.shape[1:]), stop * math.prod(self.shape[1:]))

    def levels(self, span: range) -> np.ndarray:
        stored = self.parts[""]
        per_item = 2 * _ITEM_BYTES[stored.format] * math.prod(stored.shape[1:])
        first, skipped = divmod(span.start, per_item)
        data = stored.read((slice(first, -(-span.stop // per_item)),)).reshape(-1).view(np.uint8)
        return np.stack([data >> 4, data & 15], -1).reshape(-1)[skipped : skipped + len(span)]

    def scales(self, span: range, step: int) -> np.ndarray:
        """Returns the scale of every `step`th weight."""
        blocks = np.arange(span.start, span.stop, step) // self.state["blocksize"]
        scales = self.parts[".absmax"].read()[blocks]
        if ".nested_absmax" not in self.parts:
            return scales.astype(np.float32)
        outer = self.parts[".nested_absmax"].read()[blocks // self.state["nested_blocksize"]]
        scales = self.parts[".nested_quant_map"].read()[scales] * outer
        return scales.astype(np.float32) + np.float32(self.state["nested_offset"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Codes(StoredTensor):
    whole: _Packed

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        first, *rest = part or (slice(None),)
        levels = self.whole.levels(self.whole.span(first)).reshape(-1, self.whole.shape[-1])
        return NF4.of_levels(levels.T, None).codes.T.reshape(-1, *self.shape[1:])[:, *rest]  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Scales(StoredTensor):
    whole: _Packed

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        first, *rest = part or (slice(None),)
        scales = self.whole.scales(self.whole.span(first), BLOCK)
        return scales.reshape(-1, *self.shape[1:])[:, *rest]


def gathered(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the tensors, with each packed one and those that describe it as one."""
    found = dict(tensors)
    for key in [key for key in tensors if _STATE in key]:
        name, _, kind = key.partition(_STATE)
        if kind != "nf4":
            raise ValueError(
                f"bitsandbytes' 4-bit weights must be NF4. `{name}` is {kind}. Load the checkpoint "
                'that this one was made from, with `quantize="nf4"`.'
            )
        state = parse_json(f"`{key}`", found.pop(key).read().tobytes())
        nested = (".nested_absmax", ".nested_quant_map") if "nested_offset" in state else ()
        suffixes = "", ".absmax", ".quant_map", *nested
        parts = {each: found.pop(name + each) for each in suffixes if name + each in found}
        if fault := _fault(state, parts, suffixes):
            raise ValueError(
                f"A 4-bit tensor must be as bitsandbytes writes it. `{name}` {fault}. Check that "
                "all the shards come from the same save."
            )
        header = parts[""].file, name, tuple(state["shape"]), _FORMATS[state["dtype"]]
        found[name] = _Packed(*header, state=state, parts=parts)
    return found


def _fault(state: dict[str, Any], parts: dict[str, StoredTensor], suffixes: tuple[str, ...]) -> str:
    if missing := [each or "its levels" for each in suffixes if each not in parts]:
        return f"lacks {', '.join(missing)}"
    is_nested, shape = "nested_offset" in state, state.get("shape")
    sizes = [*shape] if isinstance(shape, list) and shape else [None]
    sizes += [state.get("blocksize"), state.get("nested_blocksize") if is_nested else 1]
    if not all(type(x) is int and x > 0 for x in sizes) or str(state.get("dtype")) not in _FORMATS:
        return f"has the state {state}"
    count, item_bytes = math.prod(state["shape"]), _ITEM_BYTES.get(parts[""].format)
    if item_bytes is None or (parts[".absmax"].format == "U8") != is_nested:
        return f"is stored as {parts[''].format}, with scales as {parts['.absmax'].format}"
    blocks = -(-count // state["blocksize"])
    lengths = {"": -(-count // (2 * item_bytes)), ".absmax": blocks, ".quant_map": len(LEVELS)}
    lengths |= {".nested_absmax": -(-blocks // sizes[-1]), ".nested_quant_map": 256}
    for suffix, part in parts.items():
        if part.shape not in ((lengths[suffix],), (lengths[suffix], 1))[: 1 if suffix else 2]:
            return f"has shape {tuple(state['shape'])}, and `{part.name}` is {part.shape}"
    is_nf4 = np.array_equal(parts[".quant_map"].read(), LEVELS)
    return "" if is_nf4 else "has other levels than NF4's"
