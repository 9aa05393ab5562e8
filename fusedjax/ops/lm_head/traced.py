"""A loss that is any function of a chunk's logits, which JAX differentiates."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from fusedjax._base import varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.lm_head import one_pass
from fusedjax.ops.lm_head.backends import backend_for
from fusedjax.ops.lm_head.gradients import ScoreGradient
from fusedjax.ops.lm_head.one_pass import ChunkInputs, Extras, LossInputs, Outcome, Pullback
from fusedjax.ops.lm_head.schedule import chunk_rows

OfLogits = Callable[[jax.Array, Extras], Outcome]


def run(
    function: Callable[..., Outcome],
    operands: LossInputs,
    counted: jax.Array,
    choice: Choice,
    chunk_size: int | None,
    *,
    is_summed: bool,
) -> tuple[jax.Array, Any]:
    """Applies `function(logits, *per_token)` to each chunk. It may close over arrays.

    Returns:
        The tokens' losses or their sum, and the tokens' reports.
    """
    wide, vocab = wide_dtype(operands.hidden.dtype), operands.projection.vocab
    # Room for the logits, and for one more array like them in the function.
    size = chunk_rows(counted.size, chunk_size, 2 * wide.itemsize * vocab.width)
    if size == counted.size and size != chunk_size:
        # Closing over the labels must be a shape error, since a chunk's rows are in another order.
        size = min(size + 8, chunk_size or size + 8)

    operands, counted = one_pass.alike(operands, counted)
    loss, constants = _trace(function, operands, size)
    if more := varying.axes_of(constants) - varying.axes_of(operands.hidden):
        operands, counted = varying.along(more, (operands, counted))
        loss, constants = _trace(function, operands, size)
    operands = operands._replace(extras=operands.extras._replace(shared=constants))
    lockstep = _axes_summed_in_the_loop(constants, varying.axes_of(counted))
    options = one_pass.LoopOptions(loss, choice, lockstep)

    if is_summed and not lockstep:
        return one_pass.total_loss(options, operands, counted, counted.astype(wide))
    operands = _lend_a_row(operands, counted, lockstep)
    losses, report = one_pass.token_losses(options, operands, counted)
    return losses.sum() if is_summed else losses, report


def evaluate(function: OfLogits, chunk: ChunkInputs) -> Outcome:
    return function(_logits(_scaled_scores(chunk), chunk), chunk.extras)


def pull_back(
    function: OfLogits, chunk: ChunkInputs, weights: jax.Array, wanted: Extras
) -> Pullback:
    """Differentiates the weighted sum of the losses that `function(logits, extras)` gives."""

    def loss(scaled: jax.Array, extras: Extras) -> Outcome:
        return function(_logits(scaled, chunk), extras)

    outcome, d_scaled, d_extras = chunk.differentiate(loss, _scaled_scores(chunk), weights, wanted)

    def write(factor: jax.Array | None) -> ScoreGradient:
        matrix = d_scaled if factor is None else d_scaled * factor
        return ScoreGradient(matrix.astype(chunk.hidden.dtype))

    return Pullback(outcome, d_extras, jnp.abs(d_scaled).max(axis=1), write)


def _scaled_scores(chunk: ChunkInputs) -> jax.Array:
    scores = backend_for(chunk.gpu, chunk.projection, chunk.hidden).scores()
    return chunk.projection.transform.scaled(scores)


def _logits(scaled: jax.Array, chunk: ChunkInputs) -> jax.Array:
    vocab = chunk.projection.vocab
    return vocab.fill_padding(chunk.projection.transform.capped(scaled[:, : vocab.width]), -jnp.inf)


@dataclasses.dataclass(frozen=True)
class _TracedLoss:
    """A `ChunkLoss` whose shared extras are the constants that the function closed over."""

    jaxpr: Jaxpr
    outcome_structure: Any
    rows: int
    span: int = 1

    def chunk_rows(self, gpu: Gpu | None, operands: LossInputs) -> int:
        return self.rows

    def evaluate(self, chunk: ChunkInputs) -> Outcome:
        return evaluate(self._of_logits, chunk)

    def pull_back(self, chunk: ChunkInputs, weights: jax.Array, wanted: Extras) -> Pullback:
        return pull_back(self._of_logits, chunk, weights, wanted)

    def _of_logits(self, logits: jax.Array, extras: Extras) -> Outcome:
        arguments = jax.tree.leaves(extras.per_token)
        outputs = jax.core.eval_jaxpr(self.jaxpr, extras.shared, logits, *arguments)
        return jax.tree.unflatten(self.outcome_structure, outputs)


def _trace(
    function: Callable[..., Outcome], operands: LossInputs, size: int
) -> tuple[_TracedLoss, list[jax.Array]]:
    """Traces `function` on one chunk, and returns it apart from all that it closes over."""
    wide, vocab = wide_dtype(operands.hidden.dtype), operands.projection.vocab
    axes = varying.axes_of(operands.hidden) - set(vocab.axes)

    # A new function each call, since JAX would reuse a trace, and the constants, of an old one.
    def fresh(logits: jax.Array, *per_token: Any) -> Outcome:
        return varying.along(axes, function(logits, *per_token))

    def chunk_of(array: jax.Array) -> Any:
        return jax.typeof(array).update(shape=(size, *array.shape[1:]))

    rows = jax.typeof(operands.hidden)
    logits = rows.update(shape=(size, vocab.width), dtype=wide, weak_type=False)
    per_token = jax.tree.map(chunk_of, operands.extras.per_token)
    traced, shapes = jax.make_jaxpr(fresh, return_shape=True)(logits, *per_token)
    loss = _TracedLoss(traced.jaxpr, jax.tree.structure(shapes), size)
    return loss, [jnp.asarray(constant) for constant in traced.consts]


def _axes_summed_in_the_loop(
    constants: list[jax.Array], axes: varying.AxisNames
) -> varying.AxisNames:
    """Inside `shard_map`, a replicated constant's gradient is summed over shards in each chunk."""
    floats = [each for each in constants if jnp.issubdtype(each.dtype, jnp.inexact)]
    traced = [each for each in floats if isinstance(each, jax.core.Tracer)]
    return frozenset().union(*(axes - varying.axes_of(each) for each in traced))


def _lend_a_row(operands: LossInputs, counted: jax.Array, axes: varying.AxisNames) -> LossInputs:
    """Gives a shard with no counted token another's, to fill the chunks that it cannot skip."""
    if not axes:
        return operands
    has_any = counted.any()
    lender = jnp.argmax(jax.lax.all_gather(has_any, varying.in_order(axes)))

    def fill(array: jax.Array) -> jax.Array:
        own = jax.lax.stop_gradient(array[jnp.argmax(counted)])
        lent = jax.lax.all_gather(own, varying.in_order(axes))[lender]
        return array.at[0].set(jnp.where(has_any, array[0], lent))

    per_token = jax.tree.map(fill, operands.extras.per_token)
    extras = operands.extras._replace(per_token=per_token)
    return operands._replace(hidden=fill(operands.hidden), extras=extras)
