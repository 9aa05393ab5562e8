"""Where a multimodal Qwen3.5 checkpoint keeps its decoder, its tower and their settings."""

from collections.abc import Collection
from typing import Any

from fusedjax.models._common.checkpoint_format import CheckpointFormat, ExpertNames
from fusedjax.models.qwen3_5.config import NESTED

_TIED = "tie_word_embeddings"


class Qwen35Format(CheckpointFormat):
    """transformers' multimodal class reads the outer settings, and its text class the inner."""

    def prefixes(self, model_type: str) -> dict[str, str]:
        if model_type not in NESTED:
            return super().prefixes(model_type)
        decoder = dict.fromkeys(("embed_tokens", "layers", "norm"), "model.language_model.")
        return decoder | {"visual": "model.", "lm_head": ""}

    def expert_names(self, model_type: str) -> ExpertNames:
        return ExpertNames(saves_stacks=True)

    def stacks(self, config: Any) -> dict[str, tuple[int, str]]:
        tower = {"depth": (config.vision.depth, "visual.blocks")} if config.vision else {}
        return super().stacks(config) | tower

    def correct(self, settings: dict[str, Any], short_names: Collection[str]) -> None:
        if settings["model_type"] not in NESTED:
            return
        lacks_tower = not any(name.startswith("visual.") for name in short_names)
        if lacks_tower != bool(settings.get("language_model_only")):
            settings["language_model_only"] = lacks_tower
        is_tied_inside = settings["text_config"].get(_TIED) is True
        if is_tied_inside and settings.get(_TIED) is False and "lm_head.weight" not in short_names:
            settings[_TIED] = True

    def update_saved(self, settings: dict[str, Any], config: Any, dtype: str) -> None:
        super().update_saved(settings, config, dtype)
        if settings["model_type"] not in NESTED:
            return
        text, vision = settings["text_config"], settings.get("vision_config")
        text[_TIED] = config.tie_word_embeddings
        if vision:
            vision["out_hidden_size"] = config.hidden_size
        for section in filter(None, (text, vision)):
            section["dtype"] = dtype
            section.pop("quantization_config", None)
            if "torch_dtype" in section:
                section["torch_dtype"] = dtype
