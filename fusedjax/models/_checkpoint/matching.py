"""Matches a checkpoint's tensors with its config, before a model is built from either."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedjax.models import families
from fusedjax.models._checkpoint.reading import StoredTensor
from fusedjax.models._common.origin import CarriedTensor, Origin
from fusedjax.models.llama.config import LlamaConfig

# By short name: a tensor's own, less the modules that wrapped the model when it was saved.
Tensors = dict[str, StoredTensor]

_WRAPPERS = re.compile(r"^((model|language_model|module|_orig_mod)\.)*")
_MODULES = ("embed_tokens", "layers", "norm", "lm_head")
_EMBEDDING, _HEAD, _TIED = "embed_tokens.weight", "lm_head.weight", "tie_word_embeddings"
_FLOAT_FORMATS = ("F16", "BF16", "F32", "F64")
_NUMPY_FORMAT = re.compile(r"B?F16|F32|F64|BOOL|[IU]\d+")
_COMPARED_ROWS = 4096
_MISMATCH = "Check that the config and the weights come from the same model."


def _sizes(vocabulary: int, intermediate: int, heads: int = 32) -> dict[str, int]:
    shared = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": heads}
    return shared | {"vocab_size": vocabulary, "intermediate_size": intermediate}


# What transformers assumes for an absent size. Only a checkpoint has tensors to check these by.
_DEFAULT_SIZES = {
    "llama": _sizes(32_000, 11_008),
    "mistral": _sizes(32_000, 14_336),
    "qwen2": _sizes(151_936, 22_016),
    "qwen3": _sizes(151_936, 22_016),
    "qwen3_5_text": _sizes(248_320, 12_288, heads=16),
}
_DEFAULT_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}


def with_default_sizes(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's config, with the sizes that it leaves to transformers."""
    if settings.get("model_type") != "qwen3_5":
        return _DEFAULT_SIZES.get(str(settings.get("model_type")), {}) | settings
    defaults = {"text_config": _DEFAULT_SIZES["qwen3_5_text"], "vision_config": _DEFAULT_TOWER}
    sections = {name: settings.get(name) or {} for name in defaults}
    return settings | {
        name: defaults[name] | each for name, each in sections.items() if isinstance(each, dict)
    }


def match(origin: Origin, stored: dict[str, StoredTensor]) -> tuple[Origin, Tensors]:
    """Returns the origin of the model that the tensors make, and those that are its parameters."""
    settings = with_default_sizes(origin.settings)
    is_multimodal = settings["model_type"] == "qwen3_5"
    own, others = _own_and_others(stored, (*_MODULES, "visual") if is_multimodal else _MODULES)
    if is_multimodal:
        lacks_tower = not any(name.startswith("visual.") for name in own)
        if lacks_tower != bool(settings.get("language_model_only")):
            settings["language_model_only"] = lacks_tower
    config = families.read_config(settings)
    _check_formats(own, others)
    _check_sizes(config, own)

    # transformers' text class ties a multimodal checkpoint by the inner flag alone.
    is_tied_inside = is_multimodal and settings["text_config"].get(_TIED) is True
    may_be_tied = config.tie_word_embeddings or (is_tied_inside and _HEAD not in own)
    if may_be_tied and _tie(own) != config.tie_word_embeddings:
        settings[_TIED] = not config.tie_word_embeddings

    given = origin.settings
    corrections = {name: value for name, value in settings.items() if given.get(name) != value}
    return dataclasses.replace(
        origin,
        corrections_json=json.dumps(corrections, sort_keys=True),
        carried=tuple(CarriedTensor.of(each.name, each.read()) for each in others),
    ), own


