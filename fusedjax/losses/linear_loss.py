"""A user's own function of the logits, run a chunk at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from fusedjax._core import checks, derivatives, tokens, varying
from fusedjax._core import reduction as reductions
from fusedjax._core.checks import Scalar
from fusedjax._core.implementation import Implementation, choose
from fusedjax._core.reduction import Reduction
from fusedjax._core.softmax import wide_dtype
from fusedjax._core.tokens import TokenLayout
from fusedjax.losses._chunks import one_pass
from fusedjax.losses._chunks.backends import Backend, ScoreGradient
from fusedjax.losses._chunks.one_pass import Extras, Operands, Pullback
from fusedjax.losses._chunks.schedule import chunk_rows
from fusedjax.losses._inputs import head_inputs
from fusedjax.losses.head import Head


def linear_loss(
    loss_fn: Callable[..., jax.Array],
    hidden: ArrayLike,
    head: Head | ArrayLike,
    *per_token: Any,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    chunk_size: int | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Applies your own loss to a head's logits, without ever holding them all.

    Call it under `jax.jit`. Outside it, each call traces `loss_fn` and compiles anew.

    Args:
        loss_fn: `loss_fn(logits, *per_token) -> [n]`, on a chunk of `n` counted tokens. The
            logits are `[n, vocab]`, in float32. It must treat rows independently: they come in
            any grouping, and some twice. Arrays that it closes over get their gradients, and
            are not cut into chunks, so pass anything with a token axis in `per_token`.
        hidden: Final hidden states, `[..., features]`. The matmuls run in their dtype.
        head: The output projection: a `Head`, or its `[features, vocab]` kernel.
        *per_token: Arrays, or pytrees of them, whose leading axes are those of `hidden`. They get
            gradients too.
        where: Booleans or 0/1, `[...]`. This alone says which tokens count, so pass
            `where=labels >= 0` if some labels are negative.
        reduction: `"mean"`, `"sum"` or `"none"`. A mean over no tokens is 0.
        denominator: Replaces the mean's divisor, so that micro-batches add up to the whole batch.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        implementation: What computes the logits: `"triton"`, `"xla"`, or `None` for the faster,
            which is XLA.

    Returns:
        A scalar, or `[...]` for `"none"`, in float32 unless an input is float64.

    Examples:
        >>> def brier(logits, labels):
        ...     target = jax.nn.one_hot(labels, logits.shape[-1])
        ...     return jnp.square(jax.nn.softmax(logits) - target).sum(-1)
        >>> float(linear_loss(brier, jnp.ones((3, 8)), jnp.zeros((8, 2)), jnp.array([0, 1, 1])))
        0.5
    """
    if not callable(loss_fn):
        raise TypeError(
            "The first argument must be the function `loss_fn(logits, *per_token)`. "
            f"Received {checks.describe(loss_fn)}."
        )
    layout, rows, projection = head_inputs(hidden, head)
    denominator = reductions.check(reduction, denominator)
    # With nothing to fuse into it, Triton's matmul is no faster than XLA's.
    choice = choose("xla" if implementation is None else implementation, rows.dtype)
    wide = wide_dtype(rows.dtype)
    counted = layout.flatten(tokens.mask(where, layout.shape))
    arrays = jax.tree_util.tree_map_with_path(lambda *item: _as_rows(layout, *item), per_token)
    chunk_size = checks.positive_size("chunk_size", chunk_size)
    # Room for the logits, and for one more array like them in `loss_fn`.
    size = chunk_rows(counted.size, chunk_size, 2 * wide.itemsize * projection.vocab_size)
    if size == counted.size and size != chunk_size:
        # Closing over the labels must be a shape error, since a chunk's rows are in another order.
        size = min(size + 8, chunk_size or size + 8)

    operands = Operands(rows, projection, Extras(arrays, ()))
    operands, counted = varying.alike((operands, counted))
    loss, constants = _trace(loss_fn, operands, size)
    if varying.axes_of(constants) - varying.axes_of(counted):
        operands, counted = varying.along(varying.axes_of(constants), (operands, counted))
        loss, constants = _trace(loss_fn, operands, size)
    operands = operands._replace(extras=operands.extras._replace(shared=constants))
    lockstep = _axes_summed_in_the_loop(constants, varying.axes_of(counted))
    plan = one_pass.Plan(loss, choice, lockstep)

    weights = counted.astype(wide)
    if reduction == "none" or lockstep:
        losses = one_pass.token_losses(plan, _lend_a_row(operands, counted, lockstep), counted)
        if reduction == "none":
            return layout.unflatten(losses)
        return reductions.finish(losses.sum(), weights, reduction, denominator)
    total = one_pass.total_loss(plan, operands, counted, weights)
    return reductions.finish(total, weights, reduction, denominator)


