"""GroupNorm: one kernel for each direction, which passes over its elements twice.

The first pass reduces each channel, and the second writes the result. A program with whole groups
does both, and goes back in the opposite order, so that it starts with what is still in the cache.
Otherwise each pass is a launch, and XLA pools the channels in between.
"""

from typing import Any

import jax
import numpy as np
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import (
    block_sizes,
    floats,
    like,
    load_scale,
    load_wide,
    parameter_gradient,
    stages_that_fit,
    zero_tile,
)
from fusedjax.ops._normalization import Moments, NormArrays
from fusedjax.ops.group_norm.kernel_tile import GroupTiles, Tuning, group_mean, locate, tile_at


@triton.jit
def _group_norm_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    epsilon_ptr: tl.tensor,
    given_mean_ptr: tl.tensor,  # [samples, groups]
    given_variance_ptr: tl.tensor,
    y_ptr: tl.tensor,
    mean_ptr: tl.tensor,  # [samples, groups] with `y_ptr`, and [samples, splits, channels] without
    variance_ptr: tl.tensor,
    TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    sample, split, channels, is_own = locate(TILES)
    groups = sample * TILES.groups + channels // TILES.group_size
    if given_mean_ptr is None:
        length = TILES.steps * TILES.block_positions
        count = tl.minimum(length, TILES.positions - split.to(tl.int64) * length).to(tl.float32)
        # Sums are taken about the first tile's mean, so that the variance does not cancel.
        offsets, mask = tile_at(0, sample, split, channels, is_own, TILES)
        total = load_wide(x_ptr + offsets, mask)
        origin = tl.sum(total, axis=1) / tl.minimum(count, TILES.block_positions)
        total = tl.where(mask, total - origin[:, None], 0.0)
        squares = total * total
        for step in tl.range(1, TILES.steps, num_stages=STAGES):
            offsets, mask = tile_at(step, sample, split, channels, is_own, TILES)
            centred = tl.where(mask, load_wide(x_ptr + offsets, mask) - origin[:, None], 0.0)
            total += centred
            squares += centred * centred
        drift = tl.sum(total, axis=1) / count
        mean = origin + drift
        variance = tl.maximum(tl.sum(squares, axis=1) / count - drift * drift, 0.0)
        if y_ptr is None:
            slots, is_stored = (sample * TILES.splits + split) * TILES.channels + channels, is_own
        else:
            slots, is_stored = groups, is_own & (channels % TILES.group_size == 0)
            pooled = group_mean(mean, TILES)
            variance = group_mean(variance + (mean - pooled) * (mean - pooled), TILES)
            mean = pooled
        tl.store(mean_ptr + slots, mean, mask=is_stored)
        tl.store(variance_ptr + slots, variance, mask=is_stored)
    else:
        mean = load_wide(given_mean_ptr + groups, is_own)
        variance = load_wide(given_variance_ptr + groups, is_own)

    if y_ptr is not None:
        gain = tl.rsqrt(variance + tl.load(epsilon_ptr)) * load_scale(
            scale_ptr, channels, is_own, 0
        )
        if bias_ptr is not None:
            bias = load_wide(bias_ptr + channels, is_own)
        for step in tl.range(0, TILES.steps, num_stages=STAGES):
            places, inside = tile_at(TILES.steps - 1 - step, sample, split, channels, is_own, TILES)
            y = (load_wide(x_ptr + places, inside) - mean[:, None]) * gain[:, None]
            if bias_ptr is not None:
                y += bias[:, None]
            tl.store(y_ptr + places, y, mask=inside, eviction_policy="evict_first")


