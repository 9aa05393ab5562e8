"""The delta rule's forward pass: all chunks at once, and then the state's walk through them."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Arrays, Launch
from fusedjax.ops._kernel_tile import like, load_wide
from fusedjax.ops.delta_rule.kernel_route import (
    chunk_bounds,
    count_pieces,
    find_piece,
    find_tokens,
    find_walk,
)
from fusedjax.ops.delta_rule.kernel_tile import (
    FACTORS,
    Sizes,
    Tables,
    decays,
    dot,
    factor_places,
    inverse_norms,
    load_factors,
    load_gate,
    load_keys,
    solve,
    square_places,
    stack_entry,
    state_tile,
    to_unit,
    token_inputs,
    value_tile,
    walk_launch,
)
from fusedjax.ops.delta_rule.xla import DeltaArrays, Layout

Prepared = dict[str, jax.Array | None]

# Up to this many tokens a row, as in decoding, the recurrence itself is less work than a chunk.
_MOST_RECURRENT_TOKENS = 8
# Vectors further apart leave so much of each other unerased that no gradient is mostly rounding.
_PARALLEL_COSINE = tl.constexpr(0.98)


@triton.jit
def _unit_lower_inverse(lower: tl.tensor, PRECISION: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Inverts the identity plus `lower`, doubling the size of the solved diagonal blocks.

    The shorter product of `1 + (-lower) ** 2 ** n` cancels ruinously when keys repeat.
    """
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    inverse = inverse.to(lower.dtype)
    for level in tl.static_range(1, 6):
        if (1 << level) < SIZE:
            links = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
            solved = tl.dot(inverse, links, input_precision=PRECISION).to(lower.dtype)
            inverse -= tl.dot(solved, inverse, input_precision=PRECISION).to(lower.dtype)
    return inverse


