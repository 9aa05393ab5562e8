"""Restores the digits that 16 bits cost the gradients when keys repeat.

A token that erases nearly all of the state leaves its decay almost nothing to act on. That small
gradient is worked out as a difference of large sums, and so can be mostly rounding. This kernel
adds back the two roundings that do not cancel. It skips the chunks that are not delicate.
"""

from typing import Any

import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Arrays, Launch
from fusedjax.ops._kernel_tile import load_wide, zero_tile
from fusedjax.ops.delta_rule.kernel_route import (
    chunk_bounds,
    find_chunk,
    find_tokens,
)
from fusedjax.ops.delta_rule.kernel_tile import (
    LEAST_LOG_DECAY,
    Sizes,
    decays,
    dot,
    inverse_norms,
    load_gate,
    load_keys,
    solve,
    state_tile,
    value_tile,
)

# An update is `beta` times its token's error, which dividing by a `beta` above this gives back.
_LEAST_DIVISOR = tl.constexpr(0.25)


@triton.jit
def _exact_dot(wide: tl.tensor, narrow: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Multiplies a float32 matrix, in two parts, by one of 16 bits."""
    rest = wide - wide.to(narrow.dtype)
    return dot(wide, narrow, narrow, SIZES) + dot(rest, narrow, narrow, SIZES)


@triton.jit
def _delta_repair_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    remainder_ptr: tl.tensor,
    is_delicate_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    states_ptr: tl.tensor,
    state_remainders_ptr: tl.tensor,
    d_output_ptr: tl.tensor,
    d_errors_ptr: tl.tensor,
    d_states_ptr: tl.tensor,
    d_value_ptr: tl.tensor,  # This and the next two are updated in place.
    d_log_decay_ptr: tl.tensor,
    d_beta_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    index, row, chunk, head, key_head = find_chunk(SIZES)
    if tl.load(is_delicate_ptr + index) == 0:
        return
    start, stop = chunk_bounds(chunks_ptr, row, chunk, SIZES)
    tokens, _, is_real = find_tokens(offsets_ptr, row, start, stop, SIZES)
    query, key = load_keys(query_ptr, key_ptr, tokens, is_real, key_head, SIZES)
    query_scale, key_scale = inverse_norms(query, SIZES) * SIZES.scale, inverse_norms(key, SIZES)
    beta = load_gate(beta_ptr, tokens, is_real, head, SIZES)
    log_decay = load_gate(log_decay_ptr, tokens, is_real, head, SIZES)
    rows, columns = tl.arange(0, SIZES.chunk)[:, None], tl.arange(0, SIZES.chunk)[None, :]
    between, from_state, to_state = decays(log_decay, numbers_ptr, row, start, stop, SIZES)
    # These three matrices are transposed: a row is for the earlier token.
    between = tl.trans(between) * key_scale[:, None]
    scores = dot(key, tl.trans(query), key, SIZES) * between * query_scale[None, :]
    upper = dot(key, tl.trans(key), key, SIZES) * between * (beta * key_scale)[None, :]
    upper = tl.where(rows < columns, upper, 0.0)

    d_lower = zero_tile(SIZES.chunk, SIZES.chunk)
    reads, d_beta, d_kept = tl.zeros_like(beta), tl.zeros_like(beta), 0.0
    for block in range(SIZES.value_blocks):
        places, mask = value_tile(tokens, is_real, head, block, SIZES)
        updates = tl.load(updates_ptr + places, mask=mask, other=0.0)
        d_errors = tl.load(d_errors_ptr + places, mask=mask, other=0.0)
        d_output = tl.load(d_output_ptr + places, mask=mask, other=0.0)
        state_places, state_mask = state_tile(index, block, SIZES)
        state = tl.load(states_ptr + state_places, mask=state_mask, other=0.0)
        leak = tl.load(state_remainders_ptr + state_places, mask=state_mask, other=0.0)
        d_state = tl.load(d_states_ptr + state_places, mask=state_mask, other=0.0)

        # Rounded, `d_errors` misses the equations that it solves. Solving again gives the rest.
        miss = (to_state * key_scale)[:, None] * dot(key, d_state, key, SIZES) - d_errors
        miss += _exact_dot(scores, d_output, SIZES) - _exact_dot(upper, d_errors, SIZES)
        rest = solve(
            inverse_ptr, remainder_ptr, index, miss, SIZES, TRANSPOSED=True, IS_CAREFUL=True
        )
        tl.store(d_value_ptr + places, beta[:, None] * (d_errors + rest), mask=mask)
        d_beta += tl.sum((d_errors + rest) * updates, 1)
        d_lower += _exact_dot(rest, tl.trans(updates), SIZES)
        key_reads = rest * dot(key, state, key, SIZES)

        # Rounding leaks the state into directions that no key erases.
        key_reads += d_errors * dot(key, leak, key, SIZES)
        reads += query_scale * tl.sum(d_output * dot(query, leak, key, SIZES), 1)
        reads -= beta * key_scale * tl.sum(key_reads, 1)
        d_kept += tl.sum(leak.to(tl.float32) * d_state.to(tl.float32))

    # As in the gradient kernel, a token's decay lies in each span that ends at it or later.
    reads += tl.where(tl.arange(0, SIZES.chunk) == SIZES.chunk - 1, d_kept, 0.0)
    spans = -tl.trans(upper) * d_lower
    at_start = from_state * reads + tl.sum(spans, 1) - tl.sum(spans, 0)
    gates = tokens * SIZES.heads + head
    d_log_decay = load_wide(d_log_decay_ptr + gates, is_real)
    d_log_decay += tl.sum(tl.where(rows >= columns, at_start[:, None], 0.0), 0)
    tl.debug_barrier()  # Several threads may read a place that one of them writes.
    tl.store(d_log_decay_ptr + gates, d_log_decay, mask=is_real & (log_decay >= LEAST_LOG_DECAY))
    # When values repeat too, the errors are small differences, which only the updates hold well.
    tl.store(d_beta_ptr + gates, d_beta / beta, mask=tl.abs(beta) > _LEAST_DIVISOR)


def repair(gpu: Gpu, sizes: Sizes, inputs: dict[str, Any], gradients: Arrays) -> Arrays:
    """Returns the gradients of `value`, `log_decay` and `beta`, given the gradient kernel's."""
    programs = sizes.batch * sizes.chunks * sizes.heads
    names = ("d_value_ptr", "d_log_decay_ptr", "d_beta_ptr")
    # Narrow blocks leave registers for the chunk's matrices.
    block = min(sizes.block_value, 32)
    sizes = sizes._replace(block_value=block, value_blocks=triton.cdiv(sizes.value_dim, block))
    launch = Launch(_delta_repair_kernel, gpu, programs, {"SIZES": sizes})
    return launch(inputs, {name: gradients[name] for name in names})
