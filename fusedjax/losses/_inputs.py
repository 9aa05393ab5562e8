"""Turns the arguments of a public call into what the chunk loops take."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import checks
from fusedjax._base.axes import Names
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.tokens import TokenLayout
from fusedjax._base.varying import Tree
from fusedjax.losses.head import Head, check_fit, vocab_axis, vocabulary_of
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs.transform import Transform


def head_inputs(
    hidden: jax.Array, head: Head, temperature: Scalar = 1.0, vocab_axes: Names = ()
) -> tuple[TokenLayout, jax.Array, Projection]:
    """Returns the tokens' layout, the hidden states as rows, and the head without its padding."""
    check_fit(head, hidden)
    temperature = checks.positive("temperature", temperature)
    layout, vocab = TokenLayout.of("hidden", hidden), vocabulary_of(head, vocab_axes)
    along = vocab_axis(head)

    # Times a gradient of 0, a NaN in the padding would reach that of the hidden states.
    def real(array: jax.Array, axis: int) -> jax.Array:
        return vocab.fill_padding(jax.lax.slice_in_dim(array, 0, vocab.width, axis=axis), 0, axis)

    weight = real(head.kernel, along)
    bias = None if head.bias is None else real(jnp.asarray(head.bias), 0)
    rows = layout.flatten(hidden)
    if any(each is not None and each.dtype == jnp.float64 for each in (weight, bias)):
        rows = rows.astype(jnp.float64)
    if rows.shape[1] == 0:
        # One feature of zeros gives the same logits, and spares the kernels empty buffers.
        rows = jnp.pad(rows, ((0, 0), (0, 1)))
        weight = jnp.pad(weight, ((0, along), (0, 1 - along)))
    transform = Transform.of(head.scale, head.softcap, temperature, wide_dtype(rows.dtype))
    return layout, rows, Projection(weight, bias, transform, along, vocab)


def with_arrays(objective: Tree, dtype: DTypeLike) -> Tree:
    """Returns an objective whose numbers are all arrays of `dtype`."""
    return jax.tree.map(lambda number: jnp.asarray(number, dtype), objective)
