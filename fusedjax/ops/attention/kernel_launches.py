"""Launches the attention kernels, with tiles that suit the card and the head."""

import math
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import triton

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Arrays, Launch, interpreter_block
from fusedjax.ops._kernel_tile import floats, like
from fusedjax.ops.attention import kernel, ranges
from fusedjax.ops.attention.ranges import Layout, Options
from fusedjax.ops.matmul.tiling import dot_precision

Pass = Literal["forward", "queries", "keys", "values"]
_Tiles = tuple[int, int, int, int]

# With a wider head, the gradients of the keys and of the values do not both fit in registers.
_WIDEST_FOR_ONE_KEY_PASS = 128
_HOPPER_WIDE_TILES: dict[Pass, _Tiles] = {
    "forward": (128, 64, 8, 2),
    "queries": (128, 32, 8, 3),
    "keys": (64, 64, 4, 2),
    "values": (128, 64, 8, 2),
}


class Sizes(NamedTuple):
    """The shapes and options of one launch. A program owns `own` tokens, and steps by `step`.

    Attributes:
        gain: Turns what `bend` gives into a score in base 2.
        has_runs: Whether a token's range leads on to those in other runs of its tree.
    """

    batch: int
    length: int
    heads: int
    key_heads: int
    head_dim: int
    block_dim: int
    blocks: int
    scale: float
    softcap: float
    gain: float
    window: int
    precision: str
    own: int
    step: int
    has_descriptors: bool
    has_padding: bool
    has_runs: bool
    is_float32: bool


class _Call(NamedTuple):
    """What the launches of one call share. Its arrays are `[batch, length, heads * head_dim]`."""

    gpu: Gpu
    arrays: Arrays
    head_dim: int
    layout: Layout
    options: Options

    @classmethod
    def of(cls, gpu: Gpu, layout: Layout, options: Options, **arrays: jax.Array) -> Self:
        flat = {name: jax.lax.collapse(each, 2) for name, each in arrays.items()}
        return cls(gpu, flat, arrays["query"].shape[-1], layout, options)

    def launch(
        self, which: Pass, function: Any, owned: list[str], stepped: list[str], *more: Any
    ) -> Arrays:
        """Runs a program for each block of each head. `more` has other inputs, and the outputs."""
        gpu, arrays, head_dim, layout, options = self
        (batch, length, _), dtype = arrays["query"].shape, arrays["query"].dtype
        heads, key_heads = (arrays[name].shape[-1] // head_dim for name in ("query", "key"))
        owns_queries = "query" in owned
        met = (ranges.keys_seen if owns_queries else ranges.seen_by)(
            layout, (batch, length), options
        )
        block_dim = max(16, triton.next_power_of_2(head_dim))
        own, step, warps, stages = _tile_shape(gpu, which, dtype, length, block_dim)
        suits_descriptors = head_dim == block_dim and (gpu.interpreted or dtype != jnp.float32)
        sizes = Sizes(
            *(batch, length, heads, key_heads, head_dim, block_dim, triton.cdiv(length, own)),
            scale=options.scale,
            softcap=options.softcap or 0.0,
            gain=(options.softcap or options.scale) * math.log2(math.e),
            window=options.window or length,
            precision=dot_precision(gpu, dtype),
            own=own,
            step=step,
            has_descriptors=gpu.has_descriptors and suits_descriptors and head_dim <= 256,
            has_padding=layout is not None,
            has_runs=met.links is not None,
            is_float32=dtype == jnp.float32,
        )
        inputs: dict[str, Any] = {name: arrays[name] for name in owned + stepped}
        inputs["ranges_ptr"] = jnp.stack([each for each in met if each is not None], axis=1)
        return Launch(
            function,
            gpu,
            batch * sizes.blocks * (heads if owns_queries else key_heads),
            {"SIZES": sizes},
            dict.fromkeys(stepped, (1, step, block_dim)) if sizes.has_descriptors else {},
            warps,
            stages,
        )(inputs | more[0], more[1])


def forward(
    gpu: Gpu, arrays: tuple[Any, ...], layout: Layout, options: Options
) -> tuple[jax.Array, jax.Array]:
    """Returns the output, and each query's logsumexp in base 2, `[batch, heads, length]`."""
    query, key, value, sinks = arrays
    call = _Call.of(gpu, layout, options, query=query, key=key, value=value)
    batch, length, heads, _ = query.shape
    results = call.launch(
        *("forward", kernel._attention_kernel, ["query"], ["key", "value"]),
        {"sinks_ptr": _in_base_2(sinks)},
        {"output_ptr": like(call.arrays["query"]), "logsumexp_ptr": floats(batch, heads, length)},
    )
    return results["output_ptr"].reshape(query.shape), results["logsumexp_ptr"]


def backward(
    gpu: Gpu,
    arrays: tuple[Any, ...],
    output: jax.Array,
    logsumexp: jax.Array,
    d_output: jax.Array,
    layout: Layout,
    options: Options,
) -> tuple[Any, ...]:
    """Returns the gradients of the queries, keys, values and sinks."""
    query, key, value, sinks = arrays
    named = {"query": query, "key": key, "value": value, "output": output, "d_output": d_output}
    call = _Call.of(gpu, layout, options, **named)
    per_query, per_key = ["query", "d_output"], ["key", "value"]
    first = call.launch(
        *("queries", kernel._attention_query_kernel, [*per_query, "output"], per_key),
        {"logsumexp_ptr": logsumexp},
        {"d_query_ptr": like(call.arrays["query"]), "mean_ptr": like(logsumexp)},
    )

    def key_pass(which: Pass, *names: str) -> Arrays:
        return call.launch(
            *(which, kernel._attention_key_kernel, per_key, per_query),
            {"logsumexp_ptr": logsumexp, "mean_ptr": first["mean_ptr"]},
            {"d_key_ptr": None, "d_value_ptr": None}
            | dict.fromkeys(names, like(call.arrays["key"])),
        )

    if call.head_dim <= _WIDEST_FOR_ONE_KEY_PASS:
        second = key_pass("keys", "d_key_ptr", "d_value_ptr")
    else:
        second = key_pass("keys", "d_key_ptr") | key_pass("values", "d_value_ptr")
    d_sinks = None
    if sinks is not None:
        weights = jnp.exp2(_in_base_2(sinks)[None, :, None] - logsumexp)
        d_sinks = -(weights * first["mean_ptr"]).sum((0, 2))
    d_key, d_value = (second[name].reshape(key.shape) for name in ("d_key_ptr", "d_value_ptr"))
    return first["d_query_ptr"].reshape(query.shape), d_key, d_value, d_sinks


def _in_base_2(sinks: Any) -> Any:
    return None if sinks is None else sinks * math.log2(math.e)


def _tile_shape(gpu: Gpu, which: Pass, dtype: jnp.dtype, length: int, block_dim: int) -> _Tiles:
    """Returns the tokens owned and stepped by, warps and stages. Only Hopper's are tuned."""
    if gpu.interpreted:
        return interpreter_block(length, 32), interpreter_block(length // 2, 16), 4, 1
    if dtype == jnp.float32 or gpu.capability < 80:
        return 16, 16, 4, 1
    if block_dim > 256:
        return (32, 32, 8, 2) if gpu.capability == 90 else (16, 16, 4, 1)
    if gpu.capability != 90:  # These fit an L4's 99 KiB of shared memory.
        return 64, min(64, 4096 // block_dim), 4, 2
    if block_dim > _WIDEST_FOR_ONE_KEY_PASS:
        return _HOPPER_WIDE_TILES[which]
    return 64, 64, 4, 3 if block_dim <= 64 or which == "forward" else 2
