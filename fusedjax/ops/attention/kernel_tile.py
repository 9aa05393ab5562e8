"""How the attention kernels load and store their tiles, and cap their scores.

A `place` is a row of the batch, a first token and a head. Arrays are
`[batch, length, HEADS * head_dim]`.
"""

import triton
import triton.language as tl

from fusedjax.ops._kernel_tile import LOG2_E, tanh
from fusedjax.ops.attention.kernel_route import LAST, REPAIR, field


@triton.jit
def bend(products: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns the scores over `SIZES.gain`: the products as they are, or the cap's tanh."""
    if SIZES.softcap > 0:
        if SIZES.is_float32:
            products = tanh(products * (SIZES.scale / SIZES.softcap))
        else:  # Near 0 this form cancels, by far less than the weights are then rounded.
            root = tl.rsqrt(1.0 + tl.exp2(products * (2 * LOG2_E * SIZES.scale / SIZES.softcap)))
            products = 1.0 - 2.0 * root * root
    return products


@triton.jit
def before_bending(d_scores: tl.tensor, bent: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns the gradient of the scaled products."""
    if SIZES.softcap > 0:
        d_scores *= 1.0 - bent * bent
    return d_scores


@triton.jit
def _pointers(
    array_ptr: tl.tensor,
    place: tl.tuple,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row, start, head = place
    tokens, features = tl.arange(0, TOKENS)[:, None], tl.arange(0, SIZES.block_dim)[None, :]
    corner = ((row.to(tl.int64) * SIZES.length + start) * HEADS + head) * SIZES.head_dim
    is_inside = (tokens < SIZES.length - start) | (SIZES.length % TOKENS == 0)
    is_inside &= (features < SIZES.head_dim) | (SIZES.head_dim == SIZES.block_dim)
    return array_ptr + corner + (tokens * (HEADS * SIZES.head_dim) + features), is_inside


@triton.jit
def load_own(
    array_ptr: tl.tensor, place: tl.tuple, HEADS: tl.constexpr, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns a program's own tile. These loads overlap, where descriptors would wait in turn."""
    pointers, is_inside = _pointers(array_ptr, place, HEADS, SIZES.own, SIZES)
    return tl.load(pointers, mask=is_inside, other=0.0)


@triton.jit
def load_step(
    array: tl.tensor,
    place: tl.tuple,
    ranges_ptr: tl.tensor,
    HEADS: tl.constexpr,
    PHASE: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns a step's tile, with zeros past the ends. A repair reads padding as 0 too."""
    row, start, head = place
    if SIZES.has_descriptors:
        tile = array.load([row, start, head * SIZES.head_dim]).reshape(SIZES.step, SIZES.block_dim)
    else:
        pointers, is_inside = _pointers(array, place, HEADS, SIZES.step, SIZES)
        tile = tl.load(pointers, mask=is_inside, other=0.0)
    if PHASE == REPAIR:
        tile = without_padding(tile, start, ranges_ptr, SIZES)
    return tile


@triton.jit
def without_padding(
    tile: tl.tensor, start: tl.tensor, ranges_ptr: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns the tile of the tokens from `start`, with zeros in the rows of padding."""
    tokens = start + tl.arange(0, tile.shape[0])[:, None]
    return tl.where(field(ranges_ptr, LAST, tokens, SIZES) >= 0, tile, 0.0)


@triton.jit
def has_nan(tile: tl.tensor) -> tl.tensor:
    """Returns whether a tile holds a NaN, or infinities of both signs."""
    total = tl.sum(tl.sum(tile, 1))
    return total != total


@triton.jit
def store(
    array_ptr: tl.tensor, tile: tl.tensor, place: tl.tuple, HEADS: tl.constexpr, SIZES: tl.constexpr
) -> None:
    """Writes a program's own tokens."""
    pointers, is_inside = _pointers(array_ptr, place, HEADS, SIZES.own, SIZES)
    tl.store(pointers, tile.to(array_ptr.dtype.element_ty), mask=is_inside)


@triton.jit
def statistic_offsets(
    place: tl.tuple, TOKENS: tl.constexpr, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns offsets into `[batch, heads, length]`, and whether each is inside its row."""
    row, start, head = place
    tokens = start + tl.arange(0, TOKENS)
    return (row.to(tl.int64) * SIZES.heads + head) * SIZES.length + tokens, tokens < SIZES.length
