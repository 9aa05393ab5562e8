"""How a family's checkpoints name their tensors, and where they depart from their configs."""

from collections.abc import Collection
from typing import Any, NamedTuple

from flax import nnx

from fusedjax.models._common.config import DecoderConfig

ParameterPath = tuple[Any, ...]


def dotted(path: ParameterPath) -> str:
    return ".".join(map(str, path))


class Constant(nnx.Variable):
    """One of transformers' buffers. It is loaded and saved as a parameter is, and never trains."""


class ExpertNames(NamedTuple):
    """How a checkpoint names its experts. One that holds them stacked always loads too.

    Attributes:
        block: What it calls a layer's `mlp`.
        projections: An expert's gate, up and down projections.
        saves_stacks: Whether a save stacks them.
        alternates: Whether its stacks are `[experts, inputs, outputs]`, with the gate's outputs and
            those of `up` taking turns.
    """

    block: str = "mlp"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    saves_stacks: bool = False
    alternates: bool = False

    @property
    def by_stack(self) -> tuple[tuple[str, ...], ...]:
        return self.projections[:2], self.projections[2:]


class CheckpointFormat:
    """What most of transformers' language models do. A family overrides what differs.

    A tensor's short name is its own, less the modules that wrap the decoder, such as `model.`.

    Attributes:
        towers: The top modules of a multimodal checkpoint that are kept, and do not run.
    """

    towers: tuple[str, ...] = ()

    def prefixes(self, model_type: str) -> dict[str, str]:
        """Returns the model's top modules, with what precedes their short names in a save."""
        return {"embed_tokens": "model.", "layers": "model.", "norm": "model.", "lm_head": ""}

    def full_name(self, model_type: str, short_name: str) -> str:
        return self.prefixes(model_type)[short_name.split(".")[0]] + short_name

    def short_name(self, path: ParameterPath) -> str:
        name = "weight" if path[-1] in ("kernel", "embedding", "scale") else path[-1]
        return dotted((*path[:-1], name))

    def expert_names(self, model_type: str) -> ExpertNames:
        return ExpertNames()

    def stacks(self, config: Any) -> dict[str, tuple[int, str]]:
        """Returns the settings that count modules: each one's value, and its list's short name."""
        return {"num_hidden_layers": (config.num_hidden_layers, "layers")}

    def is_unused(self, config: Any, short_name: str) -> bool:
        """Returns whether transformers ignores a tensor in one of the model's own modules."""
        return False

    def correct(self, settings: dict[str, Any], short_names: Collection[str]) -> None:
        """Changes the top-level settings that the tensors of a checkpoint overrule."""

    def update_saved(self, settings: dict[str, Any], config: DecoderConfig, dtype: str) -> None:
        """Changes the config as it came, so that it means to transformers what the model does."""
        settings["architectures"] = [config.architecture]
        # transformers casts the weights to this as it loads them. Older ones read `torch_dtype`.
        settings["dtype"] = settings["torch_dtype"] = dtype
        settings["tie_word_embeddings"] = config.tie_word_embeddings
        settings.pop("quantization_config", None)
