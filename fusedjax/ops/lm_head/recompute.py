"""The loop for per-token outputs, whose cotangents come later: four matmuls.

The forward pass keeps a few numbers a token. The backward pass walks blocks of the vocabulary
outside and chunks of tokens inside, so that its float32 accumulator spans only one block. A short
batch needs no accumulator, and takes the whole vocabulary at once.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import derivatives, varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.lm_head import gradients
from fusedjax.ops.lm_head.backends import alignment, backend_for, bytes_per_logit
from fusedjax.ops.lm_head.gradients import HeadGradients, ScoreGradient, WantedGradients
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.lm_head.schedule import Chunk, Schedule, ceil_div, chunk_rows, restore
from fusedjax.ops.lm_head.sweep import Sweep
from fusedjax.ops.log_probs.softmax import (
    Coefficients,
    OptionalStatistics,
    Softmax,
    Statistics,
    statistics_cotangents,
)

# A block's share of the weights, and the most columns that it takes however few the features.
_BLOCK_WEIGHTS = 34 * 2**20
MOST_BLOCK_COLUMNS = 25 * 2**10
_COLUMN_MULTIPLE = 128
# Chunks this long are 2% faster, but skip masked tokens too coarsely unless there are several.
_LONG_CHUNK = 8192
# The most that a short batch may spend on its scores' gradient
_WHOLE_BYTES = 2**29


@dataclasses.dataclass(frozen=True)
class RecomputeOptions:
    """The static half of a call."""

    needs: OptionalStatistics
    choice: Choice
    chunk_size: int | None


@functools.partial(jax.jit, static_argnums=0)
def head_statistics(
    options: RecomputeOptions, hidden: jax.Array, projection: Projection, labels: jax.Array
) -> Statistics:
    """Returns the statistics of each token's logits, and 0 where the label is negative."""
    own, labels = projection.vocab.vary((hidden, projection), labels)
    return _statistics(options, *own, labels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _statistics(options: RecomputeOptions, *inputs: Any) -> Statistics:
    return _softmax(options, *inputs).statistics()


def _forward(options: RecomputeOptions, *primals: Any) -> tuple[Statistics, Any]:
    inputs, perturbed = derivatives.unwrap(primals)
    softmax, wanted = _softmax(options, *inputs), WantedGradients.of(*perturbed[:2])
    return softmax.statistics(), (inputs, softmax, derivatives.pack_flags(wanted))


def _backward(options: RecomputeOptions, residuals: Any, cotangents: Statistics) -> tuple[Any, ...]:
    (hidden, projection, labels), softmax, wanted = residuals
    cotangents = statistics_cotangents(cotangents)
    coefficients = softmax.coefficients(cotangents, projection.transform, projection.vocab.size)
    loop = functools.partial(_gradients, options, derivatives.unpack_flags(wanted))
    coefficients = coefficients.only(labels >= 0)
    return *options.choice.run_loop(loop, hidden, projection, labels, coefficients), None


_statistics.defvjp(_forward, _backward, symbolic_zeros=True)


def _softmax(options: RecomputeOptions, *inputs: Any) -> Softmax:
    def loop(gpu: Gpu | None, hidden: jax.Array, head: Projection, labels: jax.Array) -> Softmax:
        prepared = head.prepared(hidden.dtype, alignment(gpu))
        # The Triton kernel keeps no logits. XLA's get half of the usual room.
        bytes_per_row = 0 if gpu else 2 * prepared.columns * wide_dtype(hidden.dtype).itemsize

        def step(_: None, chunk: Chunk) -> tuple[None, Softmax]:
            rows, chunk_labels = chunk.take((hidden, labels))
            return None, backend_for(gpu, prepared, rows).softmax(chunk_labels, options.needs)

        size = chunk_rows(labels.size, options.chunk_size, bytes_per_row)
        schedule = Schedule.of(labels >= 0, size)
        return restore(labels >= 0, schedule.scan(step, lambda: None)[1])

    return options.choice.run_loop(loop, *inputs)


def _block_columns(columns: int, features: int) -> int:
    most = max(_COLUMN_MULTIPLE, min(MOST_BLOCK_COLUMNS, _BLOCK_WEIGHTS // features))
    equal_share = ceil_div(columns, ceil_div(columns, most))
    return min(columns, ceil_div(equal_share, _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE)


def _is_short(schedule: Schedule, prepared: Projection) -> bool:
    """Whether to do without blocks. Copying and summing them would take as long as the matmuls."""
    chunks, rows = schedule.chunks.positions.shape
    is_bfloat16 = prepared.weight.dtype == jnp.bfloat16
    return is_bfloat16 and chunks == 1 and 2 * rows * prepared.columns <= _WHOLE_BYTES


def _from_matrix(
    wanted: WantedGradients, prepared: Projection, counted: jax.Array, rows: Any, matrix: jax.Array
) -> HeadGradients:
    """Returns what `finish` takes with the gradient of all the scores of a batch's only chunk."""
    zeros = HeadGradients.zeros(prepared, wanted._replace(weight=False))
    found = zeros.add_chunk(prepared, rows, ScoreGradient(matrix)).unaligned(prepared)
    if wanted.hidden:
        found = found._replace(hidden=restore(counted, prepared.hidden_gradient(matrix)))
    return found._replace(weight=rows.astype(jnp.float32)) if wanted.weight else found


def _gradients(
    options: RecomputeOptions,
    wanted: WantedGradients,
    gpu: Gpu | None,
    hidden: jax.Array,
    projection: Projection,
    labels: jax.Array,
    coefficients: Coefficients,
) -> tuple[jax.Array | None, Projection]:
    wide, axes = wide_dtype(hidden.dtype), varying.axes_of(hidden)
    prepared = projection.prepared(hidden.dtype, alignment(gpu))
    size = _block_columns(prepared.columns, hidden.shape[1])
    bytes_per_row = 2 * size * bytes_per_logit(gpu, hidden.dtype, OptionalStatistics())
    most = _LONG_CHUNK if labels.size > 1.5 * _LONG_CHUNK else _LONG_CHUNK // 2
    schedule = Schedule.of(
        labels >= 0, chunk_rows(labels.size, options.chunk_size, bytes_per_row, most)
    )
    unit = gradients.float16_unit(coefficients.bound()) if hidden.dtype == jnp.float16 else None
    coefficients = coefficients.times(None if unit is None else 1 / unit)

    sweep, vocab = Sweep(schedule.is_active), projection.vocab
    stop = vocab.width if (limit := vocab.limit()) is None else limit

    def chunk_inputs(chunk: Chunk) -> tuple[jax.Array, jax.Array, Coefficients]:
        rows, chunk_labels, terms = chunk.take((hidden, labels, coefficients))
        return rows, vocab.columns(chunk_labels), terms.only(chunk.counted)

    inputs = sweep.split(jax.vmap(chunk_inputs)(schedule.chunks))

    if gpu is not None and _is_short(schedule, prepared):
        # With no counted token, the chunk is filled with one that may hold NaN.
        (rows, chunk_labels, terms), is_active = inputs[0], schedule.is_active[0]
        window = jnp.stack([0, jnp.where(is_active, stop, 0)], dtype=jnp.int32)
        matrix = backend_for(gpu, prepared, rows).gradient(chunk_labels, terms, window)
        rows = jnp.where(is_active, rows, 0)
        factors = _from_matrix(wanted, prepared, labels >= 0, rows, matrix)
        return factors.finish(hidden, projection, wanted, matrix if wanted.weight else None)

    def visit_block(found: HeadGradients, owned_start: jax.Array) -> tuple[HeadGradients, None]:
        # The last block overlaps the one before it, so that all have one size and one program.
        start = jnp.minimum(owned_start, prepared.columns - size)
        block = prepared.block(start, size)
        window = jnp.stack([owned_start, stop]) - start

        def visit_chunk(sums: HeadGradients, d_rows: Any, chunk: Any) -> tuple[HeadGradients, Any]:
            rows, chunk_labels, terms = chunk
            matrix = backend_for(gpu, block, rows).gradient(chunk_labels - start, terms, window)
            d_rows = d_rows + block.hidden_gradient(matrix) if wanted.hidden else None
            return sums.add_chunk(block, rows, ScoreGradient(matrix)), d_rows

        zeros = varying.along(axes, HeadGradients.zeros(block, wanted))
        sums, d_hidden = sweep.run(visit_chunk, zeros, inputs, found.hidden)
        weight, bias = found.weight, found.bias
        if wanted.weight:
            # Finished here, since the whole gradient is never held in float32.
            d_block = sums.times(unit).times(projection.transform.gain).weight.astype(weight.dtype)
            weight = jax.lax.dynamic_update_slice_in_dim(weight, d_block, start, block.vocab_axis)
        if wanted.bias:
            bias = jax.lax.dynamic_update_slice_in_dim(bias, sums.bias, start, 0)
        return HeadGradients(d_hidden, weight, bias), None

    sharding = jax.typeof(prepared.weight).sharding
    blank = HeadGradients(
        jnp.zeros((*schedule.chunks.positions.shape, hidden.shape[1]), wide),
        # Not zeroed, since the blocks cover it.
        jax.lax.empty(prepared.weight.shape, projection.weight.dtype, out_sharding=sharding),
        jnp.zeros(prepared.columns, wide),
    )
    blank = varying.along(axes, derivatives.select(blank, HeadGradients(*wanted[:3])))
    starts = jnp.arange(0, prepared.columns, size, dtype=jnp.int32)
    # In reverse, so that the zeros written for the overlap are replaced by its owner.
    found, _ = jax.lax.scan(
        visit_block, blank._replace(hidden=sweep.split(blank.hidden)), starts, reverse=True
    )
    found = found.unaligned(prepared)
    d_rows = restore(labels >= 0, schedule.flatten(sweep.join(found.hidden)))
    rest = HeadGradients(d_rows, None, found.bias).times(unit)
    d_hidden, d_projection = rest.finish(hidden, projection, wanted)
    return d_hidden, dataclasses.replace(d_projection, weight=found.weight)
