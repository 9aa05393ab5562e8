"""Attention beside cuDNN, PyTorch's own and FlexAttention."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention import flex_attention as flex

import fusedjax
from benchmarks.harness.device_time import race_on_device
from benchmarks.harness.implementations import both_implementations
from benchmarks.harness.measure import Contender, jax_contender
from benchmarks.harness.pytorch import MOST_ERROR
from benchmarks.jobs import stock_flax
from benchmarks.jobs.problems import DOCUMENTS, grouped_tokens, random_starts
from benchmarks.ops import layers
from benchmarks.ops.layers import Case, Shape
from benchmarks.results.markdown import Results
from fusedjax._runtime.implementation import recording

# The queries of Llama 3.2 1B, of a model with the commonest head, and of Qwen3.5-0.8B
_NARROW, _USUAL, _WIDE = (4, 4096, 32, 64), (4, 4096, 32, 128), (4, 4096, 8, 256)
_GROUP, _SOFTCAP = 4, 50.0
# XLA launches kernels for every pair of blocks, which are then too many for the profiler.
_LONGEST_FOR_XLA = 8192
WHOLE = "whole rows"
PROBLEMS = [
    *((WHOLE, shape) for shape in (_NARROW, _USUAL, _WIDE)),
    *((WHOLE, (1, 32_768, 8, head_dim)) for head_dim in (64, 128, 256)),
    *(("documents", shape) for shape in (_NARROW, _USUAL, _WIDE)),
    *(("trees", (4, 5120, *shape[2:])) for shape in (_USUAL, _WIDE)),
    ("window", _USUAL),
    *(("softcap", shape) for shape in (_USUAL, _WIDE)),
    *(("sinks", shape) for shape in (_NARROW, _USUAL)),
]


def measure() -> Results:
    """Returns the figures of each kind of attention and shape of queries."""
    return {name(*each): race_on_device(contenders(*each)) for each in PROBLEMS}


def name(kind: str, shape: Shape) -> str:
    return f"{kind}, {' x '.join(f'{size:,}' for size in shape)}"


def defaults() -> dict[str, str]:
    """Returns which contender is our default for each shape of whole rows."""
    found = {}
    for shape in (shape for kind, shape in PROBLEMS if kind == WHOLE):
        with recording() as choices:
            arrays = 3 * [jax.ShapeDtypeStruct(shape, jnp.bfloat16)]
            jax.eval_shape(functools.partial(fusedjax.attention, axes=fusedjax.Axes()), *arrays)
        found[name(WHOLE, shape)] = choices[0].name.replace("cudnn", "cuDNN")
    return found


def contenders(kind: str, shape: Shape, has_flex: bool = True) -> list[Contender]:
    """Whole rows meet cuDNN and PyTorch's attention, and the other kinds FlexAttention."""
    batch, length, heads, head_dim = shape
    options = _options(kind, batch, length)
    # As in training, the layout is data, which XLA cannot work on as it compiles.
    layout = {each: options[each] for each in ("segment_ids", "packing") if each in options}

    def call(library: Any, query: Any, key: Any, value: Any, sinks: Any = None) -> Any:
        if callable(library):
            return library(query, key, value, *([] if sinks is None else [sinks]))
        given = options | jax.lax.optimization_barrier(layout)
        return fusedjax.attention(query, key, value, sinks=sinks, **given, implementation=library)

    keys = batch, length, heads // _GROUP, head_dim
    case = Case(
        call, lambda shape: [shape, keys, keys, (heads,)][: 3 + (kind == "sinks")], math.nan, {}
    )
    arrays = layers.make_inputs(case._replace(call=lambda _, *arrays: arrays[0]), shape)
    found, judge = both_implementations(case, *arrays)
    if length > _LONGEST_FOR_XLA:
        found = [each for each in found if each.name != "xla"]
    peers: dict[str, Any] = {}
    if kind == WHOLE:
        through_jax = functools.partial(stock_flax.attend, segment_ids=None)
        cudnn = jax_contender("cuDNN", layers.both_passes(case, through_jax), *arrays)
        found.append(judge(cudnn, 2 * MOST_ERROR))
        peers["PyTorch"] = _pytorch
    elif has_flex:
        peers["FlexAttention"] = _flex(options, batch, length)
    for peer, function in peers.items():
        run = layers.torch_passes(case, function, *arrays, torch.bfloat16)
        found.append(judge(Contender(peer, run, {}), 5 * MOST_ERROR))
    return found


def _options(kind: str, batch: int, length: int) -> dict[str, Any]:
    if kind == "documents":
        return {"segment_ids": jnp.int32(random_starts(batch, length, DOCUMENTS).cumsum(1))}
    if kind == "trees":
        tokens = grouped_tokens(batch, 8, length // 5, length // 10, vocab=1000)
        return {"packing": jax.device_put(fusedjax.pack(tokens, length=length, rows=batch))}
    if kind == "window":
        return {"window": length // 4}
    return {"softcap": _SOFTCAP} if kind == "softcap" else {}


def _pytorch(*arrays: torch.Tensor) -> torch.Tensor:
    query, key, value = (each.transpose(1, 2) for each in arrays)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


def _flex(options: dict[str, Any], batch: int, length: int) -> Callable[..., torch.Tensor]:
    """Returns compiled FlexAttention, whose block mask is already built."""
    given = options["packing"].ends if "packing" in options else options.get("segment_ids")
    table = None if given is None else torch.tensor(np.asarray(given), device="cuda")

    def is_seen(row: Any, head: Any, query: Any, key: Any) -> Any:
        if table is None:
            return (
                (key <= query) & (query - key < options["window"])
                if "window" in options
                else key <= query
            )
        if "packing" in options:
            return (key <= query) & (query <= table[row, key])
        return (key <= query) & (table[row, query] == table[row, key])

    def capped(score: torch.Tensor, *_: Any) -> torch.Tensor:
        return _SOFTCAP * torch.tanh(score / _SOFTCAP)

    mask = flex.create_block_mask(is_seen, batch, None, length, length)
    settings: dict[str, Any] = {"block_mask": mask, "enable_gqa": True}
    settings["score_mod"] = capped if "softcap" in options else None

    def attend(*arrays: torch.Tensor) -> torch.Tensor:
        query, key, value = (each.transpose(1, 2) for each in arrays[:3])
        if len(arrays) == 3:
            return flex.flex_attention(query, key, value, **settings).transpose(1, 2)
        output, logsumexp = flex.flex_attention(query, key, value, **settings, return_lse=True)
        kept = torch.sigmoid(logsumexp - arrays[3][:, None])
        return (output * kept[..., None]).to(query.dtype).transpose(1, 2)

    # Past a few versions of one function, PyTorch would stop compiling it.
    torch._dynamo.config.recompile_limit = 2 * len(PROBLEMS)
    return torch.compile(attend, dynamic=False, fullgraph=True)
