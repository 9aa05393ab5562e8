"""Flash attention in which each query sees one range of keys.

The backward pass is a kernel for the queries and then one for the keys and values. Each works the
scores out again, where a single kernel would have to add with atomics.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.attention import kernel_tile as tile
from fusedjax.ops.attention.kernel_tile import Sizes

Range = tuple[jax.Array, jax.Array]

_LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a block in which a query sees nothing gives no NaN, and later decays to 0.
_FLOOR = tl.constexpr(-1e38)


def forward(
    gpu: Gpu, arrays: tuple[jax.Array, ...], keys_seen: Range
) -> tuple[jax.Array, jax.Array]:
    """Returns the output, and each query's logsumexp in base 2, `[batch, heads, length]`."""
    sizes, inputs = Sizes.of(gpu, "forward", *arrays[:2]), _flat(arrays)
    statistics = jax.ShapeDtypeStruct((sizes.batch, sizes.heads, sizes.length), jnp.float32)
    results = sizes.launch(_attention_kernel, gpu, sizes.heads, ["query"], ["key", "value"])(
        inputs | _bounds(keys_seen),
        {"output_ptr": _like(inputs["query"]), "logsumexp_ptr": statistics},
    )
    return results["output_ptr"].reshape(arrays[0].shape), results["logsumexp_ptr"]


def backward(
    gpu: Gpu,
    arrays: tuple[jax.Array, ...],
    ranges: tuple[Range, Range],
    output: jax.Array,
    logsumexp: jax.Array,
    d_output: jax.Array,
) -> tuple[jax.Array, ...]:
    """Returns the gradients of the queries, keys and values.

    `ranges` has the keys that each query sees, then the queries that see each key.
    """
    inputs = _flat((*arrays, d_output)) | {"logsumexp_ptr": logsumexp}
    per_query, per_key = ["query", "d_output"], ["key", "value"]
    sizes = Sizes.of(gpu, "queries", *arrays[:2])
    owned = [*per_query, "output"]
    first = sizes.launch(_attention_query_kernel, gpu, sizes.heads, owned, per_key)(
        inputs | _bounds(ranges[0]) | {"output": jax.lax.collapse(output, 2)},
        {"d_query_ptr": _like(inputs["query"]), "mean_ptr": _like(logsumexp)},
    )
    inputs |= _bounds(ranges[1]) | {"mean_ptr": first["mean_ptr"]}

    def key_pass(which: tile.Pass, *names: str) -> dict[str, jax.Array]:
        sizes = Sizes.of(gpu, which, *arrays[:2])
        wanted = dict.fromkeys(names, _like(inputs["key"]))
        launch = sizes.launch(_attention_key_kernel, gpu, sizes.key_heads, per_key, per_query)
        return launch(inputs, {"d_key_ptr": None, "d_value_ptr": None} | wanted)

    if sizes.block_dim <= tile.WIDEST_FOR_ONE_KEY_PASS:
        second = key_pass("keys", "d_key_ptr", "d_value_ptr")
    else:
        second = key_pass("keys", "d_key_ptr") | key_pass("values", "d_value_ptr")
    gradients = first["d_query_ptr"], second["d_key_ptr"], second["d_value_ptr"]
    return tuple(each.reshape(like.shape) for each, like in zip(gradients, arrays, strict=True))


def _flat(arrays: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
    names = "query", "key", "value", "d_output"
    return {name: jax.lax.collapse(each, 2) for name, each in zip(names, arrays, strict=False)}


def _bounds(seen: Range) -> dict[str, jax.Array]:
    return {"first_ptr": seen[0].astype(jnp.int32), "last_ptr": seen[1].astype(jnp.int32)}


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@triton.jit
def _attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    first_ptr: tl.tensor,
    last_ptr: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    row, start, head = tile.locate(SIZES.heads, True, SIZES)
    key_head = head // (SIZES.heads // SIZES.key_heads)
    queries = tile.load(query, row, start, head, SIZES.heads, SIZES.own, SIZES)
    first, last = tile.load_range(first_ptr, last_ptr, row, start, SIZES)
    lows, counts = tile.route(first, last, SIZES)
    weighted = tile.zeros(SIZES.own, SIZES.block_dim)
    total = tl.zeros(first.shape, tl.float32)
    peak = total + _FLOOR
    for phase in tl.static_range(tile.PHASES):
        for index in range(counts[phase]):
            at = tile.step_start(lows, counts, index, phase, SIZES)
            keys = tile.load(key, row, at, key_head, SIZES.key_heads, SIZES.step, SIZES)
            scores = tl.dot(queries, keys.T, input_precision=SIZES.precision)
            scores = tile.hide(scores, first, last, at, phase, SIZES)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (SIZES.scale * _LOG2_E))
            weights = tl.exp2(scores * (SIZES.scale * _LOG2_E) - new_peak[:, None])
            decay, peak = tl.exp2(peak - new_peak), new_peak
            total = total * decay + tl.sum(weights, 1)
            values = tile.load(value, row, at, key_head, SIZES.key_heads, SIZES.step, SIZES)
            weighted = tl.dot(
                weights.to(values.dtype),
                values,
                weighted * decay[:, None],
                input_precision=SIZES.precision,
            )
    tile.store(output_ptr, weighted * (1 / total)[:, None], row, start, head, SIZES.heads, SIZES)
    offsets, is_inside = tile.statistic_offsets(row, start, head, SIZES.own, SIZES)
    tl.store(logsumexp_ptr + offsets, peak + tl.log2(total), mask=is_inside)


