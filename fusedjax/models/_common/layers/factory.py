"""Makes the layers that hold a model's parameters."""

import dataclasses
from typing import Any, Self

import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer

from fusedjax._base.axes import Axes
from fusedjax._base.dtypes import wide_dtype
from fusedjax.models._common.config import DecoderConfig
from fusedjax.nnx import GatedMLP, MixtureOfExperts, RMSNorm


@dataclasses.dataclass(frozen=True)
class LayerFactory:
    """Makes Flax layers that share a model's dtypes, axes and initialisation."""

    config: DecoderConfig
    dtype: np.dtype
    param_dtype: np.dtype
    axes: Axes | None
    initializer: Initializer
    rngs: nnx.Rngs

    @property
    def options(self) -> dict[str, Any]:
        """What every one of Flax's layers is given."""
        return {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": self.rngs}

    def of_layer(self, index: int) -> Self:
        return dataclasses.replace(self, config=self.config.of_layer(index))

    def linear(self, inputs: int, outputs: int, use_bias: bool = False) -> nnx.Linear:
        options: dict[str, Any] = self.options | {"kernel_init": self.initializer}
        return nnx.Linear(inputs, outputs, use_bias=use_bias, **options)

    def norm(self, features: int, **options: Any) -> Any:
        options |= self.options
        return RMSNorm(features, epsilon=self.config.rms_norm_eps, axes=self.axes, **options)

    def mlp(self) -> GatedMLP:
        return GatedMLP(
            self.config.hidden_size,
            self.config.intermediate_size,
            activation=self.config.activation,
            use_bias=self.config.mlp_bias,
            axes=self.axes,
            kernel_init=self.initializer,
            **self.options,
        )

    def experts(self) -> MixtureOfExperts:
        config = self.config
        return MixtureOfExperts(
            config.hidden_size,
            config.moe_intermediate_size,
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
            shared_features=config.shared_expert_intermediate_size,
            axes=self.axes,
            kernel_init=self.initializer,
            **self.options,
        )

    def stacks(self) -> list[Any]:
        """Returns the two arrays of a layer's `Experts`."""
        features, width = self.config.hidden_size, self.config.moe_intermediate_size
        shapes = ((self.config.num_experts, *x) for x in ((features, 2 * width), (width, features)))
        return [self.initializer(self.rngs.params(), each, self.param_dtype) for each in shapes]

    def embed(self, entries: int, features: int) -> nnx.Embed:
        # A frequent entry's gradient has thousands of terms, too many to sum in bfloat16.
        options: dict[str, Any] = self.options | {"dtype": wide_dtype(self.dtype)}
        return nnx.Embed(entries, features, embedding_init=self.initializer, **options)
