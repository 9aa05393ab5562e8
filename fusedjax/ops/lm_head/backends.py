"""What each implementation does to one chunk of rows. The loops around them are shared."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import tokens
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs.softmax import Coefficients, OptionalStatistics, Softmax

# Rows of 32 bytes keep both Triton's and XLA's matmuls on their fast paths.
_TRITON_ALIGNMENT = 16
# How many columns are tried for a rough maximum of each row.
_SAMPLED_COLUMNS = 256
_LARGEST_GUESS = 1000.0


class ScoreGradient(NamedTuple):
    """A chunk's gradient of the scaled scores: `row_scale[:, None] * matrix`.

    The matrix is in the activations' dtype. In float32 it would make the two matmuls that follow
    several times slower.
    """

    matrix: jax.Array
    row_scale: jax.Array | None = None


WriteGradient = Callable[[Coefficients], ScoreGradient]


class Backend(Protocol):
    """One implementation of the work on a chunk. `rows` is `[rows, features]`."""

    alignment: int

    @property
    def gpu(self) -> Gpu | None:
        """What Triton's kernels are built for, or `None` for XLA."""

    def bytes_per_logit(self, dtype: DTypeLike, needs: OptionalStatistics) -> int:
        """Returns the memory that `softmax_for_gradient` takes."""

    def scores(self, projection: Projection, rows: jax.Array) -> jax.Array:
        """Returns the raw scores, `[rows, columns]`."""

    def softmax(
        self, projection: Projection, rows: jax.Array, labels: jax.Array, needs: OptionalStatistics
    ) -> Softmax:
        """Reduces the logits."""

    def softmax_for_gradient(
        self, projection: Projection, rows: jax.Array, labels: jax.Array, needs: OptionalStatistics
    ) -> tuple[Softmax, WriteGradient]:
        """Reduces the logits, and keeps enough of them to write their gradient with no matmul."""

    def recompute_gradient(
        self,
        projection: Projection,
        rows: jax.Array,
        labels: jax.Array,
        coefficients: Coefficients,
        window: jax.Array,
    ) -> jax.Array:
        """Returns the gradient of a block's columns: 0 outside the range that `window` holds."""


def backend_for(gpu: Gpu | None) -> Backend:
    """Returns the Triton backend for `gpu`, or XLA's for `None`."""
    return _Xla() if gpu is None else _Triton(gpu)


class _Xla:
    alignment = 1
    gpu: Gpu | None = None

    def bytes_per_logit(self, dtype: DTypeLike, needs: OptionalStatistics) -> int:
        return wide_dtype(dtype).itemsize + jnp.dtype(dtype).itemsize

    def scores(self, projection: Projection, rows: jax.Array) -> jax.Array:
        return projection.scores(rows)

    def softmax(
        self, projection: Projection, rows: jax.Array, labels: jax.Array, needs: OptionalStatistics
    ) -> Softmax:
        return self.softmax_for_gradient(projection, rows, labels, needs)[0]

    def softmax_for_gradient(
        self, projection: Projection, rows: jax.Array, labels: jax.Array, needs: OptionalStatistics
    ) -> tuple[Softmax, WriteGradient]:
        logits, vocab = projection.transform.logits(projection.scores(rows)), projection.vocab

        def write(coefficients: Coefficients) -> ScoreGradient:
            gradient = coefficients.gradient(logits, vocab.columns(labels), projection.transform)
            return ScoreGradient(vocab.fill_padding(gradient, 0).astype(rows.dtype))

        return Softmax.of_logits(logits, labels, needs, vocab), write

    def recompute_gradient(
        self,
        projection: Projection,
        rows: jax.Array,
        labels: jax.Array,
        coefficients: Coefficients,
        window: jax.Array,
    ) -> jax.Array:
        logits = projection.transform.logits(projection.scores(rows))
        gradient = coefficients.gradient(logits, labels, projection.transform)
        columns = jnp.arange(projection.columns, dtype=window.dtype)[None]
        in_window = (columns >= window[0]) & (columns < window[1])
        return jnp.where(in_window, gradient, 0).astype(rows.dtype)


