"""What the attention kernels share: their tiles, and which blocks a program has to visit.

A program owns a block of queries, or of keys, and steps through blocks of the other kind. Each of
its tokens meets one range of those. Only an edge, a block that some range ends in, needs a mask.
"""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops.matmul.tiling import dot_precision

Pass = Literal["forward", "queries", "keys", "values"]
_Tiles = tuple[int, int, int, int]

# A loop for each kind of block is faster than a branch in one loop.
_EDGES, _INNER, PHASES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# With a wider head, the gradients of the keys and of the values do not both fit in registers.
WIDEST_FOR_ONE_KEY_PASS = 128
_HOPPER_WIDE_TILES: dict[Pass, _Tiles] = {
    "forward": (128, 64, 8, 2),
    "queries": (128, 32, 8, 3),
    "keys": (64, 64, 4, 2),
    "values": (128, 64, 8, 2),
}


class Sizes(NamedTuple):
    """The shapes of one launch. A program owns `own` tokens, and steps by `step`."""

    batch: int
    length: int
    heads: int
    key_heads: int
    head_dim: int
    block_dim: int
    blocks: int
    scale: float
    precision: str
    own: int
    step: int
    warps: int
    stages: int
    has_descriptors: bool

    @classmethod
    def of(cls, gpu: Gpu, which: Pass, query: jax.Array, key: jax.Array) -> Self:
        """Returns the sizes of one pass."""
        batch, length, heads, head_dim = query.shape
        block_dim = max(16, triton.next_power_of_2(head_dim))
        tiles = _tile_shape(gpu, which, query.dtype, length, block_dim)
        is_16_bit = query.dtype != jnp.float32
        return cls(
            *(batch, length, heads, key.shape[2], head_dim, block_dim),
            triton.cdiv(length, tiles[0]),
            head_dim**-0.5,
            dot_precision(gpu, query.dtype),
            *tiles,
            gpu.has_descriptors and head_dim == block_dim and (gpu.interpreted or is_16_bit),
        )

    def launch(
        self, kernel: Any, gpu: Gpu, heads: int, owned: list[str], stepped: list[str]
    ) -> Launch:
        """Returns a launch with a program for each block of each of `heads`."""
        blocks = dict.fromkeys(owned, self.own) | dict.fromkeys(stepped, self.step)
        descriptors = {name: (1, size, self.block_dim) for name, size in blocks.items()}
        return Launch(
            kernel,
            gpu,
            self.batch * self.blocks * heads,
            {"SIZES": self},
            descriptors if self.has_descriptors else {},
            self.warps,
            self.stages,
        )


def _tile_shape(gpu: Gpu, which: Pass, dtype: jnp.dtype, length: int, block_dim: int) -> _Tiles:
    """Returns the tokens owned and stepped by, warps and stages. Only Hopper's are tuned."""
    if gpu.interpreted:
        return interpreter_block(length, 32), interpreter_block(length // 2, 16), 4, 1
    if dtype == jnp.float32 or gpu.capability < 80:
        return 16, 16, 4, 1
    if gpu.capability != 90:  # These fit an L4's 99 KiB of shared memory.
        return 64, min(64, 4096 // block_dim), 4, 2
    if block_dim > WIDEST_FOR_ONE_KEY_PASS:
        return _HOPPER_WIDE_TILES[which]
    return 64, 64, 4, 3 if block_dim <= 64 or which == "forward" else 2


@triton.jit
def locate(
    HEADS: tl.constexpr, IS_REVERSED: tl.constexpr, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a program's row of the batch, first token and head."""
    program = tl.program_id(0)
    block = program // HEADS % SIZES.blocks
    if IS_REVERSED:  # Late queries and early keys take longest, so they start first.
        block = SIZES.blocks - 1 - block
    return program // (HEADS * SIZES.blocks), block * SIZES.own, program % HEADS


@triton.jit
def zeros(TOKENS: tl.constexpr, FEATURES: tl.constexpr) -> tl.tensor:
    """Returns an accumulator. Triton 3.7 takes no constant's attribute in a shape."""
    return tl.zeros((TOKENS, FEATURES), tl.float32)


@triton.jit
def load_range(
    first_ptr: tl.tensor, last_ptr: tl.tensor, row: tl.tensor, start: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bounds of a program's tokens. Those past the end repeat the last one's."""
    tokens = tl.minimum(start + tl.arange(0, SIZES.own), SIZES.length - 1)
    offsets = row.to(tl.int64) * SIZES.length + tokens
    return tl.load(first_ptr + offsets), tl.load(last_ptr + offsets)


@triton.jit
def route(first: tl.tensor, last: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns each phase's first block, and each one's count of blocks."""
    low, inner_low = tl.min(first) // SIZES.step, tl.cdiv(tl.max(first), SIZES.step)
    inner = tl.maximum((tl.min(last) + 1) // SIZES.step - inner_low, 0)
    return (low, inner_low), (tl.max(last) // SIZES.step + 1 - low - inner, inner)


@triton.jit
def step_start(
    lows: tl.tensor, counts: tl.tensor, index: tl.tensor, PHASE: tl.constexpr, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns the first token of a step."""
    block = lows[PHASE] + index
    if PHASE == _EDGES:  # They lie on both sides of the inner blocks.
        block = tl.where(block < lows[_INNER], block, block + counts[_INNER])
    return block * SIZES.step


@triton.jit
def hide(
    scores: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    at: tl.tensor,
    PHASE: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Gives -inf to the scores of the step from `at` that are out of range."""
    if PHASE == _EDGES:
        columns = tl.arange(0, SIZES.step)[None, :]
        is_seen = ((first - at)[:, None] <= columns) & (columns <= (last - at)[:, None])
        scores = tl.where(is_seen, scores, -float("inf"))
    return scores


@triton.jit
def _pointers(
    array: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    tokens, features = tl.arange(0, TOKENS)[:, None], tl.arange(0, SIZES.block_dim)[None, :]
    corner = ((row.to(tl.int64) * SIZES.length + start) * HEADS + head) * SIZES.head_dim
    is_inside = (tokens < SIZES.length - start) & (features < SIZES.head_dim)
    return array + corner + (tokens * (HEADS * SIZES.head_dim) + features), is_inside


@triton.jit
def load(
    array: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of one head of `[batch, length, HEADS * head_dim]`, padded with zeros."""
    if SIZES.has_descriptors:
        tile = array.load([row, start, head * SIZES.head_dim]).reshape(TOKENS, SIZES.block_dim)
    else:
        pointers, is_inside = _pointers(array, row, start, head, HEADS, TOKENS, SIZES)
        if SIZES.length % TOKENS == 0 and SIZES.head_dim == SIZES.block_dim:
            tile = tl.load(pointers)
        else:
            tile = tl.load(pointers, mask=is_inside, other=0.0)
    return tile


@triton.jit
def store(
    array_ptr: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Writes a program's own tokens."""
    pointers, is_inside = _pointers(array_ptr, row, start, head, HEADS, SIZES.own, SIZES)
    tl.store(pointers, tile.to(array_ptr.dtype.element_ty), mask=is_inside)


@triton.jit
def statistic_offsets(
    row: tl.tensor, start: tl.tensor, head: tl.tensor, TOKENS: tl.constexpr, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns offsets into `[batch, heads, length]`, and whether each is inside its row."""
    tokens = start + tl.arange(0, TOKENS)
    return (row.to(tl.int64) * SIZES.heads + head) * SIZES.length + tokens, tokens < SIZES.length
