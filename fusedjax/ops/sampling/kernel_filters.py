"""Draws from a row of stored logits under `top_k`, `top_p` and `min_p`, with no sort.

A program takes a row. For `top_p` it draws first, and asks afterwards whether the token is in the
nucleus. If it is not, no less likely one is, so it draws again among the likelier, with the same
noise. That ends with the token that a draw from the nucleus gives, and nearly always at once.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import LOG2_E
from fusedjax.ops.log_probs.kernel_tile import BANNED
from fusedjax.ops.sampling import kernel_tile as tile
from fusedjax.ops.sampling.settings import Settings

_LARGEST = tl.constexpr(float(jnp.finfo(jnp.float32).max))
# A multiprocessor has one program, which would otherwise wait for each block.
_STAGES = tl.constexpr(3)


@triton.jit
def _load(
    row_ptr: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a block's ids and logits. NaN and infinity are banned, so that every search ends."""
    ids = start + tl.arange(0, BLOCK)
    logits = tl.load(row_ptr + ids, mask=ids < VOCAB, other=BANNED)
    return ids, tl.where(logits <= _LARGEST, logits, BANNED)


@triton.jit
def _split_lanes(
    lanes: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns how many values reach the pivot, the least of those, and the largest of the rest."""
    is_above = lanes >= pivot
    least = tl.min(tl.where(is_above, lanes, _LARGEST))
    return tl.sum(is_above.to(tl.int32)), least, tl.max(tl.where(is_above, BANNED, lanes))


@triton.jit
def _split_row(
    row_ptr: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """As `_split_lanes`, for the whole row."""
    counts = tl.zeros((BLOCK,), tl.int32)
    least, largest = tl.full((BLOCK,), _LARGEST, tl.float32), tl.full((BLOCK,), BANNED, tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=_STAGES):
        _, logits = _load(row_ptr, start, VOCAB, BLOCK)
        is_above = logits >= pivot
        counts += is_above.to(tl.int32)
        least = tl.where(is_above, tl.minimum(least, logits), least)
        largest = tl.where(is_above, largest, tl.maximum(largest, logits))
    return tl.sum(counts), tl.min(least), tl.max(largest)


@triton.jit
def _kth_largest(
    SPLIT: tl.constexpr,
    values: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    K: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Bisects between two bounds, each of which moves on to the nearest value."""
    pivot = tl.maximum(low, -_LARGEST)
    while low < high:
        count, least, largest = SPLIT(values, pivot, VOCAB, BLOCK)
        low = tl.where(count >= K, least, low)
        high = tl.where(count < K, largest, tl.where(count == K, least, high))
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
    return low


@triton.jit
def _draw_above(
    row_ptr: tl.tensor,
    least: tl.tensor,
    rejected: tl.tensor,
    given: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Draws from the logits that reach `least` and exceed `rejected`."""
    seeds, numbers_ptr, peak = given
    best, tokens = tl.full((BLOCK,), BANNED, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=_STAGES):
        ids, logits = _load(row_ptr, start, VOCAB, BLOCK)
        is_kept = (logits >= least) & (logits > rejected)
        is_kept &= logits - peak >= tl.load(numbers_ptr + tile.LEAST_GAP)
        leads = tile.noisy(tl.where(is_kept, logits, BANNED), ids, seeds, numbers_ptr)
        tokens, best = tl.where(leads > best, ids, tokens), tl.maximum(leads, best)
    return tl.min(tl.where(best == tl.max(best), tokens, tile.NO_TOKEN))


@triton.jit
def _is_outside_nucleus(
    row_ptr: tl.tensor,
    least: tl.tensor,
    logit: tl.tensor,
    given: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    numbers_ptr, peak = given[1], given[2]
    sharpness = tl.load(numbers_ptr + tile.SHARPNESS) * LOG2_E
    dropped, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=_STAGES):
        _, logits = _load(row_ptr, start, VOCAB, BLOCK)
        weights = tl.where(logits >= least, tl.exp2((logits - peak) * sharpness), 0.0)
        total += weights
        dropped += tl.where(logits <= logit, weights, 0.0)
    most = tl.load(numbers_ptr + tile.DROPPED_SHARE) * tl.sum(total)
    return (tl.sum(dropped) <= most) & (logit < peak)


@triton.jit
def _filtered_draw_kernel(
    logits_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    token_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    HAS_TOP_P: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * VOCAB
    lanes = tl.full((BLOCK,), BANNED, tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=_STAGES):
        lanes = tl.maximum(lanes, _load(row_ptr, start, VOCAB, BLOCK)[1])
    peak, nothing = tl.max(lanes), tl.full((), BANNED, tl.float32)
    least = nothing
    if TOP_K is not None:
        # Unless two of the likeliest tokens share a lane, the first bound is already the answer.
        least = _kth_largest(_split_lanes, lanes, least, peak, TOP_K, VOCAB, BLOCK)
        least = _kth_largest(_split_row, row_ptr, least, peak, TOP_K, VOCAB, BLOCK)
    given = (tl.load(seeds_ptr + 2 * row), tl.load(seeds_ptr + 2 * row + 1)), numbers_ptr, peak
    token, rejected, is_open = row * 0, nothing, row >= 0
    while is_open:
        token = _draw_above(row_ptr, least, rejected, given, VOCAB, BLOCK)
        logit = tl.load(row_ptr + token)
        # If the noisy logits all underflow, no token is found, and the search must not go back.
        is_open = (logit > rejected) & HAS_TOP_P
        if HAS_TOP_P:
            is_open &= _is_outside_nucleus(row_ptr, least, logit, given, VOCAB, BLOCK)
        rejected = logit
    tl.store(token_ptr + row, token)


def filtered_draw(gpu: Gpu, logits: jax.Array, seeds: jax.Array, settings: Settings) -> jax.Array:
    """Returns a token for each row of whole logits."""
    rows, vocab = logits.shape
    block = interpreter_block(vocab, 2) if gpu.interpreted else triton.next_power_of_2(vocab)
    constants = {"TOP_K": settings.top_k, "HAS_TOP_P": settings.top_p is not None, "VOCAB": vocab}
    launch = Launch(
        _filtered_draw_kernel, gpu, rows, constants | {"BLOCK": min(block, 4096)}, num_warps=16
    )
    inputs = {"logits_ptr": logits, "seeds_ptr": seeds}
    inputs["numbers_ptr"] = tile.stacked_numbers(settings)
    return launch(inputs, {"token_ptr": jax.ShapeDtypeStruct((rows,), jnp.int32)})["token_ptr"]
