"""The causal convolution. Each row of a tile walks a run of tokens, with its window in registers.

So every element is loaded once, and the backward pass works out each activation once. A batch's
rows lie end to end: a token's offset says how far back it may look.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._core.hardware import Gpu
from fusedjax._kernels.launch import Arrays, Launch, interpreter_block
from fusedjax._kernels.layer_tile import floats, like, load_wide, silu_and_slope, zero_tile


class _Sizes(NamedTuple):
    tokens: int
    channels: int
    width: int
    run: int
    runs_a_tile: int
    block_channels: int
    is_silu: bool


@triton.jit
def _load_tokens(
    array_ptr: tl.tensor, tokens: tl.tensor, channels: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    mask = (tokens >= 0) & (tokens < SIZES.tokens) & (channels < SIZES.channels)
    return load_wide(array_ptr + tokens * SIZES.channels + channels, mask)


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
    d_weights_ptr: tl.tensor,  # [tiles of tokens, width + 1, channels], with the bias's last
    SIZES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SIZES.width
    blocks = tl.cdiv(SIZES.channels, SIZES.block_channels)
    tile = (tl.program_id(0) // blocks).to(tl.int64)
    channels = tl.program_id(0) % blocks * SIZES.block_channels
    channels += tl.arange(0, SIZES.block_channels)[None, :]
    has_channel = channels < SIZES.channels
    first = (tile * SIZES.runs_a_tile + tl.arange(0, SIZES.runs_a_tile)[:, None]) * SIZES.run
    zeros = zero_tile(SIZES.runs_a_tile, SIZES.block_channels)
    bias = 0.0 if bias_ptr is None else load_wide(bias_ptr + channels, has_channel)

    # Entry `lag` of each tuple is for the token that lies that far back.
    taps: tl.tuple = ()
    window: tl.tuple = ()
    d_window: tl.tuple = ()
    d_taps: tl.tuple = ()
    for lag in tl.static_range(WIDTH):
        tap_ptr = kernel_ptr + (WIDTH - 1 - lag) * SIZES.channels
        taps += (load_wide(tap_ptr + channels, has_channel),)
        window += (_load_tokens(x_ptr, first - 1 - lag, channels, SIZES),)
        d_window += (zeros,)
        d_taps += (zeros,)
    d_bias = zeros

    # A token's gradient is whole only when the last one that sees it has passed.
    DELAY: tl.constexpr = 0 if cotangent_ptr is None else WIDTH - 1
    for step in tl.range(0, SIZES.run + DELAY, num_stages=4):
        tokens = first + step
        offsets = tl.load(offsets_ptr + tokens, mask=tokens < SIZES.tokens, other=-1)
        moved: tl.tuple = (_load_tokens(x_ptr, tokens, channels, SIZES),)
        for lag in tl.static_range(1, WIDTH):
            # Triton pipelines no loop that hands a value on untouched.
            moved += (window[lag - 1] + 0.0,)
        window = moved
        total = zeros + bias
        for lag in tl.static_range(WIDTH):
            total += tl.where(offsets >= lag, window[lag], 0.0) * taps[lag]
        if lead_ptr is not None:
            lead_rows = tl.load(lead_rows_ptr + tokens, mask=tokens < SIZES.tokens, other=-1)
            lead_places = lead_rows.to(tl.int64) * SIZES.channels + channels
            has_lead = (lead_rows >= 0) & has_channel
            total += load_wide(lead_ptr + lead_places, has_lead)
        slope = 1.0
        if SIZES.is_silu:
            total, slope = silu_and_slope(total)

        if cotangent_ptr is None:
            result = tl.where(offsets >= 0, total, 0.0)
        else:
            d_total = _load_tokens(cotangent_ptr, tokens, channels, SIZES) * slope
            is_own = step < SIZES.run
            if lead_ptr is not None:
                tl.store(d_lead_ptr + lead_places, d_total, mask=has_lead & is_own)
            d_bias += tl.where(is_own & (offsets >= 0), d_total, 0.0)
            d_moved: tl.tuple = ()
            summed: tl.tuple = ()
            for lag in tl.static_range(WIDTH):
                d_input = tl.where(offsets >= lag, d_total * taps[lag], 0.0)
                if lag > 0:
                    d_input += d_window[lag - 1]
                d_moved += (d_input,)
                d_tap = tl.where(is_own & (offsets >= lag), d_total * window[lag], 0.0)
                summed += (d_taps[lag] + d_tap,)
            d_window, d_taps = d_moved, summed
            result = d_window[WIDTH - 1]
        is_written = (step >= DELAY) & (tokens - DELAY < SIZES.tokens) & has_channel
        tl.store(result_ptr + (tokens - DELAY) * SIZES.channels + channels, result, mask=is_written)

    if cotangent_ptr is not None:
        d_weights_ptr += tile * (WIDTH + 1) * SIZES.channels + channels
        for lag in tl.static_range(WIDTH):
            d_tap_ptr = d_weights_ptr + (WIDTH - 1 - lag) * SIZES.channels
            tl.store(d_tap_ptr, tl.sum(d_taps[lag], 0)[None, :], mask=has_channel)
        d_bias_ptr = d_weights_ptr + WIDTH * SIZES.channels
        tl.store(d_bias_ptr, tl.sum(d_bias, 0)[None, :], mask=has_channel)


def forward(gpu: Gpu, arrays: Any, constants: Any, is_silu: bool) -> jax.Array:
    """Returns the output, given the arrays and constants of `CausalConv`."""
    return _run(gpu, arrays, constants, None, is_silu)["result_ptr"]


def backward(gpu: Gpu, arrays: Any, constants: Any, cotangent: jax.Array, is_silu: bool) -> Any:
    """Returns the gradients of the arrays."""
    _, kernel, bias, _ = arrays
    results = _run(gpu, arrays, constants, cotangent, is_silu)
    d_weights = results["d_weights_ptr"].sum(0)
    d_bias = None if bias is None else d_weights[-1].astype(bias.dtype)
    d_kernel = d_weights[:-1].astype(kernel.dtype)
    return results["result_ptr"], d_kernel, d_bias, results.get("d_lead_ptr")


def _run(
    gpu: Gpu, arrays: Any, constants: Any, cotangent: jax.Array | None, is_silu: bool
) -> Arrays:
    (x, kernel, bias, lead), (offsets, entries) = arrays, constants
    tokens, (width, channels) = offsets.size, kernel.shape
    tile = min(64, triton.cdiv(tokens, 4)), 4, min(256, triton.next_power_of_2(channels))
    if gpu.interpreted:
        tile = 5, interpreter_block(tokens // 2, 2), interpreter_block(2 * channels, 2)
    sizes = _Sizes(tokens, channels, width, *tile, is_silu)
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
        "d_weights_ptr": floats(tiles, width + 1, channels, if_wanted=cotangent is not None),
    }
    programs = tiles * triton.cdiv(channels, sizes.block_channels)
    return Launch(_causal_conv_kernel, gpu, programs, {"SIZES": sizes})(inputs, outputs)