@triton.jit
def _inverse_through_float16(lower: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Inverts in float16, and doubles the digits with one step of Newton's method."""
    narrow = lower.to(tl.float16)
    rest = (lower - narrow).to(tl.float16)
    rough = _unit_lower_inverse(narrow, "tf32", SIZE)
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    excess = tl.where(rows == columns, 0.0, rough.to(tl.float32))
    excess = tl.dot(rest, rough, tl.dot(narrow, rough, excess))
    return rough - tl.dot(rough, excess.to(tl.float16))


@triton.jit
def _is_delicate(
    query: tl.tensor, key: tl.tensor, scores: tl.tensor, overlaps: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    """Returns whether most keys are parallel to another key, or to their own query.

    If only some are, the other tokens' gradients are far larger than any that loses its digits.
    """
    places = tl.arange(0, is_real.shape[0])
    is_own = places[:, None] == places[None, :]
    cosines = tl.where(is_own, scores * to_unit(query)[:, None], overlaps * to_unit(key)[:, None])
    is_parallel = tl.max(tl.abs(cosines) * to_unit(key)[None, :], 1) > _PARALLEL_COSINE
    return tl.sum(2 * is_parallel.to(tl.int32) - is_real.to(tl.int32)) > 0


@triton.jit
def _delta_prepare_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    inverse_ptr: tl.tensor,  # Turns a chunk's errors against its first state into its updates.
    remainder_ptr: tl.tensor,  # In 16 bits, the inverse's further digits
    scores_ptr: tl.tensor,  # Turns its updates into outputs.
    factors_ptr: tl.tensor,
    is_delicate_ptr: tl.tensor,  # In 16 bits, whether the chunk's gradients need `delta_repair`
    SIZES: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
    INVERTS_IN_FLOAT16: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    chunk, head = index % SIZES.chunks, index // SIZES.chunks % SIZES.heads
    row = index // (SIZES.chunks * SIZES.heads)
    start, stop = chunk_bounds(chunks_ptr, row, chunk, SIZES)
    if chunks_ptr is not None and start == stop:
        if is_delicate_ptr is not None:
            tl.store(is_delicate_ptr + index, 0)
        return
    tokens, _, is_real = find_tokens(offsets_ptr, row, start, stop, SIZES)
    key_head = head // (SIZES.heads // SIZES.key_heads)
    query, key = load_keys(query_ptr, key_ptr, tokens, is_real, key_head, SIZES)
    query_scale, key_scale = inverse_norms(query, SIZES) * SIZES.scale, inverse_norms(key, SIZES)
    beta = load_gate(beta_ptr, tokens, is_real, head, SIZES)
    log_decay = load_gate(log_decay_ptr, tokens, is_real, head, SIZES)
    between, from_state, to_state = decays(log_decay, numbers_ptr, row, start, stop, SIZES)
    between *= key_scale[None, :]

    scores, overlaps = dot(query, tl.trans(key), key, SIZES), dot(key, tl.trans(key), key, SIZES)
    if is_delicate_ptr is not None:
        tl.store(is_delicate_ptr + index, _is_delicate(query, key, scores, overlaps, is_real))
    tl.store(scores_ptr + square_places(index, SIZES), scores * between * query_scale[:, None])
    places = tl.arange(0, SIZES.chunk)
    lower = overlaps * between * (beta * key_scale)[:, None]
    lower = tl.where(places[:, None] > places[None, :], lower, 0.0)
    if INVERTS_IN_FLOAT16:
        inverse = _inverse_through_float16(lower, SIZES.chunk)
    else:
        inverse = _unit_lower_inverse(lower, INVERSE_PRECISION, SIZES.chunk)
    if remainder_ptr is not None:
        tl.store(remainder_ptr + square_places(index, SIZES), inverse - inverse.to(key.dtype))
    tl.store(inverse_ptr + square_places(index, SIZES), inverse)

    factors_ptr += factor_places(index, SIZES)
    tl.store(factors_ptr, beta)
    tl.store(factors_ptr + SIZES.chunk, from_state * query_scale)
    tl.store(factors_ptr + 2 * SIZES.chunk, from_state * key_scale)
    tl.store(factors_ptr + 3 * SIZES.chunk, to_state * key_scale)
    tl.store(factors_ptr + 4 * SIZES.chunk, from_state)


@triton.jit
def _delta_walk_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    state_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    remainder_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    is_careful_ptr: tl.tensor,  # For a careful walk, which rows and heads it takes
    result_ptr: tl.tensor,  # The output or, for the backward pass, the updates
    states_ptr: tl.tensor,  # For the backward pass, the state before each chunk
    state_remainders_ptr: tl.tensor,  # For a careful walk, their further digits
    last_state_ptr: tl.tensor,
    stack_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    block, row_head, row, head, key_head = find_walk(SIZES)
    IS_CAREFUL: tl.constexpr = is_careful_ptr is not None
    if IS_CAREFUL and tl.load(is_careful_ptr + row_head) == 0:
        return
    state_places, state_mask = state_tile(row_head, block, SIZES)
    state = load_wide(state_ptr + state_places, state_mask)
    for piece in range(count_pieces(pieces_ptr, row, SIZES)):
        start, stop, first_chunk, reads, _, writes = find_piece(pieces_ptr, row, piece, SIZES)
        if pieces_ptr is not None and reads >= 0:
            state = load_wide(stack_entry(stack_ptr, row_head, reads, block, SIZES), state_mask)
        for chunk in tl.range(tl.cdiv(stop - start, SIZES.chunk), num_stages=SIZES.stages):
            index = row_head * SIZES.chunks + first_chunk + chunk
            first = start + chunk * SIZES.chunk
            tokens, exists, is_real = find_tokens(offsets_ptr, row, first, stop, SIZES)
            query, key = load_keys(query_ptr, key_ptr, tokens, is_real, key_head, SIZES)
            beta, query_read, key_read, write, kept = load_factors(factors_ptr, index, SIZES)
            places, mask = value_tile(tokens, exists, head, block, SIZES)
            value = load_wide(value_ptr + places, mask & is_real[:, None])
            errors = beta * (value - key_read * dot(key, state, key, SIZES))
            updates = solve(inverse_ptr, remainder_ptr, index, errors, SIZES, False, IS_CAREFUL)
            if states_ptr is None:
                scores = tl.load(scores_ptr + square_places(index, SIZES))
                output = query_read * dot(query, state, key, SIZES) + dot(
                    scores, updates, key, SIZES
                )
                tl.store(result_ptr + places, tl.where(is_real[:, None], output, 0.0), mask=mask)
            else:
                tl.store(result_ptr + places, updates, mask=mask)
                kept_places = state_tile(index, block, SIZES)[0]
                tl.store(states_ptr + kept_places, state, mask=state_mask)
                if IS_CAREFUL:
                    rest = state - state.to(key.dtype)
                    tl.store(state_remainders_ptr + kept_places, rest, mask=state_mask)
            state = kept * state + dot(tl.trans(key), write * updates, key, SIZES)
        if pieces_ptr is not None and writes >= 0:
            tl.store(stack_entry(stack_ptr, row_head, writes, block, SIZES), state, mask=state_mask)
    tl.store(last_state_ptr + state_places, state, mask=state_mask)


@triton.jit
def _delta_recurrent_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    last_state_ptr: tl.tensor,  # Updated in place, or a decoding loop would copy it at every step
    result_ptr: tl.tensor,
    SIZES: tl.constexpr,  # With chunks of one token
) -> None:
    block, row_head, row, head, key_head = find_walk(SIZES)
    state_places, state_mask = state_tile(row_head, block, SIZES)
    state = load_wide(last_state_ptr + state_places, state_mask)
    for place in range(SIZES.length):
        token, exists, is_real = find_tokens(offsets_ptr, row, place, SIZES.length, SIZES)
        query, key = load_keys(query_ptr, key_ptr, token, is_real, key_head, SIZES)
        query = tl.trans(query.to(tl.float32) * inverse_norms(query, SIZES)[:, None])
        key = tl.trans(key.to(tl.float32) * inverse_norms(key, SIZES)[:, None])
        state *= tl.exp(load_gate(log_decay_ptr, token, is_real, head, SIZES))[:, None]
        if offsets_ptr is not None:
            is_new = (tl.load(offsets_ptr + token) == 0) & (tl.load(numbers_ptr + token) > 0)
            state = tl.where(is_new[:, None], 0.0, state)
        places, mask = value_tile(token, exists, head, block, SIZES)
        value = load_wide(value_ptr + places, mask & is_real[:, None])
        beta = load_gate(beta_ptr, token, is_real, head, SIZES)[:, None]
        state += key * (beta * (value - tl.sum(key * state, 0)[None, :]))
        output = SIZES.scale * tl.sum(query * state, 0)[None, :]
        tl.store(result_ptr + places, tl.where(is_real[:, None], output, 0.0), mask=mask)
    tl.debug_barrier()  # Several threads may read a place that one of them writes.
    tl.store(last_state_ptr + state_places, state, mask=state_mask)


def forward(
    gpu: Gpu, operands: DeltaArrays, layout: Layout, scale: float, normalize: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the last state."""
    sizes = Sizes.of(gpu, operands, layout, scale, normalize)
    tables = Tables.of(layout, sizes)
    if sizes.length > _MOST_RECURRENT_TOKENS or tables.pieces is not None:
        prepared, _ = prepare(gpu, sizes, operands, tables)
        results = walk(gpu, sizes, operands, tables, prepared)
    else:
        sizes = sizes._replace(chunk=1, chunks=sizes.length)
        results = walk_launch(_delta_recurrent_kernel, gpu, sizes)(
            token_inputs(operands, tables, *DeltaArrays._fields[:-1], "numbers"),
            {"result_ptr": like(operands.value), "last_state_ptr": operands.state},
        )
    return results["result_ptr"], results["last_state_ptr"]


def prepare(
    gpu: Gpu, sizes: Sizes, operands: DeltaArrays, tables: Tables
) -> tuple[Prepared, jax.Array | None]:
    """Returns all that the walks need of each chunk, and in 16 bits which chunks are delicate."""
    dtype = operands.key.dtype
    is_narrow = dtype != jnp.float32 and gpu.capability >= 80
    constants = {
        "SIZES": sizes,
        "INVERSE_PRECISION": "tf32x3" if is_narrow else sizes.precision,
        # Unit keys keep the entries within float16's range.
        "INVERTS_IN_FLOAT16": is_narrow and sizes.normalize,
    }
    square = sizes.per_chunk(sizes.chunk, sizes.chunk, dtype=dtype)
    factors = sizes.per_chunk(FACTORS.value, sizes.chunk, dtype=jnp.float32)
    outputs = {"inverse_ptr": square, "scores_ptr": square, "factors_ptr": factors}
    extras = {"remainder_ptr": square, "is_delicate_ptr": sizes.per_chunk(dtype=jnp.int32)}
    prepared = Launch(_delta_prepare_kernel, gpu, square.shape[0], constants)(
        token_inputs(operands, tables, "query", "key", "log_decay", "beta", "numbers", "chunks"),
        outputs | (dict.fromkeys(extras) if dtype == jnp.float32 else extras),
    )
    is_delicate = prepared.pop("is_delicate_ptr", None)
    return {"remainder_ptr": None} | prepared, is_delicate


def walk(
    gpu: Gpu,
    sizes: Sizes,
    operands: DeltaArrays,
    tables: Tables,
    prepared: Prepared,
    states: jax.ShapeDtypeStruct | None = None,
    is_delicate: jax.Array | None = None,
) -> Arrays:
    """Takes the state along each row. Given a shape for the `states`, it keeps them all.

    Heads in which a chunk `is_delicate` are walked again with care, which keeps what rounding
    takes from their states. A branch within the loop would slow every walk instead.
    """
    launch = walk_launch(_delta_walk_kernel, gpu, sizes)
    inputs = token_inputs(operands, tables, "query", "key", "value", "state", "pieces") | prepared
    outputs = {"result_ptr": like(operands.value), "last_state_ptr": like(operands.state)}
    outputs |= {
        "states_ptr": states,
        "state_remainders_ptr": None,
        "stack_ptr": tables.stack(sizes),
    }
    results = launch(inputs | {"is_careful_ptr": None}, outputs)
    if is_delicate is None:
        return results
    inputs["is_careful_ptr"] = is_delicate.reshape(-1, sizes.chunks).max(1)
    rewritten = {name: results[name] for name in ("result_ptr", "states_ptr")}
    return launch(inputs, outputs | rewritten | {"state_remainders_ptr": states})
