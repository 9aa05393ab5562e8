"""What a model's layers are made from, and what each is told of the tokens."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer

from fusedjax._base.axes import Axes
from fusedjax.models.llama.config import LlamaConfig
from fusedjax.nnx import GatedMLP, RMSNorm


@dataclasses.dataclass(frozen=True)
class Parts:
    """Makes Flax layers that share a model's dtypes, axes and initialisation."""

    config: LlamaConfig
    dtype: np.dtype
    param_dtype: np.dtype
    axes: Axes | None
    initializer: Initializer
    rngs: nnx.Rngs

    @property
    def options(self) -> dict[str, Any]:
        """What every one of Flax's layers is given."""
        return {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": self.rngs}

    def linear(self, in_features: int, out_features: int, use_bias: bool) -> nnx.Linear:
        return nnx.Linear(
            in_features,
            out_features,
            use_bias=use_bias,
            kernel_init=self.initializer,
            **self.options,
        )

    def norm(self, features: int) -> RMSNorm:
        return RMSNorm(
            features,
            epsilon=self.config.rms_norm_eps,
            axes=self.axes,
            **self.options,
        )

    def mlp(self) -> GatedMLP:
        return GatedMLP(
            self.config.hidden_size,
            self.config.intermediate_size,
            use_bias=self.config.mlp_bias,
            axes=self.axes,
            kernel_init=self.initializer,
            **self.options,
        )

    def embed(self) -> nnx.Embed:
        return nnx.Embed(
            self.config.vocab_size,
            self.config.hidden_size,
            embedding_init=self.initializer,
            # A frequent token's gradient has thousands of terms, too many to sum in bfloat16.
            dtype=jnp.promote_types(self.dtype, jnp.float32),
            param_dtype=self.param_dtype,
            rngs=self.rngs,
        )


class Layout(NamedTuple):
    """Where the tokens lie: `starts` is for packed rows, and `slots` for a cache.

    `positions` is `[batch, length]`, with a last axis of 3 if they are multimodal.
    """

    positions: jax.Array
    segment_ids: jax.Array | None = None
    starts: jax.Array | None = None
    slots: jax.Array | None = None
