"""A user's own function of the logits, run a chunk at a time."""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from fusedjax._base import checks, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import TokenLayout
from fusedjax._runtime.implementation import UNFUSED_MATMUL, Implementation, choose
from fusedjax.losses._reduction import Reducer, Reduction
from fusedjax.losses._sharding import HeadCall, on_head
from fusedjax.losses.head import Head
from fusedjax.ops.lm_head import traced
from fusedjax.ops.lm_head.one_pass import Extras, LossInputs, Outcome


def linear_loss(
    loss_fn: Callable[..., jax.Array],
    hidden: ArrayLike,
    head: Head | ArrayLike,
    *per_token: Any,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: Scalar | None = None,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Applies your own loss to a head's logits, without ever holding them all.

    Call it under `jax.jit`. Outside it, each call traces `loss_fn` and compiles anew. `loss_fn`
    needs whole rows, so a head whose vocabulary is split is gathered onto every device. The
    arguments that are not listed here are those of `linear_cross_entropy`.

    Args:
        loss_fn: `loss_fn(logits, *per_token) -> [n]`, on a chunk of `n` counted tokens. The
            logits are `[n, vocab]`, in float32. It must treat rows independently: they come in
            any grouping, and some twice. Arrays that it closes over get their gradients, and
            are not cut into chunks, so pass anything with a token axis in `per_token`.
        *per_token: Arrays, or pytrees of them, whose leading axes are those of `hidden`. They get
            gradients too.
        where: Booleans or 0/1, `[...]`. This alone says which tokens count, so pass
            `where=labels >= 0` if some labels are negative.
        implementation: What computes the logits: `"triton"`, `"xla"`, or `None` for the faster,
            which is XLA.

    Returns:
        A scalar, or `[...]` for `"none"`, in float32 unless an input is float64.

    Examples:
        >>> import jax.numpy as jnp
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
    reducer = Reducer(reduction, denominator).checked()
    call = HeadCall.of(hidden, head, chunk_size, implementation)
    leaves, structure = jax.tree.flatten_with_path(per_token)
    named = {f"per_token{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}

    def checked(logits: jax.Array, *chunks: jax.Array) -> Outcome:
        losses = loss_fn(logits, *jax.tree.unflatten(structure, chunks))
        return Outcome(checks.row_losses("loss_fn", losses, logits))

    def of_hidden(shard: Shard, call: HeadCall, where: Any, reducer: Reducer, **given: Any) -> Any:
        layout, rows, projection = call.inputs()
        choice = choose(implementation, rows.dtype, UNFUSED_MATMUL)
        counted = layout.flatten(tokens.mask(where, layout.shape))
        arrays = tuple(_as_rows(layout, name, given[name]) for name in named)
        operands = LossInputs(rows, projection, Extras(arrays, ()))
        losses, _ = traced.run(
            checked, operands, counted, choice, call.chunk_size, is_summed=reduction != "none"
        )
        if reduction == "none":
            return layout.unflatten(losses)
        return reducer.finish(shard, losses, counted.astype(losses.dtype))

    arrays = {"where": where, **named}
    return on_head(of_hidden, axes, call, arrays, needs_whole_logits=True, reducer=reducer)


def _as_rows(layout: TokenLayout, name: str, value: Any) -> jax.Array:
    array = checks.as_array(name, value)
    if array.shape[: len(layout.shape)] != layout.shape:
        raise ValueError(
            f"`{name}` must start with the token axes of `hidden`, {layout.shape}. Received shape "
            f"{array.shape}. Let `loss_fn` close over a value that all tokens share."
        )
    return layout.flatten(array)