def _as_rows(layout: TokenLayout, path: Any, value: Any) -> jax.Array:
    name = f"per_token{jax.tree_util.keystr(path)}"
    array = checks.as_array(name, value)
    if array.shape[: len(layout.shape)] != layout.shape:
        raise ValueError(
            f"`{name}` must start with the token axes of `hidden`, {layout.shape}. Received shape "
            f"{array.shape}. Let `loss_fn` close over a value that all tokens share."
        )
    return layout.flatten(array)


@dataclasses.dataclass(frozen=True)
class _TracedLoss:
    """A `ChunkLoss` whose shared extras are the constants that `loss_fn` closed over."""

    jaxpr: Jaxpr
    rows: int

    def chunk_rows(self, backend: Backend, operands: Operands) -> int:
        return self.rows

    def losses(self, backend: Backend, chunk: Operands) -> jax.Array:
        return self._of_scaled(_scaled_scores(backend, chunk), chunk)

    def pull_back(
        self, backend: Backend, chunk: Operands, weights: jax.Array, wanted: Extras
    ) -> Pullback:
        def weighted_sum(scaled: jax.Array, selected: Extras) -> tuple[jax.Array, jax.Array]:
            extras = derivatives.merge(selected, chunk.extras, wanted)
            losses = self._of_scaled(scaled, chunk._replace(extras=extras))
            return (losses * weights).sum(), losses

        differentiate = jax.value_and_grad(weighted_sum, argnums=(0, 1), has_aux=True)
        (_, losses), (d_scaled, d_extras) = differentiate(
            _scaled_scores(backend, chunk), derivatives.select(chunk.extras, wanted)
        )

        def write(factor: jax.Array | None) -> ScoreGradient:
            matrix = d_scaled if factor is None else d_scaled * factor
            return ScoreGradient(matrix.astype(chunk.hidden.dtype))

        return Pullback(losses, d_extras, jnp.abs(d_scaled).max(axis=1), write)

    def _of_scaled(self, scaled: jax.Array, chunk: Operands) -> jax.Array:
        logits = chunk.projection.transform.capped(scaled[:, : chunk.projection.vocab_size])
        per_token, constants = chunk.extras
        (losses,) = jax.core.eval_jaxpr(self.jaxpr, constants, logits, *jax.tree.leaves(per_token))
        return losses


def _scaled_scores(backend: Backend, chunk: Operands) -> jax.Array:
    return chunk.projection.transform.scaled(backend.scores(chunk.projection, chunk.hidden))


def _trace(
    loss_fn: Callable[..., jax.Array], operands: Operands, size: int
) -> tuple[_TracedLoss, list[jax.Array]]:
    """Traces `loss_fn` on one chunk, and returns it apart from all that it closes over."""
    wide, axes = wide_dtype(operands.hidden.dtype), varying.axes_of(operands.hidden)

    # A new function each call, since JAX would reuse a trace, and the constants, of an old one.
    def checked(logits: jax.Array, *per_token: Any) -> jax.Array:
        losses = loss_fn(logits, *per_token)
        if getattr(losses, "shape", None) != (size,):
            raise ValueError(
                f"`loss_fn` must return one loss for each row of its logits, shape ({size},). "
                f"It returned {checks.describe(losses)}. Reduce over the vocabulary axis only."
            )
        return varying.along(axes, jnp.asarray(losses, wide))

    def chunk_of(array: jax.Array) -> Any:
        return jax.typeof(array).update(shape=(size, *array.shape[1:]))

    logits = chunk_of(operands.hidden).update(
        shape=(size, operands.projection.vocab_size), dtype=wide, weak_type=False
    )
    traced = jax.make_jaxpr(checked)(logits, *jax.tree.map(chunk_of, operands.extras.per_token))
    return _TracedLoss(traced.jaxpr, size), [jnp.asarray(constant) for constant in traced.consts]


def _axes_summed_in_the_loop(
    constants: list[jax.Array], axes: varying.AxisNames
) -> varying.AxisNames:
    """Inside `shard_map`, a replicated constant's gradient is summed over shards in each chunk."""
    floats = [each for each in constants if jnp.issubdtype(each.dtype, jnp.inexact)]
    traced = [each for each in floats if isinstance(each, jax.core.Tracer)]
    return frozenset().union(*(axes - varying.axes_of(each) for each in traced))


def _lend_a_row(operands: Operands, counted: jax.Array, axes: varying.AxisNames) -> Operands:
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
