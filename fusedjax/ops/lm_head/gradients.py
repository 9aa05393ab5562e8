"""From the gradient of a chunk's scores to the gradients of the hidden states and the head."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.dtypes import wide_dtype
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs.softmax import Coefficients
from fusedjax.ops.log_probs.transform import Transform, gain_gradient, refuse_cap_gradient

_LEAST_BOUND = 2.0**-60


class ScoreGradient(NamedTuple):
    """A chunk's gradient of the scaled scores: `row_scale[:, None] * matrix`.

    The matrix is in the activations' dtype. In float32 it would make the two matmuls that follow
    several times slower.
    """

    matrix: jax.Array
    row_scale: jax.Array | None = None

    def scaled(self, rows: jax.Array) -> jax.Array:
        """Applies the row scale to a matmul's other operand, or to its result."""
        return rows if self.row_scale is None else rows * self.row_scale[:, None]


WriteGradient = Callable[[Coefficients], ScoreGradient]


def float16_unit(bounds: jax.Array) -> jax.Array:
    """Returns the power of two to count a gradient in, so that it fills float16's range.

    Left as they are, a large vocabulary's probabilities times a mean's weight would flush to 0.
    """
    largest = jnp.where(jnp.isfinite(bounds), bounds, 0).max()
    _, exponent = jnp.frexp(jnp.maximum(largest, _LEAST_BOUND))
    return jnp.ldexp(jnp.ones_like(largest), exponent - 15)


class WantedGradients(NamedTuple):
    """Which gradients a loop must form."""

    hidden: bool
    weight: bool
    bias: bool
    gain: bool

    @classmethod
    def of(cls, hidden: bool, projection: Any) -> Self:
        """Reads which inputs are being differentiated."""
        refuse_cap_gradient(projection.transform.cap)
        # The gain's gradient is made from those of the hidden states and the bias.
        gain = bool(projection.transform.gain)
        bias = projection.bias is not None and (projection.bias or gain)
        return cls(hidden or gain, projection.weight, bias, gain)


class HeadGradients(NamedTuple):
    """Gradients as if the gain were 1, in float32 or wider. One that is not wanted is `None`."""

    hidden: Any
    weight: Any
    bias: Any

    @classmethod
    def zeros(cls, projection: Projection, wanted: WantedGradients) -> Self:
        """Returns the accumulators for a prepared head."""
        dtype = wide_dtype(projection.weight.dtype)
        weight = jnp.zeros(projection.weight.shape, dtype) if wanted.weight else None
        return cls(None, weight, jnp.zeros(projection.columns, dtype) if wanted.bias else None)

    def add_chunk(self, projection: Projection, rows: jax.Array, gradient: ScoreGradient) -> Self:
        """Adds a chunk's share to the head's accumulators."""
        weight, bias = self.weight, self.bias
        if weight is not None:
            scaled = gradient.scaled(rows).astype(rows.dtype)
            weight += projection.weight_gradient(scaled, gradient.matrix)
        if bias is not None:
            bias += gradient.scaled(gradient.matrix.astype(bias.dtype)).sum(axis=0)
        return self._replace(weight=weight, bias=bias)

    def times(self, factor: jax.Array | None) -> Self:
        return self if factor is None else jax.tree.map(lambda each: each * factor, self)

    def unaligned(self, projection: Projection) -> Self:
        """Drops the columns that were added for alignment."""
        size, weight, bias = projection.vocab.width, self.weight, self.bias
        if weight is not None:
            weight = jax.lax.slice_in_dim(weight, 0, size, axis=projection.vocab_axis)
        return self._replace(weight=weight, bias=None if bias is None else bias[:size])

    def finish(
        self,
        hidden: jax.Array,
        projection: Projection,
        wanted: WantedGradients,
        matrix: jax.Array | None = None,
    ) -> tuple[jax.Array | None, Projection]:
        """Applies the gain, and returns cotangents for `hidden` and `projection`.

        With the scores' gradient as `matrix`, `weight` holds just the scaled rows to multiply by.
        """
        d_gain = None
        if wanted.gain:
            d_gain = gain_gradient(hidden, self.hidden)
            if projection.bias is not None:
                d_gain += gain_gradient(projection.bias, self.bias).astype(d_gain.dtype)
        inputs = (hidden, projection.weight, projection.bias)
        found = self.times(projection.transform.gain)
        if matrix is not None:
            dtype = jnp.promote_types(matrix.dtype, projection.weight.dtype)
            product = projection.weight_gradient(found.weight.astype(matrix.dtype), matrix, dtype)
            found = found._replace(weight=product).unaligned(projection)
        d_hidden, d_weight, d_bias = (
            None if gradient is None or like is None else gradient.astype(like.dtype)
            for gradient, like in zip(found, inputs, strict=True)
        )
        changes: dict[str, Any] = {"weight": d_weight, "bias": d_bias}
        changes["transform"] = Transform(d_gain, None)
        return d_hidden, dataclasses.replace(projection, **changes)
