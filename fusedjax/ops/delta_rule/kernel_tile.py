"""What the delta rule's kernels share: their sizes, and the tiles of one chunk of one head.

`xla.py` explains the method. Here queries and keys enter the matmuls as they came,
and their norms go into factors on the rows and columns, so normalising rounds nothing.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._base.spans import Spans
from fusedjax._base.trees import Trees, most_cuts, most_open_forks
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import floats, load_wide
from fusedjax.ops.delta_rule import xla
from fusedjax.ops.delta_rule.pieces import find_chunks, find_pieces, most_chunks
from fusedjax.ops.delta_rule.xla import DeltaArrays, Layout
from fusedjax.ops.matmul.tiling import dot_precision

_EPSILON = tl.constexpr(xla.NORM_EPSILON)
_GRID = tl.constexpr(xla.DECAY_GRID)
LEAST_LOG_DECAY = tl.constexpr(xla.LEAST_LOG_DECAY)
FACTORS = tl.constexpr(5)


class Sizes(NamedTuple):
    """The shapes and options of one call."""

    batch: int
    length: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    chunk: int
    chunks: int
    pieces: int
    forks: int
    block_key: int
    block_value: int
    value_blocks: int
    stages: int
    scale: float
    normalize: bool
    precision: str

    @classmethod
    def of(
        cls, gpu: Gpu, operands: DeltaArrays, layout: Layout, scale: float, normalize: bool
    ) -> Self:
        """Takes the largest chunk, up to 64 tokens, whose tiles fit the card's shared memory."""
        batch, length, key_heads, key_dim = operands.key.shape
        heads, value_dim = operands.value.shape[2:]
        block_key = max(16, triton.next_power_of_2(key_dim))
        # Cards before Ampere widen every tile, since Triton uses no tensor cores there.
        item_bytes = operands.key.dtype.itemsize if gpu.capability >= 80 else 4
        tile_bytes = 1024 * (16 if gpu.capability in (80, 90, 100) else 8)
        chunk = max(16, min(64, tile_bytes // (block_key * item_bytes)))
        precision = dot_precision(gpu, operands.key.dtype)
        if item_bytes == 4 and precision == "ieee" and not gpu.interpreted:
            # Without tensor cores a matmul is unrolled, and larger ones take minutes to assemble.
            chunk = 16
        if has_trees := isinstance(layout, Trees):  # A short row of trees is mostly cuts.
            chunk = min(chunk, max(16, triton.next_power_of_2(length)))
        block_value = max(16, min(chunk, triton.next_power_of_2(value_dim)))
        # On Hopper, Triton starts a step's loads last, so only those two steps ahead overlap work.
        ahead = 2 if is_tuned(gpu, operands.key.dtype) else int(gpu.capability >= 80)
        return cls(
            *(batch, length, key_heads, heads, key_dim, value_dim),
            chunk=chunk,
            chunks=most_chunks(length, chunk) if has_trees else triton.cdiv(length, chunk),
            pieces=most_cuts(length) + 1,
            forks=most_open_forks(length),
            block_key=block_key,
            block_value=block_value,
            value_blocks=triton.cdiv(value_dim, block_value),
            # Packed rows load the offsets first, and each level of loads has its own stages.
            stages=1 + ahead * (1 if layout is None else 2),
            scale=scale,
            normalize=normalize,
            precision=precision,
        )

    def per_chunk(self, *shape: int, dtype: Any) -> jax.ShapeDtypeStruct:
        """Returns a fresh output with an entry for each value head and chunk."""
        return jax.ShapeDtypeStruct((self.batch * self.heads * self.chunks, *shape), dtype)


class Tables(NamedTuple):
    """A layout as the kernels read it: `Spans`, and then `Pieces` and `Chunks` stacked."""

    numbers: jax.Array | None = None
    offsets: jax.Array | None = None
    pieces: jax.Array | None = None
    chunks: jax.Array | None = None

    @classmethod
    def of(cls, layout: Layout, sizes: Sizes) -> Self:
        """Whole rows need none."""
        if not isinstance(layout, Trees):
            return cls(*layout or ())
        pieces = find_pieces(layout, sizes.chunk)
        chunks = find_chunks(pieces, sizes.chunk, sizes.chunks)
        return cls(*Spans.of_trees(layout), jnp.stack(pieces, -1), jnp.stack(chunks, -1))

    def stack(self, sizes: Sizes) -> jax.ShapeDtypeStruct | None:
        """Returns a walk's room for the states at open forks."""
        entries = sizes.batch * sizes.heads * sizes.forks
        return floats(entries, sizes.key_dim, sizes.value_dim, if_wanted=self.pieces is not None)


def is_tuned(gpu: Gpu, dtype: Any) -> bool:
    """Whether the deeper pipelines that were fastest on an H200 fit."""
    return gpu.capability == 90 and jnp.dtype(dtype).itemsize == 2


def walk_launch(kernel: Any, gpu: Gpu, sizes: Sizes) -> Launch:
    """Returns a launch whose programs each take a block of one head's state along a row."""
    programs = sizes.batch * sizes.heads * sizes.value_blocks
    return Launch(kernel, gpu, programs, {"SIZES": sizes})


def token_inputs(operands: DeltaArrays, tables: Tables, *names: str) -> dict[str, Any]:
    """Returns these arrays, and the offsets, under the names of the kernels' parameters."""
    arrays = operands._asdict() | tables._asdict()
    return {f"{name}_ptr": arrays[name] for name in (*names, "offsets")}


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, like: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Multiplies in the dtype of `like`, and sums in float32."""
    return tl.dot(left.to(like.dtype), right.to(like.dtype), input_precision=SIZES.precision)


@triton.jit
def key_tile(
    tokens: tl.tensor, mask: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SIZES: tl.constexpr
) -> Any:
    """Returns the places and mask of these tokens in an array of `[tokens, HEADS, key_dim]`."""
    features = tl.arange(0, SIZES.block_key)[None, :]
    places = (tokens[:, None] * HEADS + head) * SIZES.key_dim + features
    return places, mask[:, None] & (features < SIZES.key_dim)


@triton.jit
def value_tile(
    tokens: tl.tensor, mask: tl.tensor, head: tl.tensor, block: tl.tensor, SIZES: tl.constexpr
) -> Any:
    """As `key_tile`, for one block of the values' features."""
    features = block * SIZES.block_value + tl.arange(0, SIZES.block_value)[None, :]
    places = (tokens[:, None] * SIZES.heads + head) * SIZES.value_dim + features
    return places, mask[:, None] & (features < SIZES.value_dim)


@triton.jit
def state_tile(index: tl.tensor, block: tl.tensor, SIZES: tl.constexpr) -> Any:
    """Returns the places and mask of one block of a `[key_dim, value_dim]` state."""
    rows = tl.arange(0, SIZES.block_key)[:, None]
    columns = block * SIZES.block_value + tl.arange(0, SIZES.block_value)[None, :]
    places = (index.to(tl.int64) * SIZES.key_dim + rows) * SIZES.value_dim + columns
    return places, (rows < SIZES.key_dim) & (columns < SIZES.value_dim)


@triton.jit
def stack_entry(
    stack_ptr: tl.tensor,
    row_head: tl.tensor,
    entry: tl.tensor,
    block: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns the pointers to a walk's block of the state at an open fork."""
    tl.debug_barrier()  # Other threads may have written what this one reads, or the reverse.
    index = row_head * SIZES.forks + tl.minimum(entry, SIZES.forks - 1)
    return stack_ptr + state_tile(index, block, SIZES)[0]


@triton.jit
def square_places(index: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns the places of a chunk's `[chunk, chunk]` matrix."""
    places = tl.arange(0, SIZES.chunk)
    return (index.to(tl.int64) * SIZES.chunk + places[:, None]) * SIZES.chunk + places[None, :]


@triton.jit
def solve(
    inverse_ptr: tl.tensor,
    remainder_ptr: tl.tensor,
    index: tl.tensor,
    right: tl.tensor,
    SIZES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    IS_CAREFUL: tl.constexpr,
) -> tl.tensor:
    """Multiplies by a chunk's inverse, which in 16 bits is the sum of two matrices.

    When keys repeat, the roundings of one alone add up, and can make the state grow without bound.
    The inverse then takes differences of nearly equal rows, so `IS_CAREFUL` splits `right` too.
    """
    inverse = tl.load(inverse_ptr + square_places(index, SIZES))
    inverse = tl.trans(inverse) if TRANSPOSED else inverse
    result = dot(inverse, right, inverse, SIZES)
    if remainder_ptr is not None:
        remainder = tl.load(remainder_ptr + square_places(index, SIZES))
        result += dot(tl.trans(remainder) if TRANSPOSED else remainder, right, inverse, SIZES)
        if IS_CAREFUL:
            result += dot(inverse, right - right.to(inverse.dtype), inverse, SIZES)
    return result


@triton.jit
def factor_places(index: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns the places of the first of a chunk's `FACTORS` vectors."""
    return index.to(tl.int64) * FACTORS * SIZES.chunk + tl.arange(0, SIZES.chunk)


@triton.jit
def load_factors(factors_ptr: tl.tensor, index: tl.tensor, SIZES: tl.constexpr) -> Any:
    """Returns `beta` and the factors on a token's two reads and its write, and the state's own."""
    pointers = factors_ptr + factor_places(index, SIZES)[:, None]
    return (
        tl.load(pointers),
        tl.load(pointers + SIZES.chunk),
        tl.load(pointers + 2 * SIZES.chunk),
        tl.load(pointers + 3 * SIZES.chunk),
        tl.load(factors_ptr + (index.to(tl.int64) + 1) * FACTORS * SIZES.chunk - 1),
    )


@triton.jit
def load_keys(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    tokens: tl.tensor,
    is_real: tl.tensor,
    key_head: tl.tensor,
    SIZES: tl.constexpr,
) -> Any:
    """Returns a chunk's queries and keys as they are stored, with 0 for padding."""
    places, mask = key_tile(tokens, is_real, key_head, SIZES.key_heads, SIZES)
    query = tl.load(query_ptr + places, mask=mask, other=0.0)
    return query, tl.load(key_ptr + places, mask=mask, other=0.0)


@triton.jit
def to_unit(x: tl.tensor) -> tl.tensor:
    """Returns what takes each row to a length of 1."""
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + _EPSILON)


@triton.jit
def inverse_norms(x: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns what the call multiplies each row by."""
    return to_unit(x) if SIZES.normalize else tl.full((SIZES.chunk,), 1, tl.float32)


@triton.jit
def decays(
    log_decay: tl.tensor,
    numbers_ptr: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    SIZES: tl.constexpr,
) -> Any:
    """Returns what is left at token `i` of token `j`'s write, and of the chunk's first state.

    The third result is what is left of each token's write at the chunk's end.
    """
    places = tl.arange(0, SIZES.chunk)
    log_decay = tl.where(log_decay < LEAST_LOG_DECAY, LEAST_LOG_DECAY, log_decay)
    coarse = tl.floor(log_decay * _GRID + 0.5) / _GRID
    coarse, fine = tl.cumsum(coarse, 0), tl.cumsum(log_decay - coarse, 0)
    is_seen = places[:, None] >= places[None, :]
    from_state = tl.exp(coarse + fine)
    if numbers_ptr is not None:
        numbers_ptr += row.to(tl.int64) * SIZES.length
        numbers = tl.load(numbers_ptr + tl.minimum(start + places, stop - 1))
        previous = tl.load(numbers_ptr + start - 1, mask=start > 0, other=0)
        is_seen &= numbers[:, None] == numbers[None, :]
        from_state = tl.where(numbers == previous, from_state, 0.0)
    exponents = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    between = tl.where(is_seen, tl.exp(exponents), 0.0)
    return (
        between,
        from_state,
        tl.sum(tl.where(places[:, None] == SIZES.chunk - 1, between, 0.0), 0),
    )


@triton.jit
def load_gate(
    gate_ptr: tl.tensor, tokens: tl.tensor, is_real: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns a chunk's `log_decay` or `beta`, with 0 for padding."""
    return load_wide(gate_ptr + tokens * SIZES.heads + head, is_real)
