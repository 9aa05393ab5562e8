"""gpt-oss's layers: attention with sinks, and experts with biases and a clamped gate."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from fusedjax._base.dtypes import wide_dtype
from fusedjax.models._common import parameter_roles
from fusedjax.models._common.checkpoint_format import CheckpointFormat, ExpertNames
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.layers.decoder_layer import DecoderLayer
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models.gpt_oss.config import GptOssConfig
from fusedjax.nnx.experts import Experts, MixtureOfExperts

_RULES = {
    **parameter_roles.SHARED,
    **{f"experts.{name}_proj_bias": ("experts",) for name in ("gate_up", "down")},
}


class GptOssExperts(Experts):
    def __init__(self, factory: LayerFactory) -> None:
        config, dtype = factory.config, factory.param_dtype
        super().__init__(*factory.stacks())
        sizes = 2 * config.moe_intermediate_size, config.hidden_size
        biases = (nnx.Param(jnp.zeros((config.num_experts, each), dtype)) for each in sizes)
        self.gate_up_proj_bias, self.down_proj_bias = biases

    def options(self) -> dict[str, Any]:
        biases = {
            "gate_up_bias": self.gate_up_proj_bias[...],
            "down_bias": self.down_proj_bias[...],
        }
        return super().options() | biases | {"activation": "gpt_oss"}


class GptOssMixture(MixtureOfExperts):
    """Its router has a bias, and is called `router`."""

    def __init__(self, factory: LayerFactory) -> None:
        config = factory.config
        self.features, self.expert_features = config.hidden_size, config.moe_intermediate_size
        self.num_experts, self.top_k = config.num_experts, config.num_experts_per_tok
        self.normalize, self.shared_features, self.activation = True, None, "silu"
        self.dtype, self.axes, self.implementation = factory.dtype, factory.axes, None
        self.router = factory.linear(config.hidden_size, config.num_experts, use_bias=True)
        self.router.preferred_element_type = wide_dtype(factory.dtype)
        self.experts = GptOssExperts(factory)

    @property
    def gate(self) -> Any:
        return self.router


class _Factory(LayerFactory):
    def experts(self) -> MixtureOfExperts:
        return GptOssMixture(self)


class _Format(CheckpointFormat):
    def expert_names(self, model_type: str) -> ExpertNames:
        return ExpertNames(saves_stacks=True, alternates=True)


class GptOss(Decoder):
    _CONFIG = GptOssConfig
    _CHECKPOINT = _Format()
    _FACTORY = _Factory
    _SPLIT_RULES = _RULES

    def _make_layer(self, factory: LayerFactory, index: int) -> DecoderLayer:
        return DecoderLayer(factory, True, window=self.config.window_of(index), has_sinks=True)
