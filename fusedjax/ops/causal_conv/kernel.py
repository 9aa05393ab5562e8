"""The causal convolution. Each row of a tile walks a run of tokens, with its window in registers.

So every element is loaded once, and the backward pass works out each activation once. A batch's
rows lie end to end: a token's offset says how far back it may look.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Arrays, Launch, interpreter_block
from fusedjax.ops._kernel_tile import (
    floats,
    like,
    load_wide,
    parameter_gradient,
    silu_and_slope,
    zero_tile,
)

# These were fastest on an H200. A walk is the most tokens that a run reads, a step at a time.
_FORWARD_WALK, _BACKWARD_WALK, _STEP = 32, 128, 8
_RUNS_A_TILE, _BLOCK_CHANNELS = 4, 128
_SECTOR = tl.constexpr(16)  # The 16-bit elements that the cache fetches together


class _Sizes(NamedTuple):
    tokens: int
    channels: int
    width: int
    run: int
    step: int
    runs_a_tile: int
    block_channels: int
    prefetches: bool
    is_silu: bool


@triton.jit
def _load_step(
    pointers: tl.tensor,
    stride: tl.constexpr,
    left: tl.tensor,
    other: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Loads each run's next tokens, of which `left` exist. Between stores, each load would wait."""
    STEP: tl.constexpr = SIZES.step  # Triton 3.7 unrolls over no constant's attribute.
    loaded: tl.tuple = ()
    for at in tl.static_range(STEP):
        loaded += (tl.load(pointers + at * stride, mask=at < left, other=other),)
    return loaded


