"""A decoding step in two launches, each of which normalises and turns the heads that it loads.

The first attends to parts of what is stored. A program takes a part of a prompt, with the queries
of its whole group in one tile, or a part of one slot's own tokens. The second joins each head's
parts with the new token, and stores that token's key and value.
"""

import triton
import triton.language as tl

from fusedjax.ops._kernel_tile import LOG2_E, load_scale, load_wide, zero_tile
from fusedjax.ops.attention.kernel_tile import bend

# Finite, so that a block in which a query sees nothing gives no NaN, and later decays to 0.
_FLOOR = tl.constexpr(-1e38)
_NOTHING = tl.constexpr(-float("inf"))
# The first token of a row of the tile that holds no query
_PAST_ALL = tl.constexpr(2**30)


@triton.jit
def _load_heads(
    source: tl.tuple, slots: tl.tensor, heads: tl.tensor, is_there: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Returns heads of `projected`, normalised and turned. The three indices are columns."""
    projected_ptr, scale_ptr, turns_ptr = source
    dtype = projected_ptr.dtype.element_ty
    features = tl.arange(0, SIZES.block_dim)[None, :]
    has_feature = features < SIZES.head_dim
    head_ptr = projected_ptr + slots.to(tl.int64) * SIZES.features + heads * SIZES.head_dim
    x = load_wide(head_ptr + features, is_there & has_feature)
    if scale_ptr is not None:
        gain = tl.rsqrt(tl.sum(x * x, 1) / SIZES.head_dim + SIZES.epsilon)[:, None]
        x = (x * gain * load_scale(scale_ptr, features, has_feature, SIZES.offset)).to(dtype)
    if turns_ptr is not None:
        is_turned = features < 2 * SIZES.pairs
        others = (features + SIZES.pairs) % (2 * SIZES.pairs)
        y = load_wide(head_ptr + others, is_there & is_turned)
        if scale_ptr is not None:
            y = (y * gain * load_scale(scale_ptr, others, is_turned, SIZES.offset)).to(dtype)
        cos_ptr = turns_ptr + slots * (2 * SIZES.pairs) + features % SIZES.pairs
        cos = tl.load(cos_ptr, mask=is_there & is_turned, other=1.0)
        sin = load_wide(cos_ptr + SIZES.pairs, is_there & is_turned)
        x = x.to(tl.float32) * cos + y.to(tl.float32) * tl.where(features < SIZES.pairs, -sin, sin)
    return x.to(dtype)


@triton.jit
def _stored_offset(
    table_ptr: tl.tensor,
    columns: tl.tensor,
    token: tl.tensor,
    key_head: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns where a token's key head starts in a pool."""
    page = tl.load(table_ptr + token // SIZES.page % columns).to(tl.int64)
    place = page * SIZES.page + token % SIZES.page
    return (place * SIZES.key_heads + key_head) * SIZES.head_dim


@triton.jit
def _attend(
    queries: tl.tensor,
    stored: tl.tuple,  # The keys, the values, a table's row, its columns and the key head
    blocks: tl.tuple,
    seen: tl.tuple,  # Each query's first token, and how many the row holds
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the outputs over a range of blocks, and their logsumexps."""
    keys_ptr, values_ptr, table_ptr, columns, key_head = stored
    first, length = seen
    tokens, features = tl.arange(0, SIZES.block), tl.arange(0, SIZES.block_dim)[None, :]
    has_feature = (features < SIZES.head_dim) | (SIZES.head_dim == SIZES.block_dim)
    within = tokens[:, None] * (SIZES.key_heads * SIZES.head_dim) + features
    total = tl.zeros(first.shape, tl.float32)
    weighted, peak = zero_tile(SIZES.rows, SIZES.block_dim), total + _FLOOR
    for block in range(blocks[0], blocks[1]):
        start = block * SIZES.block
        corner = _stored_offset(table_ptr, columns, start, key_head, SIZES)
        # A page's tail is what an earlier row left, and a weight of 0 would not cancel a NaN.
        is_held = tokens < length - start
        mask = is_held[:, None] & has_feature
        keys = tl.load(keys_ptr + corner + within, mask=mask, other=0.0)
        values = tl.load(values_ptr + corner + within, mask=mask, other=0.0)
        scores = bend(tl.dot(queries, keys.T, input_precision=SIZES.precision), SIZES)
        is_seen = is_held[None, :] & (tokens[None, :] >= (first - start)[:, None])
        scores = tl.where(is_seen, scores * SIZES.gain, _NOTHING)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay, peak = tl.exp2(peak - new_peak), new_peak
        total = total * decay + tl.sum(weights, 1)
        weighted *= decay[:, None]
        weights = weights.to(values.dtype)
        weighted = tl.dot(weights, values, weighted, input_precision=SIZES.precision)
    return weighted * (1 / total)[:, None], peak + tl.log2(total)


@triton.jit
def _share(
    first: tl.tensor, length: tl.tensor, part: tl.tensor, KIND: tl.constexpr, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a part's range of the blocks that hold the tokens from `first`."""
    low, high = first // SIZES.block, tl.cdiv(length, SIZES.block)
    share = tl.maximum(tl.cdiv(high - low, KIND.parts), KIND.least_blocks)
    return low + part * share, tl.minimum(low + (part + 1) * share, high)


@triton.jit
def _decoding_parts_kernel(
    projected_ptr: tl.tensor,
    query_scale_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    prompt_pages_ptr: tl.tensor,
    prompt_lengths_ptr: tl.tensor,
    members_ptr: tl.tensor,
    own_pages_ptr: tl.tensor,
    ages_ptr: tl.tensor,
    parts_ptr: tl.tensor,  # [slots, heads, parts, head_dim], written if the part holds anything
    logsumexps_ptr: tl.tensor,  # [slots, heads, parts], in base 2
    PROMPT: tl.constexpr,
    OWN: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    item, key_head = tl.program_id(0) // SIZES.key_heads, tl.program_id(0) % SIZES.key_heads
    within = tl.arange(0, SIZES.rows) // SIZES.group
    # Both kinds share the loop below, since two would each have their own shared memory.
    if item < PROMPT.items:
        entry, part = item // (PROMPT.tiles * PROMPT.parts), item // PROMPT.tiles % PROMPT.parts
        PER_TILE: tl.constexpr = SIZES.rows // SIZES.group
        member = item % PROMPT.tiles * PER_TILE + within
        is_member = (within < PER_TILE) & (member < PROMPT.members)
        slots = tl.load(members_ptr + entry * PROMPT.members + member, mask=is_member, other=-1)
        since = tl.load(ages_ptr + slots, mask=slots >= 0, other=-1)
        length = tl.load(prompt_lengths_ptr + entry)
        first = tl.where(since < 0, _PAST_ALL, tl.maximum(length + since - SIZES.window + 1, 0))
        low, high = _share(tl.min(first), length, part, PROMPT, SIZES)
        table_ptr, columns = prompt_pages_ptr + entry * PROMPT.columns, 0 * item + PROMPT.columns
    else:
        slot, part = (item - PROMPT.items) // OWN.parts, (item - PROMPT.items) % OWN.parts
        slots, length = slot + 0 * within, tl.load(ages_ptr + slot)
        earliest = tl.where(length < 0, _PAST_ALL, tl.maximum(length - SIZES.window + 1, 0))
        first = tl.where(within > 0, _PAST_ALL, earliest)
        low, high = _share(earliest, length, part, OWN, SIZES)
        table_ptr, columns = own_pages_ptr + slot * OWN.columns, 0 * item + OWN.columns
        part += PROMPT.parts

    is_there = first < _PAST_ALL
    heads = key_head * SIZES.group + tl.arange(0, SIZES.rows) % SIZES.group
    rows = (slots.to(tl.int64) * SIZES.heads + heads) * SIZES.parts + part
    logsumexps = tl.full(rows.shape, _NOTHING, tl.float32)
    if low < high:
        source = projected_ptr, query_scale_ptr, turns_ptr
        places = heads[:, None] * SIZES.query_stride
        stored = keys_ptr, values_ptr, table_ptr, columns, key_head
        queries = _load_heads(source, slots[:, None], places, is_there[:, None], SIZES)
        outputs, logsumexps = _attend(queries, stored, (low, high), (first, length), SIZES)
        features = tl.arange(0, SIZES.block_dim)[None, :]
        pointers = parts_ptr + rows[:, None] * SIZES.head_dim + features
        tl.store(pointers, outputs, mask=is_there[:, None] & (features < SIZES.head_dim))
    tl.store(logsumexps_ptr + rows, logsumexps, mask=is_there)


@triton.jit
def _decoding_join_kernel(
    projected_ptr: tl.tensor,
    query_scale_ptr: tl.tensor,
    key_scale_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    own_pages_ptr: tl.tensor,
    ages_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    logsumexps_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # Updated in place
    values_ptr: tl.tensor,  # Likewise
    output_ptr: tl.tensor,
    OWN: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, head = tl.program_id(0) // SIZES.heads, tl.program_id(0) % SIZES.heads
    age, key_head = tl.load(ages_ptr + slot), head // SIZES.group
    features, one = tl.arange(0, SIZES.block_dim)[None, :], tl.full((1, 1), 1, tl.int32)
    has_feature, slots, is_there = features < SIZES.head_dim, slot * one, one > 0
    KEYS: tl.constexpr = SIZES.heads * SIZES.query_stride
    column, plain = head * SIZES.query_stride, (projected_ptr, None, None)
    query = _load_heads((projected_ptr, query_scale_ptr, turns_ptr), slots, column, is_there, SIZES)
    key_source = projected_ptr, key_scale_ptr, turns_ptr
    key = _load_heads(key_source, slots, KEYS + key_head, is_there, SIZES)
    value = _load_heads(plain, slots, KEYS + SIZES.key_heads + key_head, is_there, SIZES)
    score = bend(tl.sum(query.to(tl.float32) * key.to(tl.float32)), SIZES) * SIZES.gain

    parts = tl.arange(0, SIZES.block_parts)[:, None]
    rows, has_part = row * SIZES.parts + parts, parts < tl.where(age >= 0, SIZES.parts, 0)
    logsumexps = tl.load(logsumexps_ptr + rows, mask=has_part, other=_NOTHING)
    outputs = load_wide(parts_ptr + rows * SIZES.head_dim + features, has_part & has_feature)
    peak = tl.maximum(tl.max(logsumexps), score)
    weights, own_weight = tl.exp2(logsumexps - peak), tl.exp2(score - peak)
    total = tl.sum(weights) + own_weight
    if sinks_ptr is not None:
        total += tl.exp2(tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E - peak)
    # A part that holds nothing was never written.
    output = tl.sum(tl.where(logsumexps == _NOTHING, 0.0, outputs * weights), 0)[None, :]
    output = (output + own_weight * value.to(tl.float32)) / total
    if SIZES.query_stride > 1:
        output *= tl.sigmoid(_load_heads(plain, slots, column + 1, is_there, SIZES).to(tl.float32))
    output = tl.where(age >= 0, output, 0.0).to(output_ptr.dtype.element_ty)
    tl.store(output_ptr + row * SIZES.head_dim + features, output, mask=has_feature)

    if (age >= 0) & (head % SIZES.group == 0):
        table_ptr = own_pages_ptr + slot * OWN.columns
        offsets = _stored_offset(table_ptr, OWN.columns, age, key_head, SIZES) + features
        tl.store(keys_ptr + offsets, key, mask=has_feature)
        tl.store(values_ptr + offsets, value, mask=has_feature)