@triton.jit
def _attention_query_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    d_output: tl.tensor,
    logsumexp_ptr: tl.tensor,
    first_ptr: tl.tensor,
    last_ptr: tl.tensor,
    d_query_ptr: tl.tensor,
    mean_ptr: tl.tensor,  # Each query's sum(weights * d_weights), which the softmax subtracts
    SIZES: tl.constexpr,
) -> None:
    row, start, head = tile.locate(SIZES.heads, True, SIZES)
    key_head = head // (SIZES.heads // SIZES.key_heads)
    queries = tile.load(query, row, start, head, SIZES.heads, SIZES.own, SIZES)
    d_outputs = tile.load(d_output, row, start, head, SIZES.heads, SIZES.own, SIZES)
    outputs = tile.load(output, row, start, head, SIZES.heads, SIZES.own, SIZES)
    mean = tl.sum(outputs.to(tl.float32) * d_outputs.to(tl.float32), 1)
    offsets, is_inside = tile.statistic_offsets(row, start, head, SIZES.own, SIZES)
    tl.store(mean_ptr + offsets, mean, mask=is_inside)
    logsumexp = tl.load(logsumexp_ptr + offsets, mask=is_inside, other=0.0)
    first, last = tile.load_range(first_ptr, last_ptr, row, start, SIZES)
    lows, counts = tile.route(first, last, SIZES)
    d_queries = tile.zeros(SIZES.own, SIZES.block_dim)
    for phase in tl.static_range(tile.PHASES):
        for index in range(counts[phase]):
            at = tile.step_start(lows, counts, index, phase, SIZES)
            keys = tile.load(key, row, at, key_head, SIZES.key_heads, SIZES.step, SIZES)
            values = tile.load(value, row, at, key_head, SIZES.key_heads, SIZES.step, SIZES)
            scores = tl.dot(queries, keys.T, input_precision=SIZES.precision)
            d_weights = tl.dot(d_outputs, values.T, input_precision=SIZES.precision)
            scores = tile.hide(scores, first, last, at, phase, SIZES)
            weights = tl.exp2(scores * (SIZES.scale * _LOG2_E) - logsumexp[:, None])
            d_scores = (weights * (d_weights - mean[:, None])).to(keys.dtype)
            d_queries = tl.dot(d_scores, keys, d_queries, input_precision=SIZES.precision)
    tile.store(d_query_ptr, d_queries * SIZES.scale, row, start, head, SIZES.heads, SIZES)


@triton.jit
def _attention_key_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_output: tl.tensor,
    logsumexp_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    first_ptr: tl.tensor,
    last_ptr: tl.tensor,
    d_key_ptr: tl.tensor,
    d_value_ptr: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Its scores are `[keys, queries]`, and it sums over the heads that share a key head."""
    GROUP: tl.constexpr = SIZES.heads // SIZES.key_heads
    row, start, key_head = tile.locate(SIZES.key_heads, False, SIZES)
    keys = tile.load(key, row, start, key_head, SIZES.key_heads, SIZES.own, SIZES)
    if d_key_ptr is not None:
        values = tile.load(value, row, start, key_head, SIZES.key_heads, SIZES.own, SIZES)
    first, last = tile.load_range(first_ptr, last_ptr, row, start, SIZES)
    lows, counts = tile.route(first, last, SIZES)
    d_keys = tile.zeros(SIZES.own, SIZES.block_dim)
    d_values = tile.zeros(SIZES.own, SIZES.block_dim)
    for phase in tl.static_range(tile.PHASES):
        for index in range(GROUP * counts[phase]):
            at = tile.step_start(lows, counts, index // GROUP, phase, SIZES)
            head = key_head * GROUP + index % GROUP
            queries = tile.load(query, row, at, head, SIZES.heads, SIZES.step, SIZES)
            d_outputs = tile.load(d_output, row, at, head, SIZES.heads, SIZES.step, SIZES)
            offsets, is_inside = tile.statistic_offsets(row, at, head, SIZES.step, SIZES)
            logsumexp = tl.load(logsumexp_ptr + offsets, mask=is_inside, other=0.0)
            scores = tl.dot(keys, queries.T, input_precision=SIZES.precision)
            if d_key_ptr is not None:
                mean = tl.load(mean_ptr + offsets, mask=is_inside, other=0.0)
                d_weights = tl.dot(values, d_outputs.T, input_precision=SIZES.precision)
            scores = tile.hide(scores, first, last, at, phase, SIZES)
            weights = tl.exp2(scores * (SIZES.scale * _LOG2_E) - logsumexp[None, :])
            if d_value_ptr is not None:
                rounded = weights.to(keys.dtype)
                d_values = tl.dot(rounded, d_outputs, d_values, input_precision=SIZES.precision)
            if d_key_ptr is not None:
                d_scores = (weights * (d_weights - mean[None, :])).to(keys.dtype)
                d_keys = tl.dot(d_scores, queries, d_keys, input_precision=SIZES.precision)
    if d_key_ptr is not None:
        tile.store(d_key_ptr, d_keys * SIZES.scale, row, start, key_head, SIZES.key_heads, SIZES)
    if d_value_ptr is not None:
        tile.store(d_value_ptr, d_values, row, start, key_head, SIZES.key_heads, SIZES)
