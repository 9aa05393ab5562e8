"""The loop that forms a loss's gradients in the same pass as its value: three matmuls.

It serves any loss whose weight on a token is known within that token's chunk.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from fusedjax._base import derivatives, tokens, varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice
from fusedjax.ops.lm_head import backends, gradients
from fusedjax.ops.lm_head.gradients import HeadGradients, ScoreGradient, WantedGradients
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.lm_head.schedule import Chunk, Schedule, restore


class Extras(NamedTuple):
    """A loss's inputs other than the logits. Any of them may be differentiated."""

    per_token: Any  # A pytree of `[tokens, ...]` arrays, which are cut into chunks.
    shared: Any  # A pytree of arrays that each chunk sees whole.


class LossInputs(NamedTuple):
    """All the inputs that can get a gradient."""

    hidden: jax.Array  # [tokens, features]
    projection: Projection
    extras: Extras


class Outcome(NamedTuple):
    """What a loss gives for each row."""

    losses: jax.Array
    report: Any = None  # A pytree of `[rows]` arrays for metrics. They get no gradient.


class Pullback(NamedTuple):
    """A chunk's losses, and the gradients of their weighted sum."""

    outcome: Outcome
    d_extras: Extras
    bounds: jax.Array  # No entry of the scores' gradient exceeds the largest of these.
    write: Callable[[jax.Array | None], ScoreGradient]  # Takes a factor to scale the gradient by.


class ChunkInputs(NamedTuple):
    """One chunk of the `LossInputs`, with the head prepared."""

    gpu: Gpu | None  # What Triton's kernels are built for, or `None` for XLA
    hidden: jax.Array
    projection: Projection
    extras: Extras
    counted: jax.Array  # False on the rows that only fill the chunk out

    def differentiate(
        self, loss: Callable[[Any, Extras], Outcome], value: Any, weights: jax.Array, wanted: Extras
    ) -> tuple[Outcome, Any, Extras]:
        """Returns `loss(value, extras)`, and its weighted sum's gradients by each of the two."""

        def weighted_sum(value: Any, selected: Extras) -> tuple[jax.Array, Outcome]:
            outcome = loss(value, derivatives.merge(selected, self.extras, wanted))
            return (outcome.losses * weights).sum(), outcome

        both = jax.value_and_grad(weighted_sum, argnums=(0, 1), has_aux=True)
        (_, outcome), (d_value, d_extras) = both(value, derivatives.select(self.extras, wanted))
        return outcome, d_value, d_extras


class ChunkLoss(Protocol):
    """A loss for each row of a chunk. It is static, so it must be hashable."""

    @property
    def span(self) -> int:
        """Tokens come in groups of this many, and no group is split between chunks."""

    def chunk_rows(self, gpu: Gpu | None, operands: LossInputs) -> int:
        """Returns how many tokens go in a chunk."""

    def evaluate(self, chunk: ChunkInputs) -> Outcome:
        """Returns the rows' losses."""

    def pull_back(self, chunk: ChunkInputs, weights: jax.Array, wanted: Extras) -> Pullback:
        """Differentiates the weighted sum of the rows' losses, by the extras that are `wanted`."""


@dataclasses.dataclass(frozen=True)
class LoopOptions:
    """The static half of a call."""

    loss: ChunkLoss
    choice: Choice
    lockstep: varying.AxisNames = frozenset()  # Axes that the loss communicates over.


class _Found(NamedTuple):
    """What the loop leaves for the backward pass."""

    head: HeadGradients
    extras: Extras
    matrix: Any  # The scores' gradient, if `_keeps_matrix`


@functools.partial(jax.jit, static_argnums=0)
def total_loss(
    options: LoopOptions, operands: LossInputs, counted: jax.Array, weights: jax.Array
) -> tuple[jax.Array, Any]:
    """Returns the weighted sum of the counted tokens' losses, and each token's report.

    The weights of the other tokens must be 0, and so are their reports.
    """
    total, report = _total(options, *_vary(operands, counted, weights))
    return total, jax.lax.stop_gradient(report)


@functools.partial(jax.jit, static_argnums=0)
def token_losses(options: LoopOptions, operands: LossInputs, counted: jax.Array) -> Outcome:
    """Returns each token's loss. The weights then come late, so the backward pass is the loop."""
    losses, report = _per_token(options, *_vary(operands, counted))
    return Outcome(losses, jax.lax.stop_gradient(report))


def alike(operands: LossInputs, *arrays: jax.Array) -> tuple[Any, ...]:
    """As `varying.alike`, but the shards of a vocabulary keep their extras in common."""
    own, (extras, arrays) = operands.projection.vocab.vary(operands[:2], (operands.extras, arrays))
    return LossInputs(*own, extras), *arrays


