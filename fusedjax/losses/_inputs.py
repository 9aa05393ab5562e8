"""Turns the arguments of a public call into what the chunk loops take."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._core import checks
from fusedjax._core.checks import Scalar
from fusedjax._core.projection import Projection
from fusedjax._core.softmax import wide_dtype
from fusedjax._core.tokens import TokenLayout
from fusedjax._core.transform import Transform
from fusedjax.losses.head import as_head, check_fit

Tree = TypeVar("Tree")


def head_inputs(
    hidden: Any, head: Any, temperature: Scalar = 1.0
) -> tuple[TokenLayout, jax.Array, Projection]:
    """Returns the tokens' layout, the hidden states as rows, and the head without its padding."""
    hidden = checks.float_array("hidden", hidden)
    head = as_head(head)
    check_fit(head, hidden, 1)
    _refuse_explicit_sharding(hidden=hidden, head=head.kernel)
    temperature = checks.positive("temperature", temperature)
    layout = TokenLayout.of("hidden", hidden)
    vocab_axis = 0 if head.is_tied else 1
    # Sliced and not masked, since 0 times a NaN in the padding would reach the gradient.
    weight = jax.lax.slice_in_dim(head.kernel, 0, head.vocab_size, axis=vocab_axis)
    bias = None if head.bias is None else jnp.asarray(head.bias)[: head.vocab_size]
    rows = layout.flatten(hidden)
    if any(each is not None and each.dtype == jnp.float64 for each in (weight, bias)):
        rows = rows.astype(jnp.float64)
    if rows.shape[1] == 0:
        # One feature of zeros gives the same logits, and spares the kernels empty buffers.
        rows = jnp.pad(rows, ((0, 0), (0, 1)))
        weight = jnp.pad(weight, ((0, vocab_axis), (0, 1 - vocab_axis)))
    transform = Transform.of(head.scale, head.softcap, temperature, wide_dtype(rows.dtype))
    return layout, rows, Projection(weight, bias, transform, vocab_axis, head.vocab_size)


def with_arrays(objective: Tree, dtype: DTypeLike) -> Tree:
    """Returns an objective whose numbers are all arrays of `dtype`."""
    return jax.tree.map(lambda number: jnp.asarray(number, dtype), objective)


def _refuse_explicit_sharding(**arrays: jax.Array) -> None:
    for name, array in arrays.items():
        if any(axes is not None for axes in jax.typeof(array).sharding.spec):
            raise NotImplementedError(
                f"`{name}` must not be split over an Explicit mesh. Received {jax.typeof(array)}. "
                "Call the loss inside `jax.shard_map`, and add up the shards' losses with `psum`."
            )
