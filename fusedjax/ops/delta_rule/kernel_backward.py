"""The delta rule's backward pass: the states again, their gradients, then all chunks at once."""

import jax
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import like, load_wide, zero_tile
from fusedjax.ops.delta_rule import kernel_forward, kernel_repair
from fusedjax.ops.delta_rule.kernel_route import (
    chunk_bounds,
    count_pieces,
    find_chunk,
    find_piece,
    find_tokens,
    find_walk,
)
from fusedjax.ops.delta_rule.kernel_tile import (
    LEAST_LOG_DECAY,
    Sizes,
    Tables,
    decays,
    dot,
    inverse_norms,
    is_tuned,
    key_tile,
    load_factors,
    load_gate,
    load_keys,
    solve,
    square_places,
    stack_entry,
    state_tile,
    token_inputs,
    value_tile,
    walk_launch,
)
from fusedjax.ops.delta_rule.xla import DeltaArrays, Layout


@triton.jit
def _delta_walk_back_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    remainder_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    d_output_ptr: tl.tensor,
    d_last_state_ptr: tl.tensor,
    d_errors_ptr: tl.tensor,
    d_states_ptr: tl.tensor,  # Of the state after each chunk
    d_state_ptr: tl.tensor,
    stack_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    block, row_head, row, head, key_head = find_walk(SIZES)
    state_places, state_mask = state_tile(row_head, block, SIZES)
    d_state = load_wide(d_last_state_ptr + state_places, state_mask)
    pieces = count_pieces(pieces_ptr, row, SIZES)
    for later in range(pieces):
        piece = pieces - 1 - later
        start, stop, first_chunk, reads, pops, writes = find_piece(pieces_ptr, row, piece, SIZES)
        if pieces_ptr is not None and writes >= 0:
            d_state += load_wide(stack_entry(stack_ptr, row_head, writes, block, SIZES), state_mask)
        chunks = tl.cdiv(stop - start, SIZES.chunk)
        for back in tl.range(chunks, num_stages=SIZES.stages):
            chunk = chunks - 1 - back
            index = row_head * SIZES.chunks + first_chunk + chunk
            first = start + chunk * SIZES.chunk
            tokens, exists, is_real = find_tokens(offsets_ptr, row, first, stop, SIZES)
            query, key = load_keys(query_ptr, key_ptr, tokens, is_real, key_head, SIZES)
            beta, query_read, key_read, write, kept = load_factors(factors_ptr, index, SIZES)
            places, mask = value_tile(tokens, exists, head, block, SIZES)
            d_output = tl.load(d_output_ptr + places, mask=mask & is_real[:, None], other=0.0)
            tl.store(d_states_ptr + state_tile(index, block, SIZES)[0], d_state, mask=state_mask)

            scores = tl.load(scores_ptr + square_places(index, SIZES))
            d_updates = write * dot(key, d_state, key, SIZES)
            d_updates += dot(tl.trans(scores), d_output, key, SIZES)
            d_errors = solve(
                inverse_ptr,
                remainder_ptr,
                index,
                d_updates,
                SIZES,
                TRANSPOSED=True,
                IS_CAREFUL=True,
            )
            tl.store(d_errors_ptr + places, d_errors, mask=mask)
            d_state = kept * d_state + dot(tl.trans(query), query_read * d_output, key, SIZES)
            d_state += dot(tl.trans(key), -beta * key_read * d_errors, key, SIZES)
        if pieces_ptr is not None and reads >= 0:
            # A fork's branches add their gradients up in its entry, the last one first.
            if pops == 0:
                entry = stack_entry(stack_ptr, row_head, reads, block, SIZES)
                d_state += load_wide(entry, state_mask)
            tl.store(
                stack_entry(stack_ptr, row_head, reads, block, SIZES), d_state, mask=state_mask
            )
            d_state = tl.zeros_like(d_state)
    tl.store(d_state_ptr + state_places, d_state, mask=state_mask)


