"""RMSNorm, its fused forms and LayerNorm: one kernel for each direction.

A program holds whole rows. Rows too wide for that take two launches: the first reduces each block
of columns, and the second is given the rows' totals.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import (
    block_sizes,
    floats,
    like,
    load_scale,
    load_wide,
    parameter_gradient,
    silu_and_slope,
    stages_that_fit,
    zero_tile,
)
from fusedjax.ops._normalization import Moments, NormArrays, RowOptions


class _Tuning(NamedTuple):
    elements: int  # Of a tile, unless one row is more.
    elements_a_thread: int


_FORWARD = _Tuning(elements=4096, elements_a_thread=32)
_BACKWARD = _Tuning(elements=4096, elements_a_thread=16)
# The backward pass is persistent, so that there are few shares of the parameters' gradients.
_WALKERS_A_MULTIPROCESSOR, _STAGES = 2, 3
_WIDEST_ROW, _BLOCK_OF_WIDER_ROW = 16_384, 4096


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """The sizes that a kernel is compiled for."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    row_blocks: int
    column_blocks: int

    @classmethod
    def of(cls, gpu: Gpu, x: jax.Array, tuning: _Tuning) -> "_Tiles":
        rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
        is_whole = columns <= _WIDEST_ROW
        block_columns = triton.next_power_of_2(columns) if is_whole else _BLOCK_OF_WIDER_ROW
        block_rows = max(1, tuning.elements // block_columns)
        if gpu.interpreted:
            block_rows = min(interpreter_block(rows // 2, 2), 2**18 // block_columns)
        block_rows = min(block_rows, triton.next_power_of_2(rows))
        blocks = triton.cdiv(rows, block_rows), triton.cdiv(columns, block_columns)
        return cls(rows, columns, block_rows, block_columns, *blocks)

    def warps(self, tuning: _Tuning) -> int:
        elements = self.block_rows * self.block_columns
        return min(16, max(1, elements // (32 * tuning.elements_a_thread)))


@triton.jit
def _locate_columns(TILES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the program's number down the rows and across them, and its columns."""
    # In int64, since an offset passes 2**31 at 524,288 rows of 4,096.
    down = (tl.program_id(0) // TILES.column_blocks).to(tl.int64)
    across = tl.program_id(0) % TILES.column_blocks
    return down, across, across * TILES.block_columns + tl.arange(0, TILES.block_columns)


@triton.jit
def _row_norm_kernel(
    x_ptr: tl.tensor,  # [rows, columns]
    residual_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    epsilon_ptr: tl.tensor,
    given_mean_ptr: tl.tensor,  # [rows]
    given_variance_ptr: tl.tensor,
    y_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    mean_ptr: tl.tensor,  # [rows, column_blocks]
    variance_ptr: tl.tensor,
    TILES: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    down, across, columns = _locate_columns(TILES)
    rows = down * TILES.block_rows + tl.arange(0, TILES.block_rows)
    in_rows, in_columns = rows < TILES.rows, columns < TILES.columns
    offsets = rows[:, None] * TILES.columns + columns[None, :]
    mask = in_rows[:, None] & in_columns[None, :]
    x = load_wide(x_ptr + offsets, mask)
    if gate_ptr is not None:
        gate = load_wide(gate_ptr + offsets, mask)
    if residual_ptr is not None:
        # The backward pass sees the rounded sum, so that is what is normalised.
        x = (x + load_wide(residual_ptr + offsets, mask)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + offsets, x, mask=mask)
        x = x.to(tl.float32)

    if given_variance_ptr is None:
        count = tl.minimum(TILES.block_columns, TILES.columns - across * TILES.block_columns)
        slots = rows * TILES.column_blocks + across
        if mean_ptr is not None:
            mean = tl.div_rn(tl.sum(x, axis=1), count.to(tl.float32))
            x = tl.where(in_columns[None, :], x - mean[:, None], 0.0)
        variance = tl.sum(x * x, axis=1) / count
    else:
        if given_mean_ptr is not None:
            x -= load_wide(given_mean_ptr + rows, in_rows)[:, None]
        variance = load_wide(given_variance_ptr + rows, in_rows)

    if y_ptr is not None:
        y = x * tl.rsqrt(variance + tl.load(epsilon_ptr))[:, None]
        y *= load_scale(scale_ptr, columns, in_columns, OFFSET)[None, :]
        if bias_ptr is not None:
            y += load_wide(bias_ptr + columns, in_columns)[None, :]
        if gate_ptr is not None:
            y *= gate * tl.sigmoid(gate)
        tl.store(y_ptr + offsets, y, mask=mask)
    if mean_ptr is not None:
        tl.store(mean_ptr + slots, mean, mask=in_rows)
    if variance_ptr is not None:
        tl.store(variance_ptr + slots, variance, mask=in_rows)


@triton.jit
def _row_norm_gradient_kernel(
    x_ptr: tl.tensor,  # [rows, columns]
    gate_ptr: tl.tensor,
    d_y_ptr: tl.tensor,
    d_sum_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    epsilon_ptr: tl.tensor,
    mean_ptr: tl.tensor,  # [rows]
    variance_ptr: tl.tensor,
    given_slope_ptr: tl.tensor,  # [rows]
    given_shift_ptr: tl.tensor,
    d_x_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_scale_ptr: tl.tensor,  # [WALKERS, columns]
    d_bias_ptr: tl.tensor,
    slope_ptr: tl.tensor,  # [rows, column_blocks]
    shift_ptr: tl.tensor,
    TILES: tl.constexpr,
    OFFSET: tl.constexpr,
    WALKERS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    walker, across, columns = _locate_columns(TILES)
    in_columns = columns < TILES.columns
    scale = load_scale(scale_ptr, columns, in_columns, OFFSET)[None, :]
    epsilon = tl.load(epsilon_ptr)
    d_scale = zero_tile(TILES.block_rows, TILES.block_columns)
    d_bias = zero_tile(TILES.block_rows, TILES.block_columns)
    for step in tl.range(0, (TILES.row_blocks + WALKERS - 1) // WALKERS, num_stages=STAGES):
        rows = (step * WALKERS + walker) * TILES.block_rows + tl.arange(0, TILES.block_rows)
        in_rows = rows < TILES.rows
        offsets = rows[:, None] * TILES.columns + columns[None, :]
        mask = in_rows[:, None] & in_columns[None, :]
        normed, d_y = load_wide(x_ptr + offsets, mask), load_wide(d_y_ptr + offsets, mask)
        if d_sum_ptr is not None:
            d_sum = load_wide(d_sum_ptr + offsets, mask)
        if mean_ptr is not None:
            normed -= load_wide(mean_ptr + rows, in_rows)[:, None]
        variance = load_wide(variance_ptr + rows, in_rows)
        gain = tl.where(in_rows, tl.rsqrt(variance + epsilon), 0.0)[:, None]
        normed *= gain
        if gate_ptr is not None:
            activation, activation_slope = silu_and_slope(load_wide(gate_ptr + offsets, mask))
            if d_gate_ptr is not None:
                tl.store(d_gate_ptr + offsets, d_y * normed * scale * activation_slope, mask=mask)
            d_y *= activation
        d_scale += d_y * normed
        d_bias += d_y

        # The statistics take from the gradient its best fit by `slope * normed + shift`.
        d_x = d_y * scale
        if given_slope_ptr is None:
            slope = tl.sum(d_x * normed, axis=1) / TILES.columns
            shift = tl.sum(d_x, axis=1) / TILES.columns
        else:
            slope = load_wide(given_slope_ptr + rows, in_rows)
            shift = load_wide(given_shift_ptr + rows, in_rows)
        if d_x_ptr is None:
            tl.store(slope_ptr + rows * TILES.column_blocks + across, slope, mask=in_rows)
            tl.store(shift_ptr + rows * TILES.column_blocks + across, shift, mask=in_rows)
        else:
            d_x -= slope[:, None] * normed
            if mean_ptr is not None:
                d_x -= shift[:, None]
            d_x *= gain
            if d_sum_ptr is not None:
                d_x += d_sum
            tl.store(d_x_ptr + offsets, d_x, mask=mask)

    share = walker * TILES.columns + columns
    if d_scale_ptr is not None:
        tl.store(d_scale_ptr + share, tl.sum(d_scale, axis=0), mask=in_columns)
    if d_bias_ptr is not None:
        tl.store(d_bias_ptr + share, tl.sum(d_bias, axis=0), mask=in_columns)


def forward(
    gpu: Gpu, options: RowOptions, operands: NormArrays, epsilon: jax.Array
) -> tuple[jax.Array, jax.Array | None, Moments]:
    """Returns the result, the sum if there is a residual, and each row's moments."""
    x, tiles = operands.x, _Tiles.of(gpu, operands.x, _FORWARD)
    constants = {"TILES": tiles, "OFFSET": options.offset}
    programs = tiles.row_blocks * tiles.column_blocks
    launch = Launch(_row_norm_kernel, gpu, programs, constants, num_warps=tiles.warps(_FORWARD))
    inputs = {f"{name}_ptr": array for name, array in operands._asdict().items()}
    inputs |= {"epsilon_ptr": epsilon, "given_mean_ptr": None, "given_variance_ptr": None}
    y, total = jax.ShapeDtypeStruct(x.shape, options.dtype), None
    if operands.residual is not None:
        total = jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype, operands.residual.dtype))
    is_whole = tiles.column_blocks == 1
    slots = (tiles.rows,) if is_whole else (tiles.rows, tiles.column_blocks)
    outputs = {
        "y_ptr": y if is_whole else None,
        "sum_ptr": total,
        "mean_ptr": floats(*slots, if_wanted=options.is_centred),
        "variance_ptr": floats(*slots),
    }
    first = launch(inputs, outputs)
    moments = Moments(first.get("mean_ptr"), first["variance_ptr"])
    if is_whole:
        return first["y_ptr"], first.get("sum_ptr"), moments

    moments = moments.pool(block_sizes(tiles.columns, tiles.block_columns), 1)
    inputs |= {"x_ptr": first.get("sum_ptr", x), "residual_ptr": None}
    inputs |= {"given_mean_ptr": moments.mean, "given_variance_ptr": moments.variance}
    second = launch(inputs, dict.fromkeys(outputs) | {"y_ptr": y})
    return second["y_ptr"], first.get("sum_ptr"), moments


def backward(
    gpu: Gpu,
    options: RowOptions,
    operands: NormArrays,
    epsilon: jax.Array,
    moments: Moments,
    d_y: jax.Array,
    d_sum: jax.Array | None,
) -> NormArrays:
    """Returns the gradients. With a residual, `operands.x` is the sum."""
    tiles = _Tiles.of(gpu, operands.x, _BACKWARD)
    streams = {"x_ptr": operands.x, "gate_ptr": operands.gate, "d_y_ptr": d_y, "d_sum_ptr": d_sum}
    launch = _persistent(
        gpu, tiles, options, [each for each in streams.values() if each is not None]
    )
    inputs = streams | {"scale_ptr": operands.scale, "epsilon_ptr": epsilon}
    inputs |= {"mean_ptr": moments.mean, "variance_ptr": moments.variance}
    shares = launch.constants["WALKERS"], tiles.columns
    outputs = {
        "d_x_ptr": like(operands.x),
        "d_gate_ptr": like(operands.gate),
        "d_scale_ptr": floats(*shares, if_wanted=operands.scale is not None),
        "d_bias_ptr": floats(*shares, if_wanted=operands.bias is not None),
    }
    fit = ("slope_ptr", "shift_ptr")
    given: dict[str, jax.Array | None] = {f"given_{name}": None for name in fit}
    if tiles.column_blocks > 1:
        parts = dict.fromkeys(fit, floats(tiles.rows, tiles.column_blocks))
        first = launch(inputs | given, dict.fromkeys(outputs) | parts)
        given = {f"given_{name}": first[name].sum(1) for name in fit}
    results = launch(inputs | given, outputs | dict.fromkeys(fit))
    return NormArrays(
        results["d_x_ptr"],
        parameter_gradient(results.get("d_scale_ptr"), operands.scale),
        parameter_gradient(results.get("d_bias_ptr"), operands.bias),
        results.get("d_gate_ptr"),
    )


def _persistent(gpu: Gpu, tiles: _Tiles, options: RowOptions, streams: list[jax.Array]) -> Launch:
    """Returns a launch whose programs each walk down a share of the rows."""
    # A wider row takes all of a multiprocessor's registers.
    together = 1 if tiles.block_columns > _BACKWARD.elements else _WALKERS_A_MULTIPROCESSOR
    most = max(1, together * gpu.multiprocessors // tiles.column_blocks)
    steps = triton.cdiv(tiles.row_blocks, most)
    walkers = triton.cdiv(tiles.row_blocks, steps)
    tile_bytes = (
        tiles.block_rows * tiles.block_columns * sum(each.dtype.itemsize for each in streams)
    )
    stages = stages_that_fit(gpu, min(steps, _STAGES), tile_bytes)
    constants = {"TILES": tiles, "OFFSET": options.offset, "WALKERS": walkers, "STAGES": stages}
    programs, warps = walkers * tiles.column_blocks, tiles.warps(_BACKWARD)
    return Launch(_row_norm_gradient_kernel, gpu, programs, constants, num_warps=warps)
