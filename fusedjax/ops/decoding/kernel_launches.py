"""Launches a decoding step, cut into enough programs to keep the card's memory busy."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import floats
from fusedjax.ops.decoding import kernel
from fusedjax.ops.decoding.pages import Extras, Options, Pool, Tables
from fusedjax.ops.matmul.tiling import dot_precision

_PROGRAMS_A_MULTIPROCESSOR, _MOST_PARTS = 2, 16
# However many slots there are, a row that outlives the others is split past this many tokens.
_MOST_TOKENS_A_PROGRAM = 1024


class Kind(NamedTuple):
    """How the programs share out the prompts, or the slots' own tokens.

    Attributes:
        items: How many programs there are for each key head.
        members: How many slots share a table's row.
        tiles: How many tiles hold the members' queries.
        columns: Those of the table.
        parts: How many programs share a row's tokens.
        least_blocks: A short row goes to fewer of them, so that each has this much to do.
    """

    items: int
    members: int
    tiles: int
    columns: int
    parts: int
    least_blocks: int


class Sizes(NamedTuple):
    """The shapes and options of a step.

    Attributes:
        group: How many query heads share a key head.
        features: The width of `projected`.
        query_stride: How many heads of it lie between one query and the next.
        gain: Turns what `bend` gives into a score in base 2.
        rows: The height of a tile of queries.
        block: How many tokens a program reads at a time.
        parts: Those of the prompt, and then those of the slot.
    """

    heads: int
    key_heads: int
    group: int
    head_dim: int
    block_dim: int
    features: int
    query_stride: int
    pairs: int
    epsilon: float
    offset: float
    scale: float
    softcap: float
    gain: float
    window: int
    precision: str
    is_float32: bool
    page: int
    rows: int
    block: int
    parts: int
    block_parts: int


def step(
    gpu: Gpu, options: Options, projected: jax.Array, pool: Pool, tables: Tables, extras: Extras
) -> tuple[jax.Array, Pool]:
    """As `decoding_attention`."""
    (_, key_heads, head_dim), (slots, features) = pool.keys.shape, projected.shape
    heads, dtype = options.heads(projected, pool), projected.dtype
    group, block_dim = heads // key_heads, max(16, triton.next_power_of_2(head_dim))
    block, most_rows, warps, stages = _tile_shape(gpu, dtype, block_dim)
    block = min(block, options.page)
    rows = min(triton.next_power_of_2(tables.members.shape[1] * group), most_rows)
    rows = max(rows, triton.next_power_of_2(group), 16)

    def kind(table: jax.Array, members: int) -> Kind:
        tiles, tokens = triton.cdiv(members, rows // group), table.shape[1] * options.page
        # Entries outnumber the groups that run at once, if rows wait for a slot.
        busy = triton.cdiv(slots, members) * tiles * key_heads
        to_fill = max(_PROGRAMS_A_MULTIPROCESSOR * gpu.multiprocessors // busy, 1)
        least = 1 if gpu.interpreted else 2 if to_fill > 1 else _MOST_TOKENS_A_PROGRAM // block
        parts = max(to_fill, tokens // (2 * _MOST_TOKENS_A_PROGRAM))
        parts = min(parts, _MOST_PARTS, triton.cdiv(tokens, least * block))
        items = len(table) * tiles * parts
        return Kind(items, members, tiles, table.shape[1], parts, least)

    prompt, own = kind(tables.prompt_pages, tables.members.shape[1]), kind(tables.own_pages, 1)
    parts = prompt.parts + own.parts
    sizes = Sizes(
        *(heads, key_heads, group, head_dim, block_dim, features, 1 + options.is_gated),
        pairs=0 if extras.turns is None else extras.turns.shape[2],
        epsilon=options.epsilon,
        offset=options.offset,
        scale=options.scale,
        softcap=options.softcap or 0.0,
        gain=(options.softcap or options.scale) * math.log2(math.e),
        window=min(options.window or 2**30, 2**30),
        precision=dot_precision(gpu, dtype),
        is_float32=dtype == jnp.float32,
        page=options.page,
        rows=rows,
        block=block,
        parts=parts,
        block_parts=triton.next_power_of_2(parts),
    )
    given = {"projected": projected, **tables._asdict(), **extras._asdict(), **pool._asdict()}

    def named(*names: str) -> dict[str, jax.Array]:
        return {f"{name}_ptr": given[name] for name in names}

    programs = (prompt.items + own.items) * key_heads
    constants = {"OWN": own, "SIZES": sizes}
    partials = Launch(
        kernel._decoding_parts_kernel,
        gpu,
        programs,
        constants | {"PROMPT": prompt},
        {},
        warps,
        stages,
    )(
        named("projected", "query_scale", "turns", *Pool._fields, *Tables._fields),
        {
            "parts_ptr": floats(slots, heads, parts, head_dim),
            "logsumexps_ptr": floats(slots, heads, parts),
        },
    )
    warps = min(max(sizes.block_parts * block_dim // 1024, 1), 8)
    results = Launch(kernel._decoding_join_kernel, gpu, slots * heads, constants, {}, warps)(
        named("projected", *Extras._fields, "own_pages", "ages") | partials,
        named(*Pool._fields)
        | {"output_ptr": jax.ShapeDtypeStruct((slots, heads * head_dim), dtype)},
    )
    return results["output_ptr"], Pool(results["keys_ptr"], results["values_ptr"])


def _tile_shape(gpu: Gpu, dtype: jnp.dtype, block_dim: int) -> tuple[int, int, int, int]:
    """Returns the tokens of a block, the most rows of queries, the warps and the stages."""
    if gpu.interpreted:
        return 16, 16, 4, 1
    if dtype == jnp.float32 or gpu.capability < 80:
        return 16, 16, 4, 1
    # A page's address is itself loaded, which takes about half of the stages.
    stages = 5 if gpu.capability in (80, 90, 100) and block_dim <= 256 else 3
    return min(64, 8192 // block_dim), max(16, min(64, 8192 // block_dim)), 4, stages
