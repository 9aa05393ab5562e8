"""Which blocks an attention program has to visit.

A program owns a block of queries, or of keys, and steps through blocks of the other kind. Each of
its tokens meets one range of those. Only an edge, a block that some range ends in, needs a mask.
In a tree a token meets a range in each of several runs, and the program takes a run at a time.
"""

import triton
import triton.language as tl

# A loop for each kind of block is faster than a branch in one loop. `phases` lists the loops.
_INNER, _EDGES, PADDED_EDGES = map(tl.constexpr, range(3))
# The fields of `Ranges`, which lie along the second axis of one array
_FIRST, LAST, _BOUND, _LINK, _POSITION = map(tl.constexpr, range(5))


def phases(has_padding: bool, is_tree: bool) -> tuple[int, ...]:
    """Returns the kind of block that each loop takes. Padded edges have slower loads.

    Given both loops, a program takes all its edges in one, by whether any may hold padding. In a
    tree, a third loop would spill, and leave shared memory for only one program at a time.
    """
    if is_tree:
        return PADDED_EDGES.value, _INNER.value
    return (_INNER.value, _EDGES.value, PADDED_EDGES.value)[: 2 + has_padding]


@triton.jit
def locate(
    ranges_ptr: tl.tensor, HEADS: tl.constexpr, IS_REVERSED: tl.constexpr, SIZES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a program's row of the batch, first token and head, and that row's ranges."""
    program = tl.program_id(0)
    row, block = program // (HEADS * SIZES.blocks), program // HEADS % SIZES.blocks
    if IS_REVERSED:  # Late queries and early keys take longest, so they start first.
        block = SIZES.blocks - 1 - block
    ranges_ptr += row.to(tl.int64) * (5 if SIZES.has_runs else 2) * SIZES.length
    return row, block * SIZES.own, program % HEADS, ranges_ptr


@triton.jit
def field(
    ranges_ptr: tl.tensor, FIELD: tl.constexpr, tokens: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns one field of these tokens. Those past the end repeat the last one's."""
    return tl.load(ranges_ptr + FIELD * SIZES.length + tl.minimum(tokens, SIZES.length - 1))


@triton.jit
def own_range(
    ranges_ptr: tl.tensor, start: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first and last token that each of a program's own meets in its own run."""
    tokens = start + tl.arange(0, SIZES.own)
    return field(ranges_ptr, _FIRST, tokens, SIZES), field(ranges_ptr, LAST, tokens, SIZES)


@triton.jit
def first_forks(
    ranges_ptr: tl.tensor, start: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each query's next key after its own run, or -1, and the least position it sees."""
    tokens = start + tl.arange(0, SIZES.own)
    forks = field(ranges_ptr, _LINK, tokens, SIZES)
    is_in_window = tokens - field(ranges_ptr, _BOUND, tokens, SIZES) + 1 < SIZES.window
    reach = field(ranges_ptr, _POSITION, tokens, SIZES) - SIZES.window + 1
    return tl.where(is_in_window & (tokens < SIZES.length), forks, -1), reach


@triton.jit
def earlier_run(
    ranges_ptr: tl.tensor, forks: tl.tensor, reach: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns whether a run is left, each query's range in the latest one, and the next forks."""
    latest = tl.max(forks)
    token = tl.maximum(latest, 0)
    run_start = field(ranges_ptr, _BOUND, token, SIZES)
    earliest = reach + token - field(ranges_ptr, _POSITION, token, SIZES)
    is_in_run = forks >= run_start
    first = tl.where(is_in_run, tl.maximum(earliest, run_start), SIZES.length)
    onward = tl.where(earliest < run_start, field(ranges_ptr, _LINK, token, SIZES), -1)
    return latest >= 0, first, tl.where(is_in_run, forks, -1), tl.where(is_in_run, onward, forks)


@triton.jit
def first_branches(
    ranges_ptr: tl.tensor, start: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns each key's next query after its own run, its last, and the deepest that sees it."""
    tokens = start + tl.arange(0, SIZES.own)
    run_ends = field(ranges_ptr, _BOUND, tokens, SIZES)
    ends = field(ranges_ptr, _LINK, tokens, SIZES)
    reach = field(ranges_ptr, _POSITION, tokens, SIZES) + SIZES.window - 1
    return tl.where(run_ends < ends, run_ends + 1, SIZES.length), ends, reach


@triton.jit
def later_run(
    ranges_ptr: tl.tensor,
    branches: tl.tensor,
    ends: tl.tensor,
    reach: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns whether a run is left, each key's range in the earliest, and the next branches."""
    token = tl.min(branches)
    run_end = field(ranges_ptr, _BOUND, token, SIZES)
    last = tl.minimum(reach + token - field(ranges_ptr, _POSITION, token, SIZES), run_end)
    is_seen = (branches == token) & (last >= token)
    onward = tl.where(run_end < ends, run_end + 1, SIZES.length)
    return (
        token < SIZES.length,
        tl.where(is_seen, branches, SIZES.length),
        tl.where(is_seen, last, -1),
        tl.where(branches == token, onward, branches),
    )


@triton.jit
def route(
    ranges_ptr: tl.tensor, first: tl.tensor, last: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the start and count of the inner blocks and of the edges, and what shows padding."""
    low, inner_low = tl.min(first) // SIZES.step, tl.cdiv(tl.max(first), SIZES.step)
    least_last = tl.min(last)
    inner = tl.maximum((least_last + 1) // SIZES.step - inner_low, 0)
    end, lasts = tl.cdiv(tl.max(last) + 1, SIZES.step), least_last
    if len(SIZES.phases) == 3:
        # Padding lies in no range, so it is among the program's own tokens or in an outer block.
        tokens = tl.arange(0, 2 * SIZES.step)
        blocks = tl.where(tokens < SIZES.step, low, tl.maximum(end - 1, 0))
        lasts = field(ranges_ptr, LAST, blocks * SIZES.step + tokens % SIZES.step, SIZES)
    return inner_low, inner, low, end - low - inner, least_last, lasts


@triton.jit
def steps(blocks: tl.tuple, PHASE: tl.constexpr, SIZES: tl.constexpr) -> tl.tensor:
    """Returns how many of a route's blocks a phase takes."""
    _, inner, _, count, least_last, lasts = blocks
    if SIZES.phases[PHASE] == _INNER:
        count = inner
    elif len(SIZES.phases) == 3:
        is_padded = tl.minimum(tl.min(lasts), least_last) < 0
        count = tl.where(is_padded == (SIZES.phases[PHASE] == PADDED_EDGES), count, 0)
    return count


@triton.jit
def step_start(
    blocks: tl.tuple, index: tl.tensor, PHASE: tl.constexpr, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns the first token of a step."""
    inner_low, inner, low, _, _, _ = blocks
    block = inner_low + index
    if SIZES.phases[PHASE] != _INNER:  # Edges lie on both sides of the inner blocks.
        block = tl.where(low + index < inner_low, low + index, low + index + inner)
    return block * SIZES.step


@triton.jit
def hide(
    scores: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    at: tl.tensor,
    PHASE: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Gives -inf to the scores of the step from `at` that are out of range."""
    if SIZES.phases[PHASE] != _INNER:
        columns = tl.arange(0, SIZES.step)[None, :]
        is_seen = ((first - at)[:, None] <= columns) & (columns <= (last - at)[:, None])
        scores = tl.where(is_seen, scores, -float("inf"))
    return scores
