"""Which classes serve each `model_type` of a config."""

from typing import Any

import jax
from flax import nnx

from fusedjax._base.settings import Settings
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.origin import Origin
from fusedjax.models.llama import config as llama_config
from fusedjax.models.llama.config import FULL, LlamaConfig
from fusedjax.models.llama.model import Llama
from fusedjax.models.qwen3_5 import config as qwen3_5_config
from fusedjax.models.qwen3_5.model import Qwen35

_MODELS: dict[str, type[Decoder]] = {
    **dict.fromkeys(llama_config.FAMILIES, Llama),
    **dict.fromkeys(qwen3_5_config.ARCHITECTURES, Qwen35),
}


def read_config(settings: Settings) -> LlamaConfig:
    """Reads a config.json's dictionary, and rejects what no model implements."""
    return _model_class(settings)._CONFIG.from_settings(settings)


def build(origin: Origin, **options: Any) -> Decoder:
    """Returns a model with random weights."""
    model = _model_class(origin.settings)(origin, **options)
    for layer, kind in zip(model.layers, model.config.layer_types, strict=True):
        if kind == FULL:
            layer.self_attn.window = None
    return model


def build_abstract(origin: Origin, **options: Any) -> Decoder:
    """Returns a model whose parameters have only shapes and dtypes."""
    return nnx.eval_shape(lambda: build(origin, **options, rngs=_SameKey()))


class _SameKey(nnx.Rngs):
    """For weights that are never drawn. Each traced step of a real `Rngs` reads the whole trace."""

    def __init__(self) -> None:
        self.only_key = jax.random.key(0)

    def params(self) -> jax.Array:
        return self.only_key


def _model_class(settings: Settings) -> type[Decoder]:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in _MODELS:
        raise ValueError(
            f"The config's `model_type` must be one of {', '.join(map(repr, _MODELS))}. "
            f"Received {model_type!r}. The losses work with any model of your own."
        )
    return _MODELS[model_type]
