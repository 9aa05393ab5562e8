"""Launches the head's kernels on one chunk of rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import tokens
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops.lm_head.gradients import ScoreGradient, WriteGradient
from fusedjax.ops.lm_head.kernel import (
    _head_gradient_kernel,
    _head_logits_kernel,
    _head_scores_kernel,
    _head_statistics_kernel,
)
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs import kernel_tile
from fusedjax.ops.log_probs.kernel import LogitsKernels
from fusedjax.ops.log_probs.kernel_stored import StoredLogits
from fusedjax.ops.log_probs.softmax import (
    Coefficients,
    Normalizer,
    OptionalStatistics,
    Softmax,
    row_maximum,
)
from fusedjax.ops.matmul.tiling import Tiling

# How far a row's maximum may lie from its shift before exponentials, or the row scales that
# undo them, come near the ends of float32's range.
_LOWEST_GAP, _HIGHEST_GAP = -20.0, 50.0
# How many columns are tried for a rough maximum of each row.
_SAMPLED_COLUMNS = 256
_LARGEST_GUESS = 1000.0


@dataclasses.dataclass(frozen=True)
class _HeadTiling(Tiling):
    vocab_size: int
    fuses_shift: bool
    packs_far: bool


class HeadKernels:
    """The kernels, for one chunk of rows.

    With `keeps_far_logits`, stored logits keep their size however improbable they are.
    """

    def __init__(
        self, gpu: Gpu, projection: Projection, rows: jax.Array, *, keeps_far_logits: bool = False
    ) -> None:
        self._gpu, self._projection, self._rows = gpu, projection, rows
        self._vocab, self._dtype = projection.vocab, rows.dtype
        is_narrow, (count, features) = rows.dtype != jnp.float32, rows.shape
        self._tiling = _HeadTiling.of(
            gpu,
            rows.dtype,
            (count, features, projection.columns),
            is_transposed=projection.vocab_axis == 0,
            vocab_size=projection.vocab.width,
            # The last bit of a bare 16-bit matmul is noise. A bias or gain can make logits huge.
            fuses_shift=is_narrow and projection.bias is None and projection.transform.gain is None,
            packs_far=is_narrow and keeps_far_logits,
        )
        self._operands = {"hidden": rows, "weight": projection.weight, "bias_ptr": projection.bias}
        self._transform = kernel_tile.as_inputs(projection.transform)

    def scores(self) -> jax.Array:
        """Returns the raw scores in float32."""
        # A float32 tile passes through shared memory on its way out, at twice the usual size.
        tiling = dataclasses.replace(self._tiling, block_columns=self._tiling.block_columns // 2)
        launch = tiling.launch(_head_scores_kernel, self._gpu, "hidden", "weight", "raw")
        return launch(self._operands, {"raw": self._matrix(jnp.float32)})["raw"]

    def softmax(self, labels: jax.Array, needs: OptionalStatistics) -> Softmax:
        """Reduces the logits, and keeps none of them."""
        return self._softmax(self._reduce(labels, self._outputs(needs, None)), labels)

    def softmax_for_gradient(
        self, labels: jax.Array, needs: OptionalStatistics
    ) -> tuple[Softmax, WriteGradient]:
        """Reduces the logits, and keeps enough of them to write their gradient with no matmul."""
        columns = self._vocab.columns(labels)
        if needs.gradient_is_exponentials(self._dtype):
            softmax, exponentials, shift = self._softmax_and_exponentials(labels, needs)
            return softmax, lambda terms: _scale_exponentials(exponentials, shift, columns, terms)
        softmax, stored = self.softmax_and_logits(labels, needs)
        kernels = LogitsKernels(self._gpu, stored, self._projection.transform)
        return softmax, lambda terms: ScoreGradient(kernels.gradient(columns, terms, self._dtype))

    def softmax_and_logits(
        self, labels: jax.Array, needs: OptionalStatistics
    ) -> tuple[Softmax, StoredLogits]:
        """Reduces the logits, and keeps them in as many bits as the activations have."""
        results = self._reduce(labels, self._outputs(needs, self._logits_matrix()))
        return self._softmax(results, labels), self._stored(results)

    def normalizer_and_logits(self) -> tuple[Normalizer, StoredLogits]:
        """The same without labels, for this shard alone. Padding is kept as `-inf`."""
        tiling = self._tiling
        plane = jax.ShapeDtypeStruct((tiling.column_tiles, tiling.rows), jnp.float32)
        results = self._launch(_head_logits_kernel, "kept")(
            self._operands | self._transform | {"limit_ptr": self._vocab.limit()},
            {"kept": self._logits_matrix(), "maximum_ptr": plane, "total_ptr": plane},
        )
        return Normalizer.of_partials(kernel_tile.read_partials(results)), self._stored(results)

    def gradient(self, labels: jax.Array, terms: Coefficients, window: jax.Array) -> jax.Array:
        """Recomputes the logits, and returns their gradient in the activations' dtype."""
        launch = self._launch(_head_gradient_kernel, "gradient")
        inputs = self._operands | self._transform | {"labels_ptr": labels, "window_ptr": window}
        inputs |= kernel_tile.as_inputs(terms)
        return launch(inputs, {"gradient": self._matrix(self._dtype)})["gradient"]

    def _softmax_and_exponentials(
        self, labels: jax.Array, needs: OptionalStatistics
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Returns the softmax, `exp(logits - shift) * flattening` with 0 at the label, and `shift`.

        That is a guess at each row's maximum. If one is too far out, the kernel runs again.
        """
        guess = _rough_maximum(self._projection, self._rows)
        outputs = self._outputs(needs, self._matrix(self._dtype))
        results = self._reduce(labels, outputs, guess, jnp.ones((), jnp.int32))
        maximum = row_maximum(
            results["maximum_ptr"], results["label_logit_ptr"], labels, self._vocab
        )
        gap = maximum - guess
        is_far = (gap < _LOWEST_GAP) | (gap > _HIGHEST_GAP)
        shift = jnp.where(is_far, maximum, guess)
        # The kernel reads the flag itself, so the usual cost is one empty launch of 3 microseconds.
        results = self._reduce(labels, outputs | results, shift, is_far.any().astype(jnp.int32))
        return self._softmax(results, labels, shift), results["kept"], shift

    def _launch(self, kernel: Any, output: str | None) -> Launch:
        return self._tiling.launch(kernel, self._gpu, "hidden", "weight", output)

    def _matrix(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._tiling.rows, self._tiling.columns), dtype)

    def _logits_matrix(self) -> jax.ShapeDtypeStruct:
        return self._matrix(jnp.float32 if self._dtype == jnp.float32 else jnp.float16)

    def _stored(self, results: dict[str, jax.Array]) -> StoredLogits:
        return StoredLogits(
            results["kept"],
            self._tiling.vocab_size,
            kernel_tile.read_partials(results).shift,
            self._tiling.block_columns,
            results.get("label_logit_ptr"),
            self._tiling.packs_far,
        )

    def _outputs(
        self, needs: OptionalStatistics, kept: jax.ShapeDtypeStruct | None
    ) -> dict[str, Any]:
        tiling = self._tiling
        label_logit = jax.ShapeDtypeStruct((tiling.rows,), jnp.float32)
        partials = kernel_tile.partial_outputs(tiling.column_tiles, tiling.rows, needs)
        return partials | {"label_logit_ptr": label_logit, "kept": kept}

    def _reduce(
        self,
        labels: jax.Array,
        outputs: dict[str, Any],
        shift: jax.Array | None = None,
        enabled: jax.Array | None = None,
    ) -> dict[str, jax.Array]:
        matrix = None if outputs["kept"] is None else "kept"
        launch = self._launch(_head_statistics_kernel, matrix)
        inputs = {"limit_ptr": self._vocab.limit(), "labels_ptr": self._vocab.columns(labels)}
        inputs |= {"shift_ptr": shift, "enabled_ptr": enabled}
        return launch(self._operands | self._transform | inputs, outputs)

    def _softmax(
        self, results: dict[str, jax.Array], labels: jax.Array, shift: jax.Array | None = None
    ) -> Softmax:
        partials = kernel_tile.read_partials(results, shift)
        label_logit = results["label_logit_ptr"]
        return Softmax.of_partials(partials, label_logit, labels, self._vocab)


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
    label = tokens.keep(labels < exponentials.shape[1], coefficients.label)
    # A z-loss can cancel the row's scale to 0, and the label's entry must survive that.
    least = jnp.abs(label) * 2.0**-24
    linear = jnp.where(jnp.abs(coefficients.linear) < least, least, coefficients.linear)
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