def _vary(operands: LossInputs, *arrays: jax.Array) -> tuple[Any, ...]:
    # `shared` keeps its type: a loss that was traced with it would reject another.
    typed, *rest = alike(operands, *arrays)
    return typed._replace(extras=typed.extras._replace(shared=operands.extras.shared)), *rest


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(
    options: LoopOptions, operands: LossInputs, counted: jax.Array, weights: jax.Array
) -> tuple[jax.Array, Any]:
    losses, report = _losses(options, operands, counted)
    return jnp.sum(losses * weights), report


def _total_forward(options: LoopOptions, *primals: Any) -> tuple[Any, Any]:
    inputs, (wanted, _, _) = derivatives.unwrap(primals)
    operands, counted, weights = inputs
    pattern = _gradient_pattern(options, operands, wanted)
    if _must_wait(operands, wanted):
        outcome = _losses(options, operands, counted)
        found = derivatives.pack_flags(pattern)
    else:
        loop = functools.partial(_losses_and_gradients, options, wanted)
        outcome, found = options.choice.run_loop(loop, *inputs)
        found = derivatives.pack_selected(found, pattern)
    outputs = jnp.sum(outcome.losses * weights), outcome.report
    return outputs, (inputs, derivatives.pack_flags(wanted), found)


def _total_backward(options: LoopOptions, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    (operands, counted, weights), flags, found = residuals
    wanted, cotangent = derivatives.unpack_flags(flags), derivatives.instantiate(cotangents[0])
    if _must_wait(operands, wanted):
        late = Outcome(weights * cotangent)
        return *_per_token_backward(options, (operands, counted, flags), late), None
    *linear, matrix = derivatives.select(found, _gradient_pattern(options, operands, wanted))
    found = _Found._make((*jax.tree.map(lambda x: x * cotangent, linear), matrix))
    return _finish(operands, counted, wanted, found), None, None


def _gradient_pattern(options: LoopOptions, operands: LossInputs, wanted: Any) -> _Found:
    head = HeadGradients(*WantedGradients.of(*wanted[:2])[:3])
    return _Found(head, wanted.extras, _keeps_matrix(options, operands, wanted))


def _keeps_matrix(options: LoopOptions, operands: LossInputs, wanted: Any) -> bool:
    """Whether the batch is one chunk, and the weights' gradient is larger than its two factors.

    Their matmul then waits for the backward pass, and writes the gradient once, in its own dtype.
    """
    (count, features), gpu = operands.hidden.shape, options.choice.gpu
    columns = operands.projection.columns
    return (
        wanted.projection.weight
        and gpu is not None
        and operands.hidden.dtype == jnp.bfloat16
        and count <= options.loss.chunk_rows(gpu, operands)
        and count * (2 * columns + 4 * features) <= 4 * features * columns  # In bytes
    )


def _must_wait(operands: LossInputs, wanted: Any) -> bool:
    """Whether the loss forms a gradient in float16, which needs the loss scale to stay in range."""
    differentiated = jax.tree.leaves(derivatives.select(operands.extras, wanted.extras))
    return any(array.dtype == jnp.float16 for array in differentiated)


_total.defvjp(_total_forward, _total_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _per_token(options: LoopOptions, operands: LossInputs, counted: jax.Array) -> Outcome:
    return _losses(options, operands, counted)


def _per_token_forward(options: LoopOptions, *primals: Any) -> tuple[Outcome, Any]:
    (operands, counted), (wanted, _) = derivatives.unwrap(primals)
    outcome = _losses(options, operands, counted)
    return outcome, (operands, counted, derivatives.pack_flags(wanted))


def _per_token_backward(
    options: LoopOptions, residuals: Any, cotangents: Outcome
) -> tuple[Any, ...]:
    operands, counted, flags = residuals
    wanted = derivatives.unpack_flags(flags)
    loop = functools.partial(_losses_and_gradients, options, wanted)
    weights = derivatives.instantiate(cotangents.losses)
    _, found = options.choice.run_loop(loop, operands, counted, weights)
    return _finish(operands, counted, wanted, found), None


_per_token.defvjp(_per_token_forward, _per_token_backward, symbolic_zeros=True)


def _finish(operands: LossInputs, counted: jax.Array, wanted: Any, found: _Found) -> Any:
    (hidden, projection, extras), (d_head, d_extras, matrix) = operands, found
    # Put back in order only now, so that this fuses with the scaling and the cast.
    d_head = d_head._replace(hidden=restore(counted, d_head.hidden))
    d_extras = d_extras._replace(per_token=restore(counted, d_extras.per_token))
    like = derivatives.select(extras, wanted.extras)
    d_extras = jax.tree.map(lambda gradient, array: gradient.astype(array.dtype), d_extras, like)
    d_inputs = d_head.finish(hidden, projection, WantedGradients.of(*wanted[:2]), matrix)
    return LossInputs._make((*d_inputs, d_extras))


def _set_up(
    options: LoopOptions, gpu: Gpu | None, operands: LossInputs, counted: jax.Array
) -> tuple[Projection, Schedule, Callable[[Chunk], ChunkInputs]]:
    projection = operands.projection.prepared(operands.hidden.dtype, backends.alignment(gpu))
    rows = options.loss.chunk_rows(gpu, operands)

    def inputs_of(chunk: Chunk) -> ChunkInputs:
        extras = operands.extras._replace(per_token=chunk.take(operands.extras.per_token))
        return ChunkInputs(gpu, chunk.take(operands.hidden), projection, extras, chunk.counted)

    return projection, Schedule.of(counted, rows, options.lockstep, options.loss.span), inputs_of


def _losses(options: LoopOptions, operands: LossInputs, counted: jax.Array) -> Outcome:
    def loop(gpu: Gpu | None, *inputs: Any) -> Outcome:
        _, schedule, inputs_of = _set_up(options, gpu, *inputs)
        return schedule.map(lambda chunk: options.loss.evaluate(inputs_of(chunk)))

    return options.choice.run_loop(loop, operands, counted)


class _Sums(NamedTuple):
    head: HeadGradients
    unit: jax.Array | None  # With float16, what `head` is counted in.
    shared: Any


def _losses_and_gradients(
    options: LoopOptions,
    wanted: Any,
    gpu: Gpu | None,
    operands: LossInputs,
    counted: jax.Array,
    weights: jax.Array,
) -> tuple[Outcome, _Found]:
    projection, schedule, inputs_of = _set_up(options, gpu, operands, counted)
    head_wanted = WantedGradients.of(*wanted[:2])
    keeps_matrix = _keeps_matrix(options, operands, wanted)
    summed = head_wanted._replace(weight=False) if keeps_matrix else head_wanted

    def step(sums: _Sums, chunk: Chunk) -> tuple[_Sums, Any]:
        inputs = inputs_of(chunk)
        chunk_weights = tokens.keep(chunk.counted, chunk.take(weights))
        pullback = options.loss.pull_back(inputs, chunk_weights, wanted.extras)
        head, unit = _make_room(sums.head, sums.unit, pullback.bounds)
        gradient = pullback.write(None if unit is None else 1 / unit)
        d_rows = None
        if head_wanted.hidden:
            d_rows = gradient.scaled(projection.hidden_gradient(gradient.matrix))
            d_rows = d_rows if unit is None else d_rows * unit
        d_per_token, d_shared = pullback.d_extras
        sums = _Sums(
            head.add_chunk(projection, inputs.hidden, gradient),
            unit,
            jax.tree.map(jnp.add, sums.shared, d_shared),
        )
        factors = None
        if keeps_matrix:
            factors = gradient.scaled(inputs.hidden).astype(jnp.float32), gradient.matrix
        return sums, (pullback.outcome, d_rows, d_per_token, factors)

    def zeros() -> _Sums:
        head, unit = HeadGradients.zeros(projection, summed), None
        if operands.hidden.dtype == jnp.float16:
            unit = gradients.float16_unit(jnp.zeros(1, jnp.float32))
        shared = derivatives.select(operands.extras, wanted.extras).shared
        head, unit = varying.along(varying.axes_of(operands.hidden), (head, unit))
        shared = jax.tree.map(lambda each: jnp.zeros_like(each, wide_dtype(each.dtype)), shared)
        return _Sums(head, unit, shared)

    # Peeling is worth 1% on a GPU. On a CPU it would only lengthen the compilation.
    peel = head_wanted.weight and gpu is not None
    sums, (outcome, d_hidden, d_per_token, factors) = schedule.scan(step, zeros, peel=peel)
    d_head = sums.head.times(sums.unit).unaligned(projection)._replace(hidden=d_hidden)
    matrix = None
    if keeps_matrix:
        # On another platform, XLA's matrix must have the shape of the kernels'.
        extra = -projection.columns % backends.alignment(options.choice.gpu)
        d_head = d_head._replace(weight=factors[0])
        matrix = jnp.pad(factors[1], ((0, 0), (0, extra)))
    return restore(counted, outcome), _Found(d_head, Extras(d_per_token, sums.shared), matrix)


def _make_room(
    sums: HeadGradients, unit: jax.Array | None, bounds: jax.Array
) -> tuple[HeadGradients, jax.Array | None]:
    """Grows the float16 unit to fit this chunk, and counts the sums so far in the new one.

    Scaling each chunk's product instead would take a second array of the kernel's size.
    """
    if unit is None:
        return sums, None
    grown = jnp.maximum(unit, gradients.float16_unit(bounds))
    return jax.lax.cond(grown > unit, lambda x: x.times(unit / grown), lambda x: x, sums), grown