def check_shapes(
    tensors: Tensors, shapes: dict[str, tuple[int, ...]], full_name: Callable[[str], str]
) -> None:
    """Checks that there is one tensor of each of these shapes, and no other."""
    faults = {
        "Missing": [full_name(name) for name in shapes if name not in tensors],
        "Unexpected": [tensor.name for name, tensor in tensors.items() if name not in shapes],
        "Wrong shape": [
            f"{tensor.name} is {tensor.shape}, not {shapes[name]}"
            for name, tensor in tensors.items()
            if tensor.shape != shapes.get(name, tensor.shape)
        ],
    }
    if found := [f"{kind}: {listed(names)}." for kind, names in faults.items() if names]:
        raise ValueError(
            "The checkpoint's tensors must be those that its config describes. "
            f"{' '.join(found)} {_MISMATCH}"
        )


def listed(names: Iterable[str], most: int = 8) -> str:
    """Returns the first few names, for a message."""
    names = list(names)
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if names[most:] else "")


def _own_and_others(
    stored: dict[str, StoredTensor], modules: tuple[str, ...]
) -> tuple[Tensors, list[StoredTensor]]:
    """A stray tensor inside one of the model's modules counts as its own, and so is refused."""
    own: Tensors = {}
    others = []
    for name, tensor in sorted(stored.items()):
        short = _WRAPPERS.sub("", name)
        # Old checkpoints store RoPE's frequencies, which are not weights: the config gives them.
        if short.split(".")[0] not in modules or short.endswith("rotary_emb.inv_freq"):
            others.append(tensor)
        elif own.setdefault(short, tensor) is not tensor:
            raise ValueError(
                f"A parameter must be stored once. Received both `{own[short].name}` and `{name}`. "
                "Check that all the shards come from the same save."
            )
    return own, others


def _check_formats(own: Tensors, others: list[StoredTensor]) -> None:
    wrong = [each for each in own.values() if each.format not in _FLOAT_FORMATS]
    wrong += [each for each in others if not _NUMPY_FORMAT.fullmatch(each.format)]
    if wrong:
        raise ValueError(
            "The checkpoint's weights must be floats of 16 bits or more. Quantised: "
            f"{listed(f'{each.name} is {each.format}' for each in wrong)}. Load the checkpoint "
            "that this one was made from."
        )


def _check_sizes(config: LlamaConfig, own: Tensors) -> None:
    """Refuses a config that asks for more than the tensors hold, as building it may take long."""
    longest = max((size for each in own.values() for size in each.shape), default=0)
    widths = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim")
    bounds = {"num_hidden_layers": (config.num_hidden_layers, _count(own, "layers."))}
    if (vision := getattr(config, "vision", None)) is not None:
        bounds["depth"] = vision.depth, _count(own, "visual.blocks.")
    bounds |= {name: (getattr(config, name), longest) for name in widths}
    for name, (size, most) in bounds.items():
        if size > most and (name not in widths or _EMBEDDING in own or _HEAD in own):
            raise ValueError(
                f"The config's `{name}` must be what the checkpoint's tensors hold, which is at "
                f"most {most}. Received {size}. {_MISMATCH}"
            )


def _count(tensors: Tensors, prefix: str) -> int:
    names = (name.removeprefix(prefix) for name in tensors if name.startswith(prefix))
    return len({name.split(".")[0] for name in names})


def _tie(own: Tensors) -> bool:
    """Leaves one table, unless there are two that differ. transformers then keeps both too."""
    if _HEAD in own:
        # `safetensors.torch.save_model` keeps a tied table under the head's name alone.
        if not _are_equal(own.setdefault(_EMBEDDING, own[_HEAD]), own[_HEAD]):
            return False
        del own[_HEAD]
    return True


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Compares two tables, without holding either."""
    if first is second or first.shape != second.shape or not first.shape:
        return first is second
    rows = first.shape[0]
    starts = range(0, rows, _COMPARED_ROWS)
    parts = ((slice(start, min(start + _COMPARED_ROWS, rows)),) for start in starts)
    return all(np.array_equal(first.read(part), second.read(part)) for part in parts)