@triton.jit
def _before_normalizing(
    d_unit: tl.tensor, x: tl.tensor, inverse_norm: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    if SIZES.normalize:
        unit = x.to(tl.float32) * inverse_norm[:, None]
        d_unit = (d_unit - unit * tl.sum(unit * d_unit, 1)[:, None]) * inverse_norm[:, None]
    return d_unit


@triton.jit
def _delta_gradient_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    states_ptr: tl.tensor,
    d_output_ptr: tl.tensor,
    d_errors_ptr: tl.tensor,
    d_states_ptr: tl.tensor,
    d_query_ptr: tl.tensor,
    d_key_ptr: tl.tensor,
    d_value_ptr: tl.tensor,
    d_log_decay_ptr: tl.tensor,
    d_beta_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """A program takes a chunk of one value head, and stores its share of the key head's gradients.

    Summing a group's shares here would leave too few registers, and take twice as long.
    """
    index, row, chunk, head, key_head = find_chunk(SIZES)
    start, stop = chunk_bounds(chunks_ptr, row, chunk, SIZES)
    if chunks_ptr is not None and start == stop:
        return
    tokens, exists, is_real = find_tokens(offsets_ptr, row, start, stop, SIZES)
    query, key = load_keys(query_ptr, key_ptr, tokens, is_real, key_head, SIZES)
    beta = load_gate(beta_ptr, tokens, is_real, head, SIZES)
    log_decay = load_gate(log_decay_ptr, tokens, is_real, head, SIZES)
    rows, columns = tl.arange(0, SIZES.chunk)[:, None], tl.arange(0, SIZES.chunk)[None, :]

    # Everything that sums over the values' features. A matmul can only add to its total, so
    # `d_lower` and `d_key_read` get their minus signs later.
    d_scores = zero_tile(SIZES.chunk, SIZES.chunk)
    d_lower = zero_tile(SIZES.chunk, SIZES.chunk)
    d_query_read = zero_tile(SIZES.chunk, SIZES.block_key)
    d_key_read = zero_tile(SIZES.chunk, SIZES.block_key)
    d_write = zero_tile(SIZES.chunk, SIZES.block_key)
    d_beta, d_kept = tl.zeros_like(beta), zero_tile(SIZES.block_key, 1)
    for block in range(SIZES.value_blocks):
        places, mask = value_tile(tokens, exists, head, block, SIZES)
        updates = tl.load(updates_ptr + places, mask=mask, other=0.0)
        d_errors = tl.load(d_errors_ptr + places, mask=mask, other=0.0)
        d_output = tl.load(d_output_ptr + places, mask=mask & is_real[:, None], other=0.0)
        state_places, state_mask = state_tile(index, block, SIZES)
        state = tl.load(states_ptr + state_places, mask=state_mask, other=0.0)
        d_state = tl.load(d_states_ptr + state_places, mask=state_mask, other=0.0)
        d_scores += dot(d_output, tl.trans(updates), key, SIZES)
        d_lower += dot(d_errors, tl.trans(updates), key, SIZES)
        d_query_read += dot(d_output, tl.trans(state), key, SIZES)
        d_key_read += dot(d_errors, tl.trans(state), key, SIZES)
        d_write += dot(updates, tl.trans(d_state), key, SIZES)
        d_kept += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)[:, None]
        d_beta += tl.sum(d_errors * load_wide(value_ptr + places, mask & is_real[:, None]), 1)
        d_value = tl.where(is_real[:, None], beta[:, None] * d_errors, 0.0)
        tl.store(d_value_ptr + places, d_value, mask=mask)

    # Through the states. `at_start` and `at_end` are for the log decays from and to them.
    query_norm, key_scale = inverse_norms(query, SIZES), inverse_norms(key, SIZES)
    query_scale = query_norm * SIZES.scale
    between, from_state, to_state = decays(log_decay, numbers_ptr, row, start, stop, SIZES)
    key_reads = -from_state * key_scale * tl.sum(d_key_read * key, 1)
    at_start = from_state * query_scale * tl.sum(d_query_read * query, 1) + beta * key_reads
    is_last = tl.arange(0, SIZES.chunk) == SIZES.chunk - 1
    at_start += tl.where(is_last, from_state * tl.sum(d_kept), 0.0)
    at_end = to_state * key_scale * tl.sum(d_write * key, 1)
    d_query = from_state[:, None] * d_query_read
    d_key = to_state[:, None] * d_write - (from_state * beta)[:, None] * d_key_read

    # Within the chunk.
    d_scores *= between
    d_lower = tl.where(rows > columns, -d_lower * between, 0.0)
    by_keys = d_lower * dot(key, tl.trans(key), key, SIZES)
    by_keys *= key_scale[:, None] * key_scale[None, :]
    by_queries = d_scores * dot(query, tl.trans(key), key, SIZES)
    by_queries *= query_scale[:, None] * key_scale[None, :]
    d_lower *= beta[:, None]
    d_query += dot(d_scores * key_scale[None, :], key, key, SIZES)
    d_key += dot(tl.trans(d_scores * query_scale[:, None]), query, key, SIZES)
    d_key += dot((d_lower + tl.trans(d_lower)) * key_scale[None, :], key, key, SIZES)

    # A token's decay lies in every span that starts before it and ends at it or later.
    spans = tl.where(rows > columns, by_queries + beta[:, None] * by_keys, 0.0)
    at_start += tl.sum(spans, 1) - tl.sum(spans, 0)
    d_log_decay = tl.sum(tl.where(rows >= columns, at_start[:, None], at_end[:, None]), 0)
    d_log_decay = tl.where(is_real & (log_decay >= LEAST_LOG_DECAY), d_log_decay, 0.0)
    d_beta = tl.where(is_real, d_beta + key_reads + tl.sum(by_keys, 1), 0.0)
    tl.store(d_log_decay_ptr + tokens * SIZES.heads + head, d_log_decay, mask=exists)
    tl.store(d_beta_ptr + tokens * SIZES.heads + head, d_beta, mask=exists)

    key_places, key_mask = key_tile(tokens, exists, head, SIZES.heads, SIZES)
    d_query = _before_normalizing(d_query * SIZES.scale, query, query_norm, SIZES)
    d_key = _before_normalizing(d_key, key, key_scale, SIZES)
    tl.store(d_query_ptr + key_places, tl.where(is_real[:, None], d_query, 0.0), mask=key_mask)
    tl.store(d_key_ptr + key_places, tl.where(is_real[:, None], d_key, 0.0), mask=key_mask)