class _Triton:
    alignment = _TRITON_ALIGNMENT

    def __init__(self, gpu: Gpu) -> None:
        from fusedjax.ops.lm_head.kernel_launches import HeadKernels
        from fusedjax.ops.log_probs import kernel as logits

        self.gpu = gpu
        self._kernels = HeadKernels
        self._logits_gradient = logits.gradient

    def bytes_per_logit(self, dtype: DTypeLike, needs: OptionalStatistics) -> int:
        return jnp.dtype(dtype).itemsize * (1 if _gradient_is_exponentials(dtype, needs) else 2)

    def scores(self, projection: Projection, rows: jax.Array) -> jax.Array:
        return self._kernels(self.gpu, projection, rows).scores()

    def softmax(
        self, projection: Projection, rows: jax.Array, labels: jax.Array, needs: OptionalStatistics
    ) -> Softmax:
        return self._kernels(self.gpu, projection, rows).softmax(labels, needs)

    def softmax_for_gradient(
        self, projection: Projection, rows: jax.Array, labels: jax.Array, needs: OptionalStatistics
    ) -> tuple[Softmax, WriteGradient]:
        kernels, columns = (
            self._kernels(self.gpu, projection, rows),
            projection.vocab.columns(labels),
        )
        if _gradient_is_exponentials(rows.dtype, needs):
            guess = _rough_maximum(projection, rows)
            softmax, exponentials, shift = kernels.softmax_and_exponentials(labels, needs, guess)
            return softmax, lambda terms: _scale_exponentials(exponentials, shift, columns, terms)
        softmax, logits = kernels.softmax_and_logits(labels, needs)
        return softmax, lambda terms: ScoreGradient(
            self._logits_gradient(
                self.gpu, logits, columns, projection.transform, terms, rows.dtype
            )
        )

    def recompute_gradient(
        self,
        projection: Projection,
        rows: jax.Array,
        labels: jax.Array,
        coefficients: Coefficients,
        window: jax.Array,
    ) -> jax.Array:
        return self._kernels(self.gpu, projection, rows).gradient(labels, coefficients, window)


def _gradient_is_exponentials(dtype: DTypeLike, needs: OptionalStatistics) -> bool:
    """Whether the exponentials can stand for the gradient, so that no pass rereads the logits."""
    return dtype != jnp.float16 and needs.has_plain_gradient


def _rough_maximum(projection: Projection, rows: jax.Array) -> jax.Array:
    sample = projection.block(0, min(_SAMPLED_COLUMNS, projection.vocab.width))
    maximum = projection.transform.logits(sample.scores(rows)).max(axis=1)
    # If all those columns are banned, as by a bias of -1e9, subtracting it would erase the logits.
    return jnp.where(jnp.abs(maximum) < _LARGEST_GUESS, maximum, 0)


def _scale_exponentials(
    exponentials: jax.Array, shift: jax.Array, labels: jax.Array, coefficients: Coefficients
) -> ScoreGradient:
    """Turns `exp(logits - shift)` into the gradient by changing one entry a row."""
    # Another shard of the vocabulary may hold the label.
    linear, label = (
        coefficients.linear,
        tokens.keep(labels < exponentials.shape[1], coefficients.label),
    )
    # A z-loss can cancel the row's scale to 0, and the label's entry must survive that.
    least = jnp.abs(label) * 2.0**-24
    linear = jnp.where(jnp.abs(linear) < least, least, linear)
    row_scale = linear * jnp.exp(shift - coefficients.maximum)
    # A tiny weight's scale may underflow before its label's entry does. That row then gives 0.
    entry = jnp.where(jnp.abs(row_scale) < 2.0**-120, 0, label / row_scale)
    bits = jnp.finfo(exponentials.dtype)
    entry = jax.lax.reduce_precision(entry, bits.nexp, bits.nmant)
    # The label's entry is the largest, so let the others bear its rounding.
    row_scale = jnp.where(jnp.abs(entry) < 2.0**-100, row_scale, label / entry)
    matrix = exponentials.at[jnp.arange(labels.size), labels].set(
        entry.astype(exponentials.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
    )
    return ScoreGradient(matrix, row_scale)
