"""Launches the head's kernels on one chunk of rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops.lm_head.kernel import (
    _head_gradient_kernel,
    _head_logits_kernel,
    _head_scores_kernel,
    _head_statistics_kernel,
)
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs import kernel_tile
from fusedjax.ops.log_probs.kernel_stored import StoredLogits
from fusedjax.ops.log_probs.normalizer import Normalizer
from fusedjax.ops.log_probs.softmax import Coefficients, OptionalStatistics, Softmax, row_maximum
from fusedjax.ops.matmul.tiling import Tiling

# How far a row's maximum may lie from its shift before exponentials, or the row scales that
# undo them, come near the ends of float32's range.
_LOWEST_GAP, _HIGHEST_GAP = -20.0, 50.0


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
        self._gpu, self._vocab = gpu, projection.vocab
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
        self._dtype = rows.dtype
        self._operands = {"hidden": rows, "weight": projection.weight, "bias_ptr": projection.bias}
        self._transform = {
            "gain_ptr": projection.transform.gain,
            "cap_ptr": projection.transform.cap,
        }

    def scores(self) -> jax.Array:
        """Returns the raw scores in float32."""
        # A float32 tile passes through shared memory on its way out, at twice the usual size.
        tiling = dataclasses.replace(self._tiling, block_columns=self._tiling.block_columns // 2)
        launch = tiling.launch(_head_scores_kernel, self._gpu, "hidden", "weight", "raw")
        return launch(self._operands, {"raw": self._matrix(jnp.float32)})["raw"]

    def softmax(self, labels: jax.Array, needs: OptionalStatistics) -> Softmax:
        """Reduces the logits, and keeps none of them."""
        return self._softmax(self._reduce(labels, self._outputs(needs, None)), labels)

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

    def softmax_and_exponentials(
        self, labels: jax.Array, needs: OptionalStatistics, guess: jax.Array
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Reduces the logits, and keeps `exp(logits - shift) * flattening`, with 0 at the label.

        Args:
            labels: `[rows]`.
            needs: The optional statistics.
            guess: A rough maximum of each row. If one is too far out, the kernel runs again.

        Returns:
            The softmax, the exponentials and each row's shift.
        """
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

    def gradient(
        self, labels: jax.Array, coefficients: Coefficients, window: jax.Array
    ) -> jax.Array:
        """Recomputes the logits, and returns their gradient in the activations' dtype."""
        launch = self._launch(_head_gradient_kernel, "gradient")
        inputs = self._operands | self._transform | {"labels_ptr": labels, "window_ptr": window}
        inputs |= kernel_tile.coefficient_inputs(coefficients)
        return launch(inputs, {"gradient": self._matrix(self._dtype)})["gradient"]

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
