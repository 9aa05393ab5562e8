"""What each implementation does to one chunk of rows. The loops around them are shared."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.lm_head.gradients import ScoreGradient, WriteGradient
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs.softmax import Coefficients, OptionalStatistics, Softmax

if TYPE_CHECKING:
    from fusedjax.ops.lm_head.kernel_launches import HeadKernels

# Rows of 32 bytes keep both Triton's and XLA's matmuls on their fast paths.
_TRITON_ALIGNMENT = 16


def backend_for(gpu: Gpu | None, projection: Projection, rows: jax.Array) -> "_Xla | HeadKernels":
    """Returns Triton's work on `[rows, features]` for `gpu`, or XLA's for `None`."""
    if gpu is None:
        return _Xla(projection, rows)
    from fusedjax.ops.lm_head.kernel_launches import HeadKernels

    return HeadKernels(gpu, projection, rows)


def alignment(gpu: Gpu | None) -> int:
    """Returns what a prepared head's columns must be a multiple of."""
    return 1 if gpu is None else _TRITON_ALIGNMENT


def bytes_per_logit(gpu: Gpu | None, dtype: DTypeLike, needs: OptionalStatistics) -> int:
    """Returns the memory that `softmax_for_gradient` takes."""
    if gpu is None:
        return wide_dtype(dtype).itemsize + jnp.dtype(dtype).itemsize
    return jnp.dtype(dtype).itemsize * (1 if needs.gradient_is_exponentials(dtype) else 2)


class _Xla(NamedTuple):
    """`HeadKernels` has the same four methods."""

    projection: Projection
    rows: jax.Array

    def scores(self) -> jax.Array:
        """Returns the raw scores, `[rows, columns]`."""
        return self.projection.scores(self.rows)

    def softmax(self, labels: jax.Array, needs: OptionalStatistics) -> Softmax:
        return self.softmax_for_gradient(labels, needs)[0]

    def softmax_for_gradient(
        self, labels: jax.Array, needs: OptionalStatistics
    ) -> tuple[Softmax, WriteGradient]:
        """Reduces the logits, and keeps enough of them to write their gradient with no matmul."""
        transform, vocab = self.projection.transform, self.projection.vocab
        logits = transform.logits(self.scores())

        def write(coefficients: Coefficients) -> ScoreGradient:
            gradient = coefficients.gradient(logits, vocab.columns(labels), transform)
            return ScoreGradient(vocab.fill_padding(gradient, 0).astype(self.rows.dtype))

        return Softmax.of_logits(logits, labels, needs, vocab), write

    def gradient(self, labels: jax.Array, terms: Coefficients, window: jax.Array) -> jax.Array:
        """Recomputes the logits, and returns their gradient: 0 outside the range in `window`."""
        transform = self.projection.transform
        gradient = terms.gradient(transform.logits(self.scores()), labels, transform)
        columns = jnp.arange(self.projection.columns, dtype=window.dtype)[None]
        in_window = (columns >= window[0]) & (columns < window[1])
        return jnp.where(in_window, gradient, 0).astype(self.rows.dtype)
