"""The models' attention kernels, beside the blockwise fallback and cuDNN."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness.device_time import race_on_device
from benchmarks.harness.implementations import both_implementations
from benchmarks.harness.measure import Contender, jax_contender
from benchmarks.harness.pytorch import MOST_PEER_ERROR
from benchmarks.jobs import stock_flax
from benchmarks.jobs.problems import DOCUMENTS, random_starts
from benchmarks.ops import layers
from benchmarks.ops.layers import Case, Shape
from benchmarks.results.markdown import Results
from fusedjax._base.sequences import sequence_starts
from fusedjax.ops.attention.api import causal_attention, choose_attention

# The queries of Llama 3.2 1B, of a model with the commonest head, and of Qwen3.5-0.8B
_SHAPES = ((8, 2048, 32, 64), (4, 4096, 32, 128), (4, 4096, 8, 256))
_GROUP = 4


def measure() -> Results:
    """Returns the figures of each shape, for packed and whole rows."""
    return {
        f"{' x '.join(f'{size:,}' for size in shape)}, {kind}": race_on_device(
            contenders(shape, documents)
        )
        for shape in _SHAPES
        for kind, documents in (("packed", DOCUMENTS), ("whole", 1))
    }


def contenders(shape: Shape, documents: int) -> list[Contender]:
    """Each row is cut at random into that many documents."""
    batch, length, heads, head_dim = shape
    segment_ids = jnp.asarray(random_starts(batch, length, documents).cumsum(1), jnp.int32)
    starts = sequence_starts(segment_ids)

    def call(library: Any, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        if library == "cuDNN":
            return stock_flax.attend(query, key, value, segment_ids if documents > 1 else None)
        choice = choose_attention(library, None, query, is_masked=True)
        return causal_attention(query, key, value, choice, starts=starts)

    keys = batch, length, heads // _GROUP, head_dim
    case = Case(call, lambda shape: [shape, keys, keys], math.nan, {})
    arrays = layers.make_inputs(case._replace(call=lambda _, *arrays: arrays[0]), shape)
    found, judge = both_implementations(case, *arrays)
    peer = jax_contender("cuDNN", layers.both_passes(case, "cuDNN"), *arrays)
    return [*found, judge(peer, MOST_PEER_ERROR)]
