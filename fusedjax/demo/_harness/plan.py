"""What to train and for how long, sized for the device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from fusedjax import Axes, models
from fusedjax._runtime.default_device import default_dtype
from fusedjax.demo import mesh
from fusedjax.demo._harness.errors import DemoError
from fusedjax.models._common.decoder import Decoder

# The values of --architecture, and what the report calls each.
ARCHITECTURES = {"llama": "Llama", "qwen3.5": "Qwen3.5", "mixtral": "Mixtral"}


@dataclasses.dataclass(frozen=True)
class Plan:
    """One training run. `make_model` gives the same weights on every call."""

    name: str
    make_model: Callable[[], Decoder]
    steps: int
    rows: int
    length: int
    learning_rate: float


def describe_steps(steps: int, size: str) -> str:
    return f"{steps:,} of {size}, in {default_dtype()} on {mesh.describe()}"


def model_config(
    architecture: str, vocab_size: int, hidden_size: int, layers: int, heads: int
) -> dict[str, Any]:
    """Returns the config of a small model. In a Qwen3.5, the two kinds of layer take turns."""
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "tie_word_embeddings": True,
        # From smaller weights training is chaotic, and rounding alone drives two runs apart.
        "initializer_range": hidden_size**-0.5,
    }
    if architecture == "llama":
        return config
    if architecture == "mixtral":
        sizes = {"intermediate_size": 3 * hidden_size // 2, "num_key_value_heads": heads}
        return config | sizes | {"model_type": "mixtral", "num_local_experts": 4}
    return config | {
        "model_type": "qwen3_5_text",
        "full_attention_interval": 2,
        **dict.fromkeys(
            ("num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"), heads
        ),
        **dict.fromkeys(
            ("head_dim", "linear_key_head_dim", "linear_value_head_dim"), hidden_size // heads
        ),
    }


def from_scratch(architecture: str, axes: Axes | None = None) -> Plan:
    if _on_cpu():
        config = model_config(architecture, vocab_size=8192, hidden_size=64, layers=2, heads=2)
        plan = functools.partial(Plan, steps=50, rows=64, length=64, learning_rate=1e-2)
    else:
        config = model_config(architecture, vocab_size=49_152, hidden_size=512, layers=4, heads=8)
        plan = functools.partial(Plan, steps=200, rows=32, length=512, learning_rate=5e-4)
    mesh.check_model(config)
    name = f"a new {ARCHITECTURES[architecture]}"
    return plan(name, lambda: models.from_config(config, rngs=nnx.Rngs(0), axes=axes))


def fine_tuning(checkpoint: str, axes: Axes | None = None) -> Plan:
    steps, rows, length = (10, 2, 128) if _on_cpu() else (30, 16, 512)

    def load() -> Decoder:
        try:
            return models.from_pretrained(checkpoint, remat=not _on_cpu(), axes=axes)
        except (ImportError, OSError, ValueError) as error:
            raise DemoError(str(error)) from error

    return Plan(checkpoint, load, steps, rows, length, learning_rate=1e-4)


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
