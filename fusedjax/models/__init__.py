"""Language models in Flax NNX that read and write Hugging Face checkpoints.

A model returns hidden states and never logits. Pass them to a loss, with `model.head`.
"""

from fusedjax._runtime.default_device import default_dtype
from fusedjax.models._generation.api import generate
from fusedjax.models.lora import add_lora, load_adapter, save_adapter, without_adapters
from fusedjax.models.pretrained import from_config, from_pretrained, save_pretrained
from fusedjax.models.qwen3_5.vision_preparation import prepare_vision

__all__ = [
    "add_lora",
    "default_dtype",
    "from_config",
    "from_pretrained",
    "generate",
    "load_adapter",
    "prepare_vision",
    "save_adapter",
    "save_pretrained",
    "without_adapters",
]
