"""A head as the chunk loops see it, and its three matmuls in XLA."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base.dtypes import wide_dtype
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection:
    """Weights, bias and transform. Any columns past `vocab.width` are zeros added for alignment."""

    weight: jax.Array
    bias: jax.Array | None
    transform: Transform
    vocab_axis: int = dataclasses.field(metadata={"static": True})
    vocab: Vocabulary = dataclasses.field(metadata={"static": True})

    @property
    def columns(self) -> int:
        """The vocabulary, with its alignment."""
        return self.weight.shape[self.vocab_axis]

    def prepared(self, dtype: DTypeLike, alignment: int) -> Self:
        """Casts the weights for activations of `dtype`, and aligns the vocabulary."""
        extra = -self.columns % alignment
        weight = _pad(self.weight.astype(dtype), self.vocab_axis, extra)
        bias = None if self.bias is None else _pad(self.bias.astype(wide_dtype(dtype)), 0, extra)
        return dataclasses.replace(self, weight=weight, bias=bias)

    def block(self, start: jax.Array | int, size: int) -> Self:
        """Returns the head of `size` columns from `start`."""
        weight = jax.lax.dynamic_slice_in_dim(self.weight, start, size, self.vocab_axis)
        bias = None if self.bias is None else jax.lax.dynamic_slice_in_dim(self.bias, start, size)
        return dataclasses.replace(self, weight=weight, bias=bias, vocab=Vocabulary.of(size))

    def scores(self, rows: jax.Array) -> jax.Array:
        """Returns the raw scores, `[rows, columns]`, never rounded to the activations' dtype."""
        scores = _contract(rows, self.weight, (1, 1 - self.vocab_axis))
        return scores if self.bias is None else scores + self.bias[None]

    def hidden_gradient(self, gradient: jax.Array) -> jax.Array:
        """Pulls the scores' gradient back to the rows."""
        return _contract(gradient, self.weight, (1, self.vocab_axis))

    def weight_gradient(
        self, rows: jax.Array, gradient: jax.Array, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Pulls the scores' gradient back to the weights, in their layout."""
        left, right = (rows, gradient) if self.vocab_axis else (gradient, rows)
        return _contract(left, right, (0, 0), dtype)


def _contract(
    left: jax.Array, right: jax.Array, axes: tuple[int, int], dtype: DTypeLike | None = None
) -> jax.Array:
    dimensions = ((axes[:1], axes[1:]), ((), ()))
    return jax.lax.dot_general(
        left, right, dimensions, preferred_element_type=dtype or wide_dtype(left.dtype)
    )


def _pad(array: jax.Array, axis: int, extra: int) -> jax.Array:
    widths = [(0, extra * (each == axis)) for each in range(array.ndim)]
    return jnp.pad(array, widths) if extra else array