def backward(
    gpu: Gpu,
    operands: DeltaArrays,
    layout: Layout,
    scale: float,
    normalize: bool,
    cotangents: tuple[jax.Array, jax.Array],
) -> DeltaArrays:
    """Returns the gradients, given those of the output and of the last state."""
    sizes, dtype = Sizes.of(gpu, operands, layout, scale, normalize), operands.key.dtype
    tables = Tables.of(layout, sizes)
    d_output = {"d_output_ptr": cotangents[0]}
    states = sizes.per_chunk(sizes.key_dim, sizes.value_dim, dtype=dtype)
    prepared, is_delicate = kernel_forward.prepare(gpu, sizes, operands, tables)
    walked = kernel_forward.walk(gpu, sizes, operands, tables, prepared, states, is_delicate)
    walked_back = walk_launch(_delta_walk_back_kernel, gpu, sizes)(
        token_inputs(operands, tables, "query", "key", "pieces")
        | prepared
        | d_output
        | {"d_last_state_ptr": cotangents[1]},
        {
            "d_errors_ptr": like(operands.value),
            "d_states_ptr": states,
            "d_state_ptr": like(operands.state),
            "stack_ptr": tables.stack(sizes),
        },
    )
    walked_back.pop("stack_ptr", None)
    d_state, names = walked_back.pop("d_state_ptr"), DeltaArrays._fields[:-1]
    shares = jax.ShapeDtypeStruct((*operands.value.shape[:3], sizes.key_dim), dtype)
    outputs = dict.fromkeys(("d_query_ptr", "d_key_ptr"), shares)
    programs = sizes.batch * sizes.chunks * sizes.heads
    stages = 2 if is_tuned(gpu, dtype) else 1
    launch = Launch(
        _delta_gradient_kernel, gpu, programs, {"SIZES": sizes}, num_warps=8, num_stages=stages
    )
    inputs = token_inputs(operands, tables, *names, "numbers", "chunks") | d_output | walked_back
    inputs |= {"updates_ptr": walked["result_ptr"], "states_ptr": walked["states_ptr"]}
    gradients = launch(
        inputs,
        outputs | {f"d_{name}_ptr": like(getattr(operands, name)) for name in names[2:]},
    )
    if is_delicate is not None:
        inputs |= prepared | {"is_delicate_ptr": is_delicate}
        inputs["state_remainders_ptr"] = walked["state_remainders_ptr"]
        del inputs["value_ptr"], inputs["scores_ptr"], inputs["factors_ptr"]
        gradients |= kernel_repair.repair(gpu, sizes, inputs, gradients)
    for name in outputs:
        groups = gradients[name].reshape(*operands.key.shape[:3], -1, sizes.key_dim)
        gradients[name] = groups.sum(3)
    return DeltaArrays._make((*(gradients[f"d_{name}_ptr"] for name in names), d_state))
