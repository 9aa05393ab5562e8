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
from fusedjax.losses import _reduction as reductions
from fusedjax.losses._inputs import head_inputs
from fusedjax.losses._reduction import Reduction
from fusedjax.losses._sharding import on_head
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
    needs whole rows, so a head whose vocabulary is split is gathered onto every device.

    Args:
        loss_fn: `loss_fn(logits, *per_token) -> [n]`, on a chunk of `n` counted tokens. The
            logits are `[n, vocab]`, in float32. It must treat rows independently: they come in
            any grouping, and some twice. Arrays that it closes over get their gradients, and
            are not cut into chunks, so pass anything with a token axis in `per_token`.
        hidden: Final hidden states, `[..., features]`. The matmuls run in their dtype.
        head: The output projection: a `Head`, or its `[features, vocab]` weights.
        *per_token: Arrays, or pytrees of them, whose leading axes are those of `hidden`. They get
            gradients too.
        where: Booleans or 0/1, `[...]`. This alone says which tokens count, so pass
            `where=labels >= 0` if some labels are negative.
        reduction: `"mean"`, `"sum"` or `"none"`. A mean over no tokens is 0.
        denominator: Replaces the mean's divisor, so that micro-batches add up to the whole batch.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        axes: How the arrays are split over a mesh, if their types do not say.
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
    denominator = reductions.check(reduction, denominator)
    chunk_size = checks.positive_size("chunk_size", chunk_size)
    leaves, structure = jax.tree.flatten_with_path(per_token)
    named = {f"per_token{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}

    def checked(logits: jax.Array, *chunks: jax.Array) -> Outcome:
        losses = loss_fn(logits, *jax.tree.unflatten(structure, chunks))
        return Outcome(checks.row_losses("loss_fn", losses, logits))

    def of_hidden(
        shard: Shard, hidden: jax.Array, head: Head, where: Any, denominator: Any, **given: Any
    ) -> jax.Array:
        layout, rows, projection = head_inputs(hidden, head)
        choice = choose(implementation, rows.dtype, UNFUSED_MATMUL)
        counted = layout.flatten(tokens.mask(where, layout.shape))
        arrays = tuple(_as_rows(layout, name, given[name]) for name in named)
        operands = LossInputs(rows, projection, Extras(arrays, ()))
        losses, _ = traced.run(
            checked, operands, counted, choice, chunk_size, is_summed=reduction != "none"
        )
        if reduction == "none":
            return layout.unflatten(losses)
        weights = counted.astype(losses.dtype)
        return reductions.finish(shard, losses, weights, reduction, denominator)

    arrays = {"where": where, **named}
    return on_head(
        of_hidden, axes, hidden, head, arrays, needs_whole_logits=True, denominator=denominator
    )


def _as_rows(layout: TokenLayout, name: str, value: Any) -> jax.Array:
    array = checks.as_array(name, value)
    if array.shape[: len(layout.shape)] != layout.shape:
        raise ValueError(
            f"`{name}` must start with the token axes of `hidden`, {layout.shape}. Received shape "
            f"{array.shape}. Let `loss_fn` close over a value that all tokens share."
        )
    return layout.flatten(array)
