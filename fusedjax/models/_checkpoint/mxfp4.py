"""Reads gpt-oss's experts from MXFP4, whose every value bfloat16 holds exactly.

A row's inputs come in blocks of 32 four-bit floats, two to a byte, that share a power of two.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedjax.models._checkpoint.reading import StoredTensor

_BLOCK = 32
_CODES = np.arange(256, dtype=np.uint8)
# Each byte's two values. The first is in its low bits.
_PAIRS = np.stack([_CODES & 15, _CODES >> 4], 1).view(jnp.float4_e2m1fn).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Unpacked(StoredTensor):
    """`[experts, inputs, outputs]`, as an unquantised checkpoint stores it."""

    blocks: Any = None
    scales: Any = None

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        experts, inputs, outputs = part or 3 * (slice(None),)

        def of_expert(at: int) -> np.ndarray:
            index = slice(at, at + 1), slice(*outputs.indices(self.shape[2])[:2])
            blocks, scales = self.blocks.read(index)[0], self.scales.read(index)[0]
            powers = scales.view(jnp.float8_e8m0fnu).astype(np.float32)[..., None, None]
            values = (_PAIRS[blocks] * powers).reshape(len(blocks), -1)
            return values[:, inputs].T.astype(jnp.bfloat16)

        return np.stack([*map(of_expert, range(*experts.indices(self.shape[0])))])


def gathered(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the tensors, with each stack's blocks and scales as one tensor of floats."""
    found = dict(stored)
    for name in (x.removesuffix("_blocks") for x in stored if x.endswith("_proj_blocks")):
        blocks, scales = found.pop(f"{name}_blocks"), found.pop(f"{name}_scales", None)
        is_packed = len(blocks.shape) == 4 and (blocks.format, blocks.shape[3]) == (
            "U8",
            _BLOCK // 2,
        )
        if not (is_packed and scales and (scales.format, scales.shape) == ("U8", blocks.shape[:3])):
            raise ValueError(
                f"MXFP4 weights must be bytes of [experts, outputs, blocks, {_BLOCK // 2}], with a "
                f"scale for each block. Received {blocks.format} {blocks.shape} for `{name}`, and "
                f"scales of {scales and scales.shape}. Download the checkpoint again."
            )
        if name in found:
            raise ValueError(
                f"A parameter must be stored once. Received both `{name}` and `{blocks.name}`. "
                "Check that all the shards come from the same save."
            )
        shape = blocks.shape[0], blocks.shape[2] * _BLOCK, blocks.shape[1]
        found[name] = _Unpacked(blocks.file, name, shape, "BF16", blocks=blocks, scales=scales)
    return found
