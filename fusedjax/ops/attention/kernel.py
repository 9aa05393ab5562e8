"""Flash attention in which each query sees ranges of keys.

The backward pass is a kernel for the queries and then one for the keys and values. Each works the
scores out again, where a single kernel would have to add with atomics.

Padding has a weight of 0, which hides any value but a NaN or an infinity. Masking the loads would
slow every call, so a program whose sums come out as NaN starts again with padding read as 0.
"""

import triton
import triton.language as tl

from fusedjax.ops._kernel_tile import zero_tile
from fusedjax.ops.attention import kernel_route as route
from fusedjax.ops.attention import kernel_tile as tile
from fusedjax.ops.attention.kernel_route import FAST_PHASES, REPAIR_PHASES

# Finite, so that a block in which a query sees nothing gives no NaN, and later decays to 0.
_FLOOR = tl.constexpr(-1e38)


@triton.jit
def _over_keys(
    ADD_RANGE: tl.constexpr,
    sums: tl.tuple,
    given: tl.tuple,
    ranges_ptr: tl.tensor,
    start: tl.tensor,
    PHASES: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Folds `ADD_RANGE` over the ranges of keys that a program's queries see."""
    first, last = route.own_range(ranges_ptr, start, SIZES)
    if SIZES.has_runs:
        forks, reach = route.first_forks(ranges_ptr, start, SIZES)
        is_left = start >= 0
        while is_left:
            sums = ADD_RANGE(sums, given, ranges_ptr, first, last, PHASES, SIZES)
            is_left, first, last, forks = route.earlier_run(ranges_ptr, forks, reach, SIZES)
    else:
        sums = ADD_RANGE(sums, given, ranges_ptr, first, last, PHASES, SIZES)
    return sums


@triton.jit
def _add_to_outputs(
    sums: tl.tuple,
    given: tl.tuple,
    ranges_ptr: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    PHASES: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    weighted, total, peak = sums
    queries, key, value, row, key_head = given
    blocks = route.route(first, last, SIZES)
    for phase in tl.static_range(PHASES[0], PHASES[1]):
        for index in tl.range(route.steps(blocks, phase), num_stages=route.STAGES[phase]):
            at = route.step_start(blocks, index, phase, SIZES)
            place = row, at, key_head
            keys = tile.load_step(key, place, ranges_ptr, SIZES.key_heads, phase, SIZES)
            scores = tile.bend(tl.dot(queries, keys.T, input_precision=SIZES.precision), SIZES)
            scores = route.hide(scores, first, last, at, phase, SIZES)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SIZES.gain)
            weights = tl.exp2(scores * SIZES.gain - new_peak[:, None])
            decay, peak = tl.exp2(peak - new_peak), new_peak
            total = total * decay + tl.sum(weights, 1)
            values = tile.load_step(value, place, ranges_ptr, SIZES.key_heads, phase, SIZES)
            weighted = tl.dot(
                weights.to(values.dtype),
                values,
                weighted * decay[:, None],
                input_precision=SIZES.precision,
            )
    return weighted, total, peak


@triton.jit
def _attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sinks_ptr: tl.tensor,  # In base 2
    ranges_ptr: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    row, start, head, ranges_ptr = route.locate(ranges_ptr, SIZES.heads, True, SIZES)
    place, key_head = (row, start, head), head // (SIZES.heads // SIZES.key_heads)
    queries = tile.load_own(query, place, SIZES.heads, SIZES)
    offsets, is_inside = tile.statistic_offsets(place, SIZES.own, SIZES)
    total = tl.zeros(offsets.shape, tl.float32)
    peak = total + _FLOOR
    if sinks_ptr is not None:
        peak = tl.maximum(peak, tl.load(sinks_ptr + head))
        total = tl.exp2(tl.load(sinks_ptr + head) - peak)
    empty = zero_tile(SIZES.own, SIZES.block_dim), total, peak
    given = queries, key, value, row, key_head
    sums = _over_keys(_add_to_outputs, empty, given, ranges_ptr, start, FAST_PHASES, SIZES)
    if SIZES.has_padding and tile.has_nan(sums[0]):
        sums = _over_keys(_add_to_outputs, empty, given, ranges_ptr, start, REPAIR_PHASES, SIZES)
    weighted, total, peak = sums
    if SIZES.has_padding:
        total = tl.where(total == 0, 1.0, total)
    tile.store(output_ptr, weighted * (1 / total)[:, None], place, SIZES.heads, SIZES)
    tl.store(logsumexp_ptr + offsets, peak + tl.log2(total), mask=is_inside)


@triton.jit
def _add_to_d_queries(
    d_queries: tl.tensor,
    given: tl.tuple,
    ranges_ptr: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    PHASES: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    queries, d_outputs, logsumexp, mean, key, value, row, key_head = given
    blocks = route.route(first, last, SIZES)
    for phase in tl.static_range(PHASES[0], PHASES[1]):
        for index in tl.range(route.steps(blocks, phase), num_stages=route.STAGES[phase]):
            at = route.step_start(blocks, index, phase, SIZES)
            place = row, at, key_head
            keys = tile.load_step(key, place, ranges_ptr, SIZES.key_heads, phase, SIZES)
            values = tile.load_step(value, place, ranges_ptr, SIZES.key_heads, phase, SIZES)
            products = tl.dot(queries, keys.T, input_precision=SIZES.precision)
            d_weights = tl.dot(d_outputs, values.T, input_precision=SIZES.precision)
            bent = tile.bend(products, SIZES)
            scores = route.hide(bent, first, last, at, phase, SIZES)
            weights = tl.exp2(scores * SIZES.gain - logsumexp[:, None])
            d_scores = tile.before_bending(weights * (d_weights - mean[:, None]), bent, SIZES)
            d_scores = d_scores.to(keys.dtype)
            d_queries = tl.dot(d_scores, keys, d_queries, input_precision=SIZES.precision)
    return d_queries


@triton.jit
def _attention_query_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    d_output: tl.tensor,
    logsumexp_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    d_query_ptr: tl.tensor,
    mean_ptr: tl.tensor,  # Each query's sum(weights * d_weights), which the softmax subtracts
    SIZES: tl.constexpr,
) -> None:
    row, start, head, ranges_ptr = route.locate(ranges_ptr, SIZES.heads, True, SIZES)
    place, key_head = (row, start, head), head // (SIZES.heads // SIZES.key_heads)
    queries = tile.load_own(query, place, SIZES.heads, SIZES)
    d_outputs = tile.load_own(d_output, place, SIZES.heads, SIZES)
    outputs = tile.load_own(output, place, SIZES.heads, SIZES)
    mean = tl.sum(outputs.to(tl.float32) * d_outputs.to(tl.float32), 1)
    offsets, is_inside = tile.statistic_offsets(place, SIZES.own, SIZES)
    if SIZES.has_padding:  # Padding's cotangent may be NaN too.
        mean = tl.where(route.own_range(ranges_ptr, start, SIZES)[1] >= 0, mean, 0.0)
    tl.store(mean_ptr + offsets, mean, mask=is_inside)
    logsumexp = tl.load(logsumexp_ptr + offsets, mask=is_inside, other=0.0)
    given = queries, d_outputs, logsumexp, mean, key, value, row, key_head
    empty = zero_tile(SIZES.own, SIZES.block_dim)
    sums = _over_keys(_add_to_d_queries, empty, given, ranges_ptr, start, FAST_PHASES, SIZES)
    if SIZES.has_padding and tile.has_nan(sums):
        sums = _over_keys(_add_to_d_queries, empty, given, ranges_ptr, start, REPAIR_PHASES, SIZES)
        sums = tile.without_padding(sums, start, ranges_ptr, SIZES)
    tile.store(d_query_ptr, sums * SIZES.scale, place, SIZES.heads, SIZES)


@triton.jit
def _add_to_d_keys(
    sums: tl.tuple,
    given: tl.tuple,
    ranges_ptr: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    WANTS_KEYS: tl.constexpr,
    WANTS_VALUES: tl.constexpr,
    PHASES: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Its scores are `[keys, queries]`, and it sums over the heads that share a key head."""
    GROUP: tl.constexpr = SIZES.heads // SIZES.key_heads
    d_keys, d_values = sums
    keys, values, query, d_output, logsumexp_ptr, mean_ptr, row, key_head = given
    blocks = route.route(first, last, SIZES)
    for phase in tl.static_range(PHASES[0], PHASES[1]):
        for index in tl.range(GROUP * route.steps(blocks, phase), num_stages=route.STAGES[phase]):
            at = route.step_start(blocks, index // GROUP, phase, SIZES)
            place = row, at, key_head * GROUP + index % GROUP
            queries = tile.load_step(query, place, ranges_ptr, SIZES.heads, phase, SIZES)
            d_outputs = tile.load_step(d_output, place, ranges_ptr, SIZES.heads, phase, SIZES)
            offsets, is_inside = tile.statistic_offsets(place, SIZES.step, SIZES)
            logsumexp = tl.load(logsumexp_ptr + offsets, mask=is_inside, other=0.0)
            products = tl.dot(keys, queries.T, input_precision=SIZES.precision)
            if WANTS_KEYS:
                mean = tl.load(mean_ptr + offsets, mask=is_inside, other=0.0)
                d_weights = tl.dot(values, d_outputs.T, input_precision=SIZES.precision)
            bent = tile.bend(products, SIZES)
            scores = route.hide(bent, first, last, at, phase, SIZES)
            weights = tl.exp2(scores * SIZES.gain - logsumexp[None, :])
            if WANTS_VALUES:
                rounded = weights.to(keys.dtype)
                d_values = tl.dot(rounded, d_outputs, d_values, input_precision=SIZES.precision)
            if WANTS_KEYS:
                d_scores = tile.before_bending(weights * (d_weights - mean[None, :]), bent, SIZES)
                d_scores = d_scores.to(keys.dtype)
                d_keys = tl.dot(d_scores, queries, d_keys, input_precision=SIZES.precision)
    return d_keys, d_values


@triton.jit
def _over_queries(
    given: tl.tuple,
    ranges_ptr: tl.tensor,
    start: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PHASES: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Sums the gradients over the ranges of queries that see a program's keys."""
    sums = zero_tile(SIZES.own, SIZES.block_dim), zero_tile(SIZES.own, SIZES.block_dim)
    first, last = route.own_range(ranges_ptr, start, SIZES)
    if SIZES.has_runs:
        branches, ends, reach = route.first_branches(ranges_ptr, start, SIZES)
        is_left = start >= 0
        while is_left:
            sums = _add_to_d_keys(sums, given, ranges_ptr, first, last, KEYS, VALUES, PHASES, SIZES)
            is_left, first, last, branches = route.later_run(
                ranges_ptr, branches, ends, reach, SIZES
            )
    else:
        sums = _add_to_d_keys(sums, given, ranges_ptr, first, last, KEYS, VALUES, PHASES, SIZES)
    return sums


@triton.jit
def _attention_key_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_output: tl.tensor,
    logsumexp_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    d_key_ptr: tl.tensor,
    d_value_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = d_key_ptr is not None
    VALUES: tl.constexpr = d_value_ptr is not None
    row, start, key_head, ranges_ptr = route.locate(ranges_ptr, SIZES.key_heads, False, SIZES)
    place = row, start, key_head
    keys = tile.load_own(key, place, SIZES.key_heads, SIZES)
    values = tile.load_own(value, place, SIZES.key_heads, SIZES) if KEYS else keys
    given = keys, values, query, d_output, logsumexp_ptr, mean_ptr, row, key_head
    d_keys, d_values = _over_queries(given, ranges_ptr, start, KEYS, VALUES, FAST_PHASES, SIZES)
    # What spoils the values' gradient spoils the keys' too.
    if SIZES.has_padding and tile.has_nan(d_keys if KEYS else d_values):
        sums = _over_queries(given, ranges_ptr, start, KEYS, VALUES, REPAIR_PHASES, SIZES)
        d_keys, d_values = tile.without_padding(sums[0], start, ranges_ptr, SIZES), sums[1]
    if KEYS:
        tile.store(d_key_ptr, d_keys * SIZES.scale, place, SIZES.key_heads, SIZES)
    if VALUES:
        tile.store(d_value_ptr, d_values, place, SIZES.key_heads, SIZES)
