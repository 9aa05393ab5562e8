"""The gradients of an adapter's factor and of its low-rank values, in one pass over the tokens."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import floats, zero_tile
from fusedjax.ops.matmul.kernel import load_block
from fusedjax.ops.matmul.tiling import dot_precision


class Sizes(NamedTuple):
    """What the kernel is compiled for. The width is not, so that a layer's projections share it."""

    tokens: int
    rank: int
    unit: int  # What the width is a multiple of
    block_tokens: int
    block_columns: int
    block_rank: int
    precision: str


@triton.jit
def _factor_gradient_kernel(
    wide_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    d_factor_ptr: tl.tensor,  # Each range of tokens' share of `low.T @ wide`
    d_low_ptr: tl.tensor,  # Each tile of columns' share of `wide @ factor.T`
    units: tl.tensor,
    steps: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    # As products, these tell the compiler that the loads are aligned.
    width, share = units * SIZES.unit, steps * SIZES.block_tokens
    column_tiles = tl.cdiv(width, SIZES.block_columns)
    part, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    columns = column_tile * SIZES.block_columns + tl.arange(0, SIZES.block_columns)
    ranks = tl.arange(0, SIZES.block_rank)[None, :]
    is_inside = (columns < width)[:, None] & (ranks < SIZES.rank)
    if factor_ptr is not None:
        factor = tl.load(factor_ptr + ranks * width + columns[:, None], mask=is_inside, other=0.0)
    total = zero_tile(SIZES.block_columns, SIZES.block_rank)
    end = tl.minimum(part * share + share, SIZES.tokens)
    for first in range(part * share, end, SIZES.block_tokens):
        tokens = (first + tl.arange(0, SIZES.block_tokens)[:, None]).to(tl.int64)
        mask = (tokens < SIZES.tokens) & (columns < width)[None, :]
        wide = tl.load(wide_ptr + tokens * width + columns[None, :], mask=mask, other=0.0)
        low = load_block(
            low_ptr, first, 0, SIZES.tokens, SIZES.rank, SIZES.block_tokens, SIZES.block_rank, False
        )
        total = tl.dot(wide.T, low, total, input_precision=SIZES.precision)
        if factor_ptr is not None:
            d_low = tl.dot(wide, factor, input_precision=SIZES.precision)
            places = (column_tile.to(tl.int64) * SIZES.tokens + tokens) * SIZES.rank + ranks
            tl.store(d_low_ptr + places, d_low, (tokens < SIZES.tokens) & (ranks < SIZES.rank))
    lines = (part * SIZES.rank + ranks).to(tl.int64)
    tl.store(d_factor_ptr + lines * width + columns[:, None], total, mask=is_inside)


def gradients(
    gpu: Gpu, wide: jax.Array, low: jax.Array, factor: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """As `xla.Products.factor_gradients`."""
    (tokens, width), rank = wide.shape, low.shape[1]
    block_tokens, block_columns, stages = _tile(gpu, wide)
    block_rank, precision = triton.next_power_of_2(rank), dot_precision(gpu, wide.dtype)
    sizes = Sizes(
        tokens, rank, math.gcd(width, 16), block_tokens, block_columns, block_rank, precision
    )
    column_tiles = triton.cdiv(width, block_columns)
    # One wave of programs if that fills the card, or else enough of them to even out.
    wanted = gpu.multiprocessors // column_tiles
    if column_tiles * wanted < 0.9 * gpu.multiprocessors:
        wanted = max(1, 4 * gpu.multiprocessors // column_tiles)
    steps = triton.cdiv(tokens, wanted * block_tokens)
    parts = triton.cdiv(tokens, steps * block_tokens)
    constants: dict[str, Any] = {"units": width // sizes.unit, "steps": steps, "SIZES": sizes}
    d_low = floats(column_tiles, tokens, rank, if_wanted=factor is not None)
    shares = Launch(_factor_gradient_kernel, gpu, parts * column_tiles, constants, {}, 4, stages)(
        {"wide_ptr": wide, "low_ptr": low, "factor_ptr": factor},
        {"d_factor_ptr": floats(parts, rank, width), "d_low_ptr": d_low},
    )
    sums = {name: each.sum(0) for name, each in shares.items()}
    return sums["d_factor_ptr"], None if factor is None else sums["d_low_ptr"].astype(low.dtype)


def _tile(gpu: Gpu, wide: jax.Array) -> tuple[int, int, int]:
    """Returns the tokens and the columns of a block, and the stages."""
    if gpu.interpreted:
        return interpreter_block(len(wide), 32), interpreter_block(wide.shape[1], 32), 1
    if wide.dtype == jnp.float32 or gpu.capability < 80:
        return 32, 64, 1
    return (64, 256, 4) if gpu.capability == 90 else (32, 256, 3)
