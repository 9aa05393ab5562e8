"""The gradients of an adapter's factor and of its low-rank values, in one pass over the tokens."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import floats, settled, zero_tile
from fusedjax.ops.gated.api import Gated, Pair
from fusedjax.ops.gated.kernel import product_and_gradients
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
    stages: int


@triton.jit
def _factor_gradients(
    LOAD: tl.constexpr,  # Gives a block of the wide matrix, from `operands`, offsets and a mask.
    operands: tl.tuple,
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
    for first in tl.range(part * share, end, SIZES.block_tokens, num_stages=SIZES.stages):
        tokens = (first + tl.arange(0, SIZES.block_tokens)[:, None]).to(tl.int64)
        mask = (tokens < SIZES.tokens) & (columns < width)[None, :]
        wide = LOAD(operands, tokens * width + columns[None, :], mask)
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


@triton.jit
def _load_stored(operands: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(operands[0] + offsets, mask=mask, other=0.0)


@triton.jit
def _factor_gradient_kernel(
    wide_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    d_factor_ptr: tl.tensor,
    d_low_ptr: tl.tensor,
    units: tl.tensor,
    steps: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    _factor_gradients(
        _load_stored, (wide_ptr,), low_ptr, factor_ptr, d_factor_ptr, d_low_ptr, units, steps, SIZES
    )


@triton.jit
def _load_gated(operands: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the gated product, and overwrites each of its halves with that half's gradient."""
    gate_ptr, up_ptr, d_product_ptr = operands[0], operands[1], operands[2]
    IS_GELU: tl.constexpr = operands[3]
    IS_COMPILED: tl.constexpr = operands[4]
    gate = tl.load(gate_ptr + offsets, mask=mask, other=0.0)
    up = tl.load(up_ptr + offsets, mask=mask, other=0.0)
    d_product = tl.load(d_product_ptr + offsets, mask=mask, other=0.0)
    product, d_gate, d_up = product_and_gradients(gate, up, d_product, gate.dtype, IS_GELU)
    tl.store(gate_ptr + offsets, d_gate, mask=mask)
    tl.store(up_ptr + offsets, d_up, mask=mask)
    if IS_COMPILED:
        # Triton would work all this out again in each matmul's layout, and prefetch nothing.
        product = settled(product)
    return product


@triton.jit
def _gated_factor_gradient_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_product_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    d_factor_ptr: tl.tensor,
    d_low_ptr: tl.tensor,
    units: tl.tensor,
    steps: tl.tensor,
    SIZES: tl.constexpr,
    IS_GELU: tl.constexpr,
    IS_COMPILED: tl.constexpr,
) -> None:
    _factor_gradients(
        _load_gated, (gate_ptr, up_ptr, d_product_ptr, IS_GELU, IS_COMPILED),
        low_ptr, factor_ptr, d_factor_ptr, d_low_ptr, units, steps, SIZES,
    )  # fmt: skip


class _Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    waves: int = 4  # Of programs, if one wave would not fill the card


def gradients(
    gpu: Gpu, wide: jax.Array, low: jax.Array, factor: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """As `xla.Products.factor_gradients`."""
    tile = _tile(gpu, wide, _Tile(64, 256, 4, 4), _Tile(32, 256, 4, 3))
    launch, shares = _plan(_factor_gradient_kernel, gpu, tile, wide, low, factor)
    return _added(launch({"wide_ptr": wide, "low_ptr": low, "factor_ptr": factor}, shares), low)


def gated_gradients(
    gpu: Gpu, gated: Gated, halves: Pair, d_product: jax.Array, low: jax.Array, factor: jax.Array
) -> tuple[Pair, jax.Array, jax.Array | None]:
    """As `xla.Products.gated_gradients`."""
    tile = _tile(gpu, d_product, _Tile(64, 128, 8, 3, waves=16), _Tile(32, 128, 4, 2))
    flags = {"IS_GELU": gated.is_gelu, "IS_COMPILED": not gpu.interpreted}
    launch, shares = _plan(
        _gated_factor_gradient_kernel, gpu, tile, d_product, low, factor, **flags
    )
    found = launch(
        {"d_product_ptr": d_product, "low_ptr": low, "factor_ptr": factor},
        {"gate_ptr": halves[0], "up_ptr": halves[1], **shares},
    )
    return (found["gate_ptr"], found["up_ptr"]), *_added(found, low)


def _plan(
    kernel: Any, gpu: Gpu, tile: _Tile, wide: jax.Array, low: jax.Array, factor: Any, **flags: bool
) -> tuple[Launch, dict[str, Any]]:
    """Returns the launch, and the shapes of the programs' shares."""
    (tokens, width), rank = wide.shape, low.shape[1]
    blocks = tile.tokens, tile.columns, triton.next_power_of_2(rank)
    precision = dot_precision(gpu, wide.dtype)
    sizes = Sizes(tokens, rank, math.gcd(width, 16), *blocks, precision, tile.stages)
    column_tiles = triton.cdiv(width, tile.columns)
    # One wave of programs if that fills the card, or else enough of them to even out.
    wanted = gpu.multiprocessors // column_tiles
    if column_tiles * wanted < 0.9 * gpu.multiprocessors:
        wanted = max(1, tile.waves * gpu.multiprocessors // column_tiles)
    steps = triton.cdiv(tokens, wanted * tile.tokens)
    parts = triton.cdiv(tokens, steps * tile.tokens)
    constants: dict[str, Any] = {"units": width // sizes.unit, "steps": steps, "SIZES": sizes}
    d_low = floats(column_tiles, tokens, rank, if_wanted=factor is not None)
    launch = Launch(
        kernel, gpu, parts * column_tiles, constants | flags, {}, tile.warps, tile.stages
    )
    return launch, {"d_factor_ptr": floats(parts, rank, width), "d_low_ptr": d_low}


def _added(shares: dict[str, jax.Array], low: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    d_low = shares["d_low_ptr"].sum(0).astype(low.dtype) if "d_low_ptr" in shares else None
    return shares["d_factor_ptr"].sum(0), d_low


def _tile(gpu: Gpu, wide: jax.Array, on_hopper: _Tile, otherwise: _Tile) -> _Tile:
    if gpu.interpreted:
        return _Tile(interpreter_block(len(wide), 32), interpreter_block(wide.shape[1], 32), 4, 1)
    if wide.dtype == jnp.float32 or gpu.capability < 80:
        return _Tile(32, 64, 4, 1)
    return on_hopper if gpu.capability == 90 else otherwise
