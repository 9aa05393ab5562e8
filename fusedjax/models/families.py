"""Which classes serve each `model_type` of a config."""

from typing import Any

from fusedjax._core.settings import Settings
from fusedjax.models import llama_config, qwen3_5_config
from fusedjax.models.decoder import Decoder
from fusedjax.models.llama import Llama
from fusedjax.models.llama_config import LlamaConfig
from fusedjax.models.origin import Origin
from fusedjax.models.qwen3_5 import Qwen35

_MODELS: dict[str, type[Decoder]] = {
    **dict.fromkeys(llama_config.FAMILIES, Llama),
    **dict.fromkeys(qwen3_5_config.ARCHITECTURES, Qwen35),
}


def read_config(settings: Settings) -> LlamaConfig:
    """Reads a config.json's dictionary, and rejects what no model implements."""
    return _model_class(settings)._CONFIG.from_settings(settings)


def build(origin: Origin, **options: Any) -> Decoder:
    """Returns a model with random weights."""
    return _model_class(origin.settings)(origin, **options)


def _model_class(settings: Settings) -> type[Decoder]:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in _MODELS:
        raise ValueError(
            f"The config's `model_type` must be one of {', '.join(map(repr, _MODELS))}. "
            f"Received {model_type!r}. The losses work with any model of your own."
        )
    return _MODELS[model_type]
