"""Which tokens a program of the delta rule takes: a row's pieces, or one chunk of them."""

from typing import Any

import triton
import triton.language as tl

from fusedjax.ops.delta_rule.pieces import Chunks, Pieces

_PIECE_FIELDS, _CHUNK_FIELDS = tl.constexpr(len(Pieces._fields)), tl.constexpr(len(Chunks._fields))


@triton.jit
def find_walk(SIZES: tl.constexpr) -> Any:
    """Returns a `walk_launch` program's block, flat state index, row, value head and key head."""
    block, row_head = tl.program_id(0) % SIZES.value_blocks, tl.program_id(0) // SIZES.value_blocks
    row, head = row_head // SIZES.heads, row_head % SIZES.heads
    key_head = head // (SIZES.heads // SIZES.key_heads)
    return block, row_head, row, head, key_head


@triton.jit
def count_pieces(pieces_ptr: tl.tensor, row: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Without a packing, a row is one piece."""
    count = 1
    if pieces_ptr is not None:
        count = tl.load(pieces_ptr + (row * SIZES.pieces + 1) * _PIECE_FIELDS - 1)
    return count


@triton.jit
def find_piece(pieces_ptr: tl.tensor, row: tl.tensor, piece: tl.tensor, SIZES: tl.constexpr) -> Any:
    """Returns the first six fields of `Pieces`."""
    start, stop, first_chunk, reads, pops, writes = 0, SIZES.length, 0, -1, 0, -1
    if pieces_ptr is not None:
        at = pieces_ptr + (row * SIZES.pieces + piece) * _PIECE_FIELDS
        start, stop, first_chunk = tl.load(at), tl.load(at + 1), tl.load(at + 2)
        reads, pops, writes = tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
    return start, stop, first_chunk, reads, pops, writes


@triton.jit
def find_chunk(SIZES: tl.constexpr) -> Any:
    """Returns the flat index, row, chunk, value head and key head of a program that has a chunk."""
    head, row_chunk = tl.program_id(0) % SIZES.heads, tl.program_id(0) // SIZES.heads
    row, chunk = row_chunk // SIZES.chunks, row_chunk % SIZES.chunks
    index = (row * SIZES.heads + head) * SIZES.chunks + chunk
    return index, row, chunk, head, head // (SIZES.heads // SIZES.key_heads)


@triton.jit
def chunk_bounds(
    chunks_ptr: tl.tensor, row: tl.tensor, chunk: tl.tensor, SIZES: tl.constexpr
) -> Any:
    """Returns a chunk's first token, and one that it stops before if it is not full by then."""
    start, stop = chunk * SIZES.chunk, SIZES.length
    if chunks_ptr is not None:
        at = chunks_ptr + (row * SIZES.chunks + chunk) * _CHUNK_FIELDS
        start, stop = tl.load(at), tl.load(at + 1)
    return start, stop


@triton.jit
def find_tokens(
    offsets_ptr: tl.tensor, row: tl.tensor, start: tl.tensor, stop: tl.tensor, SIZES: tl.constexpr
) -> Any:
    """Returns a chunk's indices in the flat batch, which exist, and which are not padding."""
    places = start + tl.arange(0, SIZES.chunk)
    tokens, exists = row.to(tl.int64) * SIZES.length + places, places < stop
    is_real = exists
    if offsets_ptr is not None:
        is_real = tl.load(offsets_ptr + tokens, mask=exists, other=-1) >= 0
    return tokens, exists, is_real