@triton.jit
def _group_norm_gradient_kernel(
    x_ptr: tl.tensor,
    d_y_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    epsilon_ptr: tl.tensor,
    mean_ptr: tl.tensor,  # [samples, groups]
    variance_ptr: tl.tensor,
    given_slope_ptr: tl.tensor,  # [samples, groups]
    given_shift_ptr: tl.tensor,
    d_x_ptr: tl.tensor,
    d_scale_ptr: tl.tensor,  # [samples, splits, channels]
    d_bias_ptr: tl.tensor,
    TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    sample, split, channels, is_own = locate(TILES)
    groups = sample * TILES.groups + channels // TILES.group_size
    mean = load_wide(mean_ptr + groups, is_own)[:, None]
    gain = tl.rsqrt(load_wide(variance_ptr + groups, is_own) + tl.load(epsilon_ptr))
    scale = load_scale(scale_ptr, channels, is_own, 0)
    # The statistics take from the gradient its best fit by `slope * normed + shift`.
    if given_slope_ptr is None:
        products = zero_tile(TILES.block_channels, TILES.block_positions)
        totals = zero_tile(TILES.block_channels, TILES.block_positions)
        for step in tl.range(0, TILES.steps, num_stages=STAGES):
            offsets, mask = tile_at(step, sample, split, channels, is_own, TILES)
            d_y = load_wide(d_y_ptr + offsets, mask)
            products += d_y * (load_wide(x_ptr + offsets, mask) - mean)
            totals += d_y
        d_scale, d_bias = tl.sum(products, axis=1) * gain, tl.sum(totals, axis=1)
        slots = (sample * TILES.splits + split) * TILES.channels + channels
        tl.store(d_scale_ptr + slots, d_scale, mask=is_own)
        tl.store(d_bias_ptr + slots, d_bias, mask=is_own)
        slope = group_mean(d_scale * scale, TILES) / TILES.positions
        shift = group_mean(d_bias * scale, TILES) / TILES.positions
    else:
        slope = load_wide(given_slope_ptr + groups, is_own)
        shift = load_wide(given_shift_ptr + groups, is_own)

    if d_x_ptr is not None:
        for step in tl.range(0, TILES.steps, num_stages=STAGES):
            places, inside = tile_at(TILES.steps - 1 - step, sample, split, channels, is_own, TILES)
            centred = load_wide(x_ptr + places, inside) - mean
            d_x = load_wide(d_y_ptr + places, inside) * scale[:, None] - shift[:, None]
            d_x = (d_x - centred * (slope * gain)[:, None]) * gain[:, None]
            tl.store(d_x_ptr + places, d_x, mask=inside, eviction_policy="evict_first")


def forward(
    gpu: Gpu, groups: int, axis: int, operands: NormArrays, epsilon: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, Moments]:
    """Returns the result, and the moments of each sample's groups."""
    x = operands.x
    tuning = Tuning.of(gpu, x, groups, axis, is_backward=False)
    tiles = GroupTiles.of(gpu, x, groups, axis, tuning)
    launch = _launch(_group_norm_kernel, gpu, tiles, tuning, x.dtype.itemsize)
    inputs = {"x_ptr": x, "scale_ptr": operands.scale, "bias_ptr": operands.bias}
    inputs |= {"epsilon_ptr": epsilon, "given_mean_ptr": None, "given_variance_ptr": None}
    y, names = jax.ShapeDtypeStruct(x.shape, dtype), ("mean_ptr", "variance_ptr")
    if tiles.is_whole:
        results = launch(inputs, {"y_ptr": y} | dict.fromkeys(names, floats(len(x), groups)))
        return results["y_ptr"], Moments(*(results[name] for name in names))

    parts = floats(len(x), tiles.splits, groups, tiles.group_size)
    first = launch(inputs, {"y_ptr": None} | dict.fromkeys(names, parts))
    counts = block_sizes(tiles.positions, tiles.steps * tiles.block_positions)[:, None, None]
    moments = Moments(*(first[name] for name in names)).pool(counts, (1, 3))
    inputs |= {"given_mean_ptr": moments.mean, "given_variance_ptr": moments.variance}
    return launch(inputs, {"y_ptr": y} | dict.fromkeys(names))["y_ptr"], moments


def backward(
    gpu: Gpu,
    groups: int,
    axis: int,
    operands: NormArrays,
    epsilon: jax.Array,
    moments: Moments,
    d_y: jax.Array,
) -> NormArrays:
    x, scale = operands.x, operands.scale
    tuning = Tuning.of(gpu, x, groups, axis, is_backward=True)
    tiles = GroupTiles.of(gpu, x, groups, axis, tuning)
    element_bytes = x.dtype.itemsize + d_y.dtype.itemsize
    launch = _launch(_group_norm_gradient_kernel, gpu, tiles, tuning, element_bytes)
    inputs = {"x_ptr": x, "d_y_ptr": d_y, "scale_ptr": scale, "epsilon_ptr": epsilon}
    inputs |= {"mean_ptr": moments.mean, "variance_ptr": moments.variance}
    inputs |= {"given_slope_ptr": None, "given_shift_ptr": None}
    names = ("d_scale_ptr", "d_bias_ptr")
    shares = dict.fromkeys(names, floats(len(x), tiles.splits, groups, tiles.group_size))
    results = launch(inputs, {"d_x_ptr": like(x) if tiles.is_whole else None} | shares)
    if not tiles.is_whole:
        weights = 1.0 if scale is None else scale.astype(np.float32).reshape(1, 1, groups, -1)
        count = float(tiles.positions * tiles.group_size)
        slope, shift = ((results[name] * weights).sum((1, 3)) / count for name in names)
        inputs |= {"given_slope_ptr": slope, "given_shift_ptr": shift}
        results |= launch(inputs, {"d_x_ptr": like(x)} | dict.fromkeys(names))
    return NormArrays(
        results["d_x_ptr"],
        parameter_gradient(results["d_scale_ptr"], scale),
        parameter_gradient(results["d_bias_ptr"], operands.bias),
    )


def _launch(kernel: Any, gpu: Gpu, tiles: GroupTiles, tuning: Tuning, element_bytes: int) -> Launch:
    tile_bytes = tiles.block_channels * tiles.block_positions * element_bytes
    stages = stages_that_fit(gpu, min(tiles.steps, tuning.stages), tile_bytes)
    constants = {"TILES": tiles, "STAGES": stages}
    return Launch(kernel, gpu, tiles.programs, constants, num_warps=tuning.warps)
