"""Which blocks an attention program has to visit.

A program owns a block of queries, or of keys, and steps through blocks of the other kind. Each of
its tokens meets one range of those. Only an edge, a block that some range ends in, needs a mask.
In a tree a token meets a range in each of several runs, and the program takes a run at a time.
"""

import triton
import triton.language as tl

# A loop for each kind of block is faster than a branch in one loop. A repair takes both kinds.
_EDGES, _INNER, REPAIR, _END = map(tl.constexpr, range(4))
# Each is the start and stop of a range.
FAST_PHASES, REPAIR_PHASES = tl.constexpr((_EDGES, REPAIR)), tl.constexpr((REPAIR, _END))
# A pipeline in the repair would cost the other loops their registers.
STAGES = tl.constexpr((None, None, 1))
# The fields of `Ranges`, which lie along the second axis of one array
_FIRST, LAST, _BOUND, _LINK, _POSITION = map(tl.constexpr, range(5))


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
def route(first: tl.tensor, last: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the start and count of the inner blocks, and of the edges."""
    low, inner_low = tl.min(first) // SIZES.step, tl.cdiv(tl.max(first), SIZES.step)
    inner = tl.maximum((tl.min(last) + 1) // SIZES.step - inner_low, 0)
    return inner_low, inner, low, tl.cdiv(tl.max(last) + 1, SIZES.step) - low - inner


@triton.jit
def steps(blocks: tl.tuple, PHASE: tl.constexpr) -> tl.tensor:
    """Returns how many of a route's blocks a phase takes."""
    _, inner, _, edges = blocks
    return (edges, inner, edges + inner)[PHASE]


@triton.jit
def step_start(
    blocks: tl.tuple, index: tl.tensor, PHASE: tl.constexpr, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns the first token of a step. A repair keeps the order of the sums."""
    inner_low, inner, low, edges = blocks
    block = inner_low + index
    if PHASE != _INNER:  # Edges lie on both sides of the inner blocks.
        block = tl.where(low + index < inner_low, low + index, low + index + inner)
    if PHASE == REPAIR:
        block = tl.where(index < edges, block, inner_low + index - edges)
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
    if PHASE != _INNER:
        # Shifting the bounds instead spills, and in a tree halves the programs that fit at once.
        columns = at + tl.arange(0, SIZES.step)[None, :]
        is_seen = (first[:, None] <= columns) & (columns <= last[:, None])
        scores = tl.where(is_seen, scores, -float("inf"))
    return scores
