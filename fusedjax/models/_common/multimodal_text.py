"""The text model inside a multimodal checkpoint whose towers we keep, and do not run."""

from typing import Any

from fusedjax._base import settings as read
from fusedjax.models._common.checkpoint_format import CheckpointFormat

_TIED = "tie_word_embeddings"


def text_settings(settings: read.Settings, defaults: read.Settings) -> dict[str, Any]:
    """Returns the text model's own settings, and those that the outer class decides."""
    outer = {name: settings.get(name) for name in (_TIED, "quantization_config")}
    return {**defaults, **read.section(settings, "text_config"), **outer}


class TextFormat(CheckpointFormat):
    """`nested` is the `model_type` that wraps the decoder, which has these `modules`."""

    towers = "vision_tower", "audio_tower", "multi_modal_projector", "embed_vision", "embed_audio"

    def __init__(self, nested: str, *modules: str) -> None:
        self.nested, self.modules = nested, ("embed_tokens", "layers", "norm", *modules)

    def prefixes(self, model_type: str) -> dict[str, str]:
        prefix = "model.language_model." if model_type == self.nested else "model."
        return dict.fromkeys(self.modules, prefix) | {"lm_head": ""}

    def update_saved(self, settings: dict[str, Any], config: Any, dtype: str) -> None:
        super().update_saved(settings, config, dtype)
        if settings["model_type"] == self.nested:
            text = settings["text_config"]
            text |= {_TIED: config.tie_word_embeddings, "dtype": dtype, "torch_dtype": dtype}
            text.pop("quantization_config", None)
