"""How the attention kernels load and store their tiles, and cap their scores.

A `place` is a row of the batch, a first token and a head. Arrays are
`[batch, length, HEADS * head_dim]`.
"""

import triton
import triton.language as tl

from fusedjax.ops._kernel_tile import LOG2_E, tanh
from fusedjax.ops.attention.kernel_route import LAST, PADDED_EDGES, field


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
def _load(
    array: tl.tensor,
    place: tl.tuple,
    ranges_ptr: tl.tensor,  # Given, padding is read as 0.
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    row, start, head = place
    if SIZES.has_descriptors and ranges_ptr is None:
        tile = array.load([row, start, head * SIZES.head_dim]).reshape(TOKENS, SIZES.block_dim)
    else:
        pointers, mask = _pointers(array, place, HEADS, TOKENS, SIZES)
        if ranges_ptr is not None:
            mask &= field(ranges_ptr, LAST, start + tl.arange(0, TOKENS)[:, None], SIZES) >= 0
        tile = tl.load(pointers, mask=mask, other=0.0)
    return tile


@triton.jit
def load_own(
    array: tl.tensor,
    place: tl.tuple,
    ranges_ptr: tl.tensor,
    HEADS: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns a program's own tile, with zeros for padding and past the ends."""
    return _load(array, place, ranges_ptr if SIZES.has_padding else None, HEADS, SIZES.own, SIZES)


@triton.jit
def load_step(
    source: tl.tuple,  # The array, and for rows with padding its pointer
    place: tl.tuple,
    ranges_ptr: tl.tensor,
    HEADS: tl.constexpr,
    PHASE: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns a step's tile. Padding is read as 0, since no weight of 0 would hide a NaN."""
    if SIZES.phases[PHASE] == PADDED_EDGES:
        tile = _load(source[1], place, ranges_ptr, HEADS, SIZES.step, SIZES)
    else:
        tile = _load(source[0], place, None, HEADS, SIZES.step, SIZES)
    return tile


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
