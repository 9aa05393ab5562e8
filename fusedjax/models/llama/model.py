"""The layers of a Llama, Mistral, Mixtral, Qwen2 or Qwen3."""

from typing import Any

from fusedjax.models._common.checkpoint_format import CheckpointFormat, ExpertNames
from fusedjax.models._common.decoder import Decoder
from fusedjax.models.llama.config import LlamaConfig


class _LlamaFormat(CheckpointFormat):
    def expert_names(self, model_type: str) -> ExpertNames:
        if model_type == "mixtral":
            return ExpertNames("block_sparse_moe", ("w1", "w3", "w2"))
        return super().expert_names(model_type)

    def update_saved(self, settings: dict[str, Any], config: Any, dtype: str) -> None:
        super().update_saved(settings, config, dtype)
        if settings["model_type"] == "mistral" and "layer_types" in settings:
            # transformers takes that for Ministral, which has no default for this.
            settings["head_dim"] = config.head_dim


class Llama(Decoder):
    """A decoder whose every layer has attention, with or without a window."""

    _CONFIG = LlamaConfig
    _CHECKPOINT = _LlamaFormat()
