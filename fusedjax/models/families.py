"""The table of families, and the model that a config asks for."""

import pkgutil
from typing import Any

import jax
from flax import nnx

from fusedjax._base.settings import Settings
from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.origin import OriginalFiles

# Each family's subclass of `Decoder`. Its config lists the values of `model_type` that it serves.
FAMILIES = (
    "fusedjax.models.llama.model:Llama",
    "fusedjax.models.gemma.model:Gemma",
    "fusedjax.models.gemma4.model:Gemma4",
    "fusedjax.models.gpt_oss.model:GptOss",
    "fusedjax.models.olmo3.model:Olmo3",
    "fusedjax.models.phi3.model:Phi3",
    "fusedjax.models.smollm3.model:SmolLM3",
    "fusedjax.models.qwen3_5.model:Qwen35",
)


def model_class(settings: Settings) -> type[Decoder]:
    classes = map(pkgutil.resolve_name, FAMILIES)
    served = {name: each for each in classes for name in each._CONFIG.MODEL_TYPES}
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in served:
        raise ValueError(
            f"The config's `model_type` must be one of {', '.join(map(repr, served))}. "
            f"Received {model_type!r}. The losses work with any model of your own."
        )
    return served[model_type]


def read_config(settings: Settings) -> DecoderConfig:
    """Reads a checkpoint's config.json, and rejects what no model implements."""
    config_class = model_class(settings)._CONFIG
    return config_class.from_settings(config_class.with_default_sizes(settings))


def build_abstract(origin: OriginalFiles, **options: Any) -> Decoder:
    """Returns a model whose parameters have only shapes and dtypes."""
    return nnx.eval_shape(lambda: model_class(origin.settings)(origin, **options, rngs=_SameKey()))


class _SameKey(nnx.Rngs):
    """For weights that are never drawn. Each traced step of a real `Rngs` reads the whole trace."""

    def __init__(self) -> None:
        self.only_key = jax.random.key(0)

    def params(self) -> jax.Array:
        return self.only_key