@triton.jit
def _prefetch_step(
    array_ptr: tl.tensor, first_token: tl.tensor, first_channel: tl.tensor, SIZES: tl.constexpr
) -> None:
    """Asks the cache for a later step. Loading it now would take too many registers."""
    rows = tl.arange(0, SIZES.runs_a_tile * SIZES.step)[:, None]
    tokens = first_token + rows // SIZES.step * SIZES.run + rows % SIZES.step
    channels = first_channel + tl.arange(0, SIZES.block_channels // _SECTOR)[None, :] * _SECTOR
    places = tl.minimum(tokens, SIZES.tokens - 1).to(tl.int64) * SIZES.channels
    pointers = array_ptr + places + tl.minimum(channels, SIZES.channels - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _causal_conv_kernel(
    x_ptr: tl.tensor,
    kernel_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    lead_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    lead_rows_ptr: tl.tensor,
    cotangent_ptr: tl.tensor,  # None in the forward pass
    d_lead_ptr: tl.tensor,
    result_ptr: tl.tensor,  # The output, or the gradient of `x`
    d_kernel_ptr: tl.tensor,  # This and the next have an entry for each tile of tokens.
    d_bias_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SIZES.width
    CHANNELS: tl.constexpr = SIZES.channels
    STEP: tl.constexpr = SIZES.step
    blocks = tl.cdiv(CHANNELS, SIZES.block_channels)
    tile = tl.program_id(0) // blocks
    first_channel = tl.program_id(0) % blocks * SIZES.block_channels
    channels = first_channel + tl.arange(0, SIZES.block_channels)[None, :]
    has_channel = (channels < CHANNELS) | (CHANNELS % SIZES.block_channels == 0)
    first_token = tile * SIZES.runs_a_tile * SIZES.run
    first = first_token + tl.arange(0, SIZES.runs_a_tile)[:, None] * SIZES.run
    zeros = zero_tile(SIZES.runs_a_tile, SIZES.block_channels)
    bias = 0.0 if bias_ptr is None else load_wide(bias_ptr + channels, has_channel)

    # Entry `lag` of each tuple is for the token that lies that far back.
    taps: tl.tuple = ()
    window: tl.tuple = ()
    d_window: tl.tuple = ()
    d_taps: tl.tuple = ()
    for lag in tl.static_range(WIDTH):
        taps += (load_wide(kernel_ptr + (WIDTH - 1 - lag) * CHANNELS + channels, has_channel),)
        earlier = first - 1 - lag
        exists = (earlier >= 0) & (earlier < SIZES.tokens) & has_channel
        window += (load_wide(x_ptr + earlier.to(tl.int64) * CHANNELS + channels, exists),)
        d_window += (zeros,)
        d_taps += (zeros,)
    d_bias = zeros

    # A token's gradient is whole only when the last one that sees it has passed.
    DELAY: tl.constexpr = 0 if cotangent_ptr is None else WIDTH - 1
    for walked in range(0, SIZES.run + DELAY, SIZES.step):
        tokens = first + walked
        places = tokens.to(tl.int64) * CHANNELS + channels
        left = tl.where(has_channel, SIZES.tokens - tokens, -DELAY)
        step_offsets = _load_step(offsets_ptr + tokens, 1, SIZES.tokens - tokens, -1, SIZES)
        inputs = _load_step(x_ptr + places, CHANNELS, left, None, SIZES)
        if cotangent_ptr is not None:
            cotangents = _load_step(cotangent_ptr + places, CHANNELS, left, None, SIZES)
        if SIZES.prefetches and walked + SIZES.step < SIZES.run + DELAY:
            _prefetch_step(x_ptr, first_token + walked + SIZES.step, first_channel, SIZES)
            if cotangent_ptr is not None:
                _prefetch_step(
                    cotangent_ptr, first_token + walked + SIZES.step, first_channel, SIZES
                )
        for at in tl.static_range(STEP):
            offsets = step_offsets[at]
            moved: tl.tuple = ()
            total = zeros + bias
            # A choice between a sum and its first term compiles to one predicated instruction.
            for lag in tl.static_range(WIDTH):
                moved += (inputs[at].to(tl.float32) if lag == 0 else window[lag - 1],)
                total = tl.where(offsets >= lag, total + moved[lag] * taps[lag], total)
            window = moved
            if lead_ptr is not None:
                lead_rows = tl.load(lead_rows_ptr + tokens + at, mask=offsets >= 0, other=-1)
                lead_places = lead_rows.to(tl.int64) * CHANNELS + channels
                has_lead = (lead_rows >= 0) & has_channel
                total += load_wide(lead_ptr + lead_places, has_lead)
            slope = 1.0
            if SIZES.is_silu:
                total, slope = silu_and_slope(total)

            if cotangent_ptr is None:
                result = tl.where(offsets >= 0, total, 0.0)
            else:
                d_total = cotangents[at].to(tl.float32) * slope
                is_own = (walked + at < SIZES.run) & (offsets >= 0)
                if lead_ptr is not None:
                    tl.store(d_lead_ptr + lead_places, d_total, mask=has_lead & is_own)
                d_bias = tl.where(is_own, d_bias + d_total, d_bias)
                d_moved: tl.tuple = ()
                summed: tl.tuple = ()
                for lag in tl.static_range(WIDTH):
                    d_input = zeros if lag == 0 else d_window[lag - 1]
                    d_moved += (tl.where(offsets >= lag, d_input + d_total * taps[lag], d_input),)
                    d_tap = d_taps[lag] + d_total * window[lag]
                    summed += (tl.where(is_own & (offsets >= lag), d_tap, d_taps[lag]),)
                d_window, d_taps = d_moved, summed
                result = d_window[WIDTH - 1]
            is_written = (walked + at >= DELAY) & (at - DELAY < left)
            tl.store(result_ptr + places + (at - DELAY) * CHANNELS, result, mask=is_written)

    if cotangent_ptr is not None:
        for lag in tl.static_range(WIDTH):
            d_tap_ptr = d_kernel_ptr + (tile.to(tl.int64) * WIDTH + WIDTH - 1 - lag) * CHANNELS
            tl.store(d_tap_ptr + channels, tl.sum(d_taps[lag], 0)[None, :], mask=has_channel)
        if bias_ptr is not None:
            d_bias_ptr += tile.to(tl.int64) * CHANNELS + channels
            tl.store(d_bias_ptr, tl.sum(d_bias, 0)[None, :], mask=has_channel)


def forward(gpu: Gpu, arrays: Any, constants: Any, is_silu: bool) -> jax.Array:
    """Returns the output, given the arrays and constants of `CausalConv`."""
    return _run(gpu, arrays, constants, None, is_silu)["result_ptr"]


def backward(gpu: Gpu, arrays: Any, constants: Any, cotangent: jax.Array, is_silu: bool) -> Any:
    """Returns the gradients of the arrays."""
    _, kernel, bias, _ = arrays
    results = _run(gpu, arrays, constants, cotangent, is_silu)
    d_kernel = results["d_kernel_ptr"].sum(0).astype(kernel.dtype)
    d_bias = parameter_gradient(results.get("d_bias_ptr"), bias)
    return results["result_ptr"], d_kernel, d_bias, results.get("d_lead_ptr")


def _run(
    gpu: Gpu, arrays: Any, constants: Any, cotangent: jax.Array | None, is_silu: bool
) -> Arrays:
    (x, kernel, bias, lead), (offsets, entries) = arrays, constants
    tokens, (width, channels) = offsets.size, kernel.shape
    is_backward = cotangent is not None
    delay = is_backward * (width - 1)
    walk = min(_BACKWARD_WALK if is_backward else _FORWARD_WALK, triton.cdiv(tokens, _RUNS_A_TILE))
    # A state's lead is rare in training, and each token's copy of its code is long.
    step = min(triton.next_power_of_2(walk), _STEP if lead is None else 2)
    tile = _RUNS_A_TILE, min(_BLOCK_CHANNELS, triton.next_power_of_2(channels))
    if gpu.interpreted:
        walk, step = 6, 2
        tile = interpreter_block(tokens // 2, 2), interpreter_block(2 * channels, 2)
    run = step * triton.cdiv(max(walk, 2 * delay), step) - delay
    prefetches = not gpu.interpreted and channels >= _SECTOR.value
    sizes = _Sizes(tokens, channels, width, run, step, *tile, prefetches, is_silu)
    tiles = triton.cdiv(tokens, sizes.run * sizes.runs_a_tile)
    first_rows = (width - 1) * jnp.arange(len(x), dtype=jnp.int32)[:, None]
    inputs = {"x_ptr": x, "kernel_ptr": kernel, "bias_ptr": bias, "lead_ptr": lead}
    inputs |= {"offsets_ptr": offsets, "cotangent_ptr": cotangent}
    inputs["lead_rows_ptr"] = (
        None if lead is None else jnp.where(entries < 0, -1, first_rows + entries)
    )
    outputs: dict[str, Any] = {
        # A sequence that is shorter than the lead leaves some of it unwritten.
        "d_lead_ptr": None if cotangent is None or lead is None else jnp.zeros_like(lead),
        "result_ptr": like(x),
        "d_kernel_ptr": floats(tiles, width, channels, if_wanted=is_backward),
        "d_bias_ptr": floats(tiles, channels, if_wanted=is_backward and bias is not None),
    }
    programs = tiles * triton.cdiv(channels, sizes.block_channels)
    return Launch(_causal_conv_kernel, gpu, programs, {"SIZES": sizes})(inputs, outputs)
