"""How GroupNorm's programs share out `[samples, channels, positions]`, in either layout."""

import dataclasses
import math
from typing import NamedTuple

import jax
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import interpreter_block


class Tuning(NamedTuple):
    """A kernel's sizes. `run` is how many neighbouring elements a load should take at least."""

    elements: int
    warps: int
    stages: int
    run: int = 64

    @classmethod
    def of(cls, gpu: Gpu, x: jax.Array, groups: int, axis: int, is_backward: bool) -> "Tuning":
        """Returns what was fastest on an H200 for arrays like this one."""
        inner, group = math.prod(x.shape[axis + 1 :]), x.size // (len(x) * groups)
        if x.size < 2**20:
            return cls(elements=2048, warps=8, stages=3, run=16)
        if inner == 1:
            if _keeps_busy(gpu, len(x) * x.shape[axis] // 128):
                return cls(elements=4096, warps=8, stages=8, run=128)
            return cls(elements=4096, warps=8, stages=4)
        is_aligned = inner % 16 == 0 and x.dtype.itemsize == 2
        if is_aligned and group >= 2**15 and _keeps_busy(gpu, len(x) * groups):
            # Few groups are then open at once, and their second pass finds them in the cache.
            return cls(16_384, 32, 1) if is_backward else cls(8192, 16, 1)
        return cls(elements=4096, warps=8, stages=4)


# Pooling compares each of a block's channels with each other.
_MOST_CHANNELS = 128
_FEW_STEPS, _PROGRAMS_A_MULTIPROCESSOR = 8, 4


@dataclasses.dataclass(frozen=True)
class GroupTiles:
    """The sizes that a kernel is compiled for.

    A program has one sample, `span` channels, and `steps` tiles of positions.

    Attributes:
        inner: The product of the axes after the channels': 1 in Flax's layout.
        splits: How many programs share a channel's positions.
        is_whole: Whether each program has whole groups, so that one launch does both passes.
    """

    samples: int
    channels: int
    positions: int
    inner: int
    group_size: int
    span: int
    spans: int
    block_channels: int
    block_positions: int
    steps: int
    splits: int
    is_whole: bool

    @classmethod
    def of(cls, gpu: Gpu, x: jax.Array, groups: int, axis: int, tuning: Tuning) -> "GroupTiles":
        """Gives programs whole groups, unless that would leave multiprocessors idle."""
        samples, channels, inner = x.shape[0], x.shape[axis], math.prod(x.shape[axis + 1 :])
        positions, group_size = x.size // (samples * channels), channels // groups
        # Neighbours in memory are channels in Flax's layout, and positions otherwise.
        wanted = tuning.run if inner == 1 else 1
        wanted = max(wanted, tuning.elements // triton.next_power_of_2(positions))
        span = _span(min(wanted, _MOST_CHANNELS), group_size, channels, is_contiguous=inner == 1)
        block_channels = triton.next_power_of_2(span)
        block_positions = max(tuning.elements // block_channels, 1 if inner == 1 else tuning.run)
        if gpu.interpreted:
            block_positions = interpreter_block(positions, 2)
        block_positions = min(block_positions, triton.next_power_of_2(positions))
        spans, tiles = triton.cdiv(channels, span), triton.cdiv(positions, block_positions)
        is_short = tiles <= _FEW_STEPS and not gpu.interpreted
        is_whole = span % group_size == 0 and (is_short or _keeps_busy(gpu, samples * spans))
        most_programs = 2 if gpu.interpreted else _PROGRAMS_A_MULTIPROCESSOR * gpu.multiprocessors
        steps = (
            tiles if is_whole else triton.cdiv(tiles, max(1, most_programs // (samples * spans)))
        )
        sizes = samples, channels, positions, inner, group_size, span, spans
        blocks = block_channels, block_positions, steps, triton.cdiv(tiles, steps)
        return cls(*sizes, *blocks, is_whole)

    @property
    def programs(self) -> int:
        """The size of the grid."""
        return self.samples * self.splits * self.spans

    @property
    def groups(self) -> int:
        """Of each sample."""
        return self.channels // self.group_size


def _keeps_busy(gpu: Gpu, programs: int) -> bool:
    return programs >= gpu.multiprocessors * 3 // 4


def _span(wanted: int, group_size: int, channels: int, is_contiguous: bool) -> int:
    """Returns a program's channels: whole groups, if one fits a block."""
    if group_size > _MOST_CHANNELS:
        return _MOST_CHANNELS
    # Loads are 8 elements wide only if every program starts at a multiple of 8.
    aligned = math.lcm(group_size, 8)
    unit = aligned if is_contiguous and aligned <= _MOST_CHANNELS else group_size
    return min(channels, max(1, wanted // unit) * unit)


@triton.jit
def locate(TILES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the program's sample and split, its channels, and which of those are its own."""
    first = tl.program_id(0) % TILES.spans * TILES.span
    part = tl.program_id(0) // TILES.spans
    within = tl.arange(0, TILES.block_channels)
    is_own = (within < TILES.span) & (first + within < TILES.channels)
    return (part // TILES.splits).to(tl.int64), part % TILES.splits, first + within, is_own


@triton.jit
def tile_at(
    step: tl.tensor,
    sample: tl.tensor,
    split: tl.tensor,
    channels: tl.tensor,
    is_own: tl.tensor,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets and the mask of a `[channels, positions]` tile."""
    first = (split * TILES.steps + step).to(tl.int64) * TILES.block_positions
    positions = first + tl.arange(0, TILES.block_positions)
    if TILES.inner == TILES.positions:
        places = positions
    elif TILES.inner == 1:
        places = positions * TILES.channels
    else:
        places = positions // TILES.inner * (TILES.channels * TILES.inner) + positions % TILES.inner
    starts = sample * TILES.channels * TILES.positions + channels.to(tl.int64) * TILES.inner
    mask = is_own[:, None] & (positions < TILES.positions)[None, :]
    return starts[:, None] + places[None, :], mask


@triton.jit
def group_mean(values: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Gives each of a block's channels the mean of its group's values."""
    groups = tl.arange(0, TILES.block_channels) // TILES.group_size
    totals = tl.sum(tl.where(groups[:, None] == groups[None, :], values[None, :], 0.0), axis=1)
    return tl.div_rn(totals, tl.full((1,), TILES.group_size, tl.float32))
