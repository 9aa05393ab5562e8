"""The rotation of queries and keys. Sines and cosines are made in registers, once for all heads."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import like, load_wide
from fusedjax.ops.rope.rotary import Angles

# The pairs of a tile. One warp takes it, since each further warp would repeat the sines.
_MOST_PAIRS, _WARPS = 1024, 1
# Each token costs its own sines, so a tile takes more of them only to reach this many pairs.
_LEAST_PAIRS = 256


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """The sizes that the kernel is compiled for. Positions repeat every `period` tokens."""

    tokens: int
    heads: int
    head_dim: int
    pairs: int
    kinds: int
    period: int
    block_tokens: int
    block_heads: int
    block_pairs: int
    block_rest: int


@triton.jit
def _rope_kernel(
    x_ptr: tl.tensor,  # [tokens, heads, head_dim]
    positions_ptr: tl.tensor,  # [kinds, period]
    frequencies_ptr: tl.tensor,  # [pairs]
    kinds_ptr: tl.tensor,  # [pairs], or None
    y_ptr: tl.tensor,
    TILES: tl.constexpr,
    COS_FACTOR: tl.constexpr,
    SIN_FACTOR: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TILES.block_tokens
    tokens += tl.arange(0, TILES.block_tokens)[:, None, None]
    pairs = tl.arange(0, TILES.block_pairs)[None, None, :]
    in_tokens, in_pairs = tokens < TILES.tokens, pairs < TILES.pairs
    positions_ptr += tokens % TILES.period
    positions = tl.load(positions_ptr).to(tl.float32)
    if kinds_ptr is not None:
        kinds = tl.load(kinds_ptr + pairs, mask=in_pairs, other=0)
        for kind in tl.static_range(1, tl.constexpr(TILES.kinds)):
            of_kind = tl.load(positions_ptr + kind * TILES.period).to(tl.float32)
            positions = tl.where(kinds == kind, of_kind, positions)
    radians = positions * load_wide(frequencies_ptr + pairs, in_pairs)
    cos, sin = tl.cos(radians) * COS_FACTOR, tl.sin(radians) * SIN_FACTOR

    for first_head in range(0, TILES.heads, TILES.block_heads):
        heads = first_head + tl.arange(0, TILES.block_heads)[None, :, None]
        starts = (tokens * TILES.heads + heads) * TILES.head_dim
        in_heads = in_tokens & (heads < TILES.heads)
        offsets, mask = starts + pairs, in_heads & in_pairs
        first = load_wide(x_ptr + offsets, mask)
        second = load_wide(x_ptr + offsets + TILES.pairs, mask)
        if TILES.block_rest > 0:
            rest = 2 * TILES.pairs + tl.arange(0, TILES.block_rest)[None, None, :]
            in_rest = in_heads & (rest < TILES.head_dim)
            unturned = tl.load(x_ptr + starts + rest, mask=in_rest)
            tl.store(y_ptr + starts + rest, unturned, mask=in_rest)
        tl.store(y_ptr + offsets, first * cos - second * sin, mask=mask)
        tl.store(y_ptr + offsets + TILES.pairs, second * cos + first * sin, mask=mask)


def rotate(gpu: Gpu, x: jax.Array, angles: Angles, amplitude: float, is_inverse: bool) -> jax.Array:
    """Returns `x` turned by the angles, or by their opposites, and times `amplitude`."""
    positions = _one_period(angles.positions, x.shape[:-2])
    tiles = _tiles(gpu, x, len(angles.frequencies), *positions.shape)
    factors = {"COS_FACTOR": amplitude, "SIN_FACTOR": -amplitude if is_inverse else amplitude}
    programs = triton.cdiv(tiles.tokens, tiles.block_tokens)
    launch = Launch(_rope_kernel, gpu, programs, {"TILES": tiles, **factors}, num_warps=_WARPS)
    inputs = {"positions_ptr": positions, "frequencies_ptr": angles.frequencies}
    return launch({"x_ptr": x, **inputs, "kinds_ptr": angles.kinds}, {"y_ptr": like(x)})["y_ptr"]


def _one_period(positions: jax.Array, tokens: tuple[int, ...]) -> jax.Array:
    """Returns `[kinds, period]`. Leading axes that broadcast are left to the kernel."""
    kinds, *sizes = positions.shape
    shared = next((axis for axis, size in enumerate(sizes) if size > 1), len(sizes))
    shape = (kinds, *sizes[:shared], *tokens[shared:])
    return jnp.broadcast_to(positions, shape).reshape(kinds, -1)


def _tiles(gpu: Gpu, x: jax.Array, pairs: int, kinds: int, period: int) -> _Tiles:
    tokens, (heads, head_dim) = math.prod(x.shape[:-2]), x.shape[-2:]
    block_pairs, rest = triton.next_power_of_2(pairs), head_dim - 2 * pairs
    block_rest = triton.next_power_of_2(rest) if rest else 0
    width = max(block_pairs, block_rest // 2)
    block_heads = min(max(1, _MOST_PAIRS // width), triton.next_power_of_2(heads))
    block_tokens = max(1, _LEAST_PAIRS // (block_heads * width))
    if gpu.interpreted:
        block_heads, block_tokens = interpreter_block(heads, 2), interpreter_block(tokens, 2)
    blocks = min(block_tokens, triton.next_power_of_2(tokens)), block_heads, block_pairs, block_rest
    return _Tiles(tokens, heads, head_dim, pairs, kinds, period, *blocks)
