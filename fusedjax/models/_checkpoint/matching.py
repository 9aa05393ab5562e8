"""Matches a checkpoint's tensors with its config, before a model is built from either."""

import dataclasses
import json
import re
from collections.abc import Callable, Container, Iterable

import numpy as np

from fusedjax.models._checkpoint import bitsandbytes, experts, mxfp4
from fusedjax.models._checkpoint.reading import StoredTensor
from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.origin import CarriedTensor, OriginalFiles

# By short name: a tensor's own, less the modules that wrapped the model when it was saved.
Tensors = dict[str, StoredTensor]

_WRAPPERS = re.compile(r"^((model|language_model|module|_orig_mod)\.)*")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
FLOAT_FORMATS = ("F16", "BF16", "F32", "F64")
_NUMPY_FORMAT = re.compile(r"B?F16|F32|F64|BOOL|[IU]\d+")
_COMPARED_ROWS = 4096
_MISMATCH = "Check that the config and the weights come from the same model."


def match(
    family: type[Decoder], origin: OriginalFiles, stored: dict[str, StoredTensor]
) -> tuple[OriginalFiles, Tensors]:
    """Returns the origin of the model that the tensors make, and those that are its parameters."""
    settings, checkpoint = family._CONFIG.with_default_sizes(origin.settings), family._CHECKPOINT
    stored = mxfp4.gathered(bitsandbytes.gathered(stored))
    own, others = _own_and_others(stored, checkpoint.prefixes(settings["model_type"]))
    checkpoint.correct(settings, own)
    config = family._CONFIG.from_settings(settings)
    others += [own.pop(name) for name in [*own] if checkpoint.is_unused(config, name)]
    _check_formats(own, others)
    own = experts.stacked(own, checkpoint.expert_names(settings["model_type"]))
    _check_sizes(config, checkpoint.stacks(config), own)
    if config.tie_word_embeddings and not _tie(own):
        settings["tie_word_embeddings"] = False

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


def shortened(name: str) -> str:
    return _WRAPPERS.sub("", name)


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if names[most:] else "")


def _own_and_others(
    stored: dict[str, StoredTensor], modules: Container[str]
) -> tuple[Tensors, list[StoredTensor]]:
    """A stray tensor inside one of the model's modules counts as its own, and so is refused."""
    own: Tensors = {}
    others = []
    for name, tensor in sorted(stored.items()):
        short = shortened(name)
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
    wrong = [each for each in own.values() if each.format not in FLOAT_FORMATS]
    wrong += [each for each in others if not _NUMPY_FORMAT.fullmatch(each.format)]
    if wrong:
        raise ValueError(
            "The checkpoint's weights must be floats of 16 bits or more, or bitsandbytes' NF4. "
            f"Quantised: {listed(f'{each.name} is {each.format}' for each in wrong)}. Load the "
            "checkpoint that this one was made from."
        )


def _check_sizes(config: DecoderConfig, stacks: dict[str, tuple[int, str]], own: Tensors) -> None:
    """Refuses a config that asks for more than the tensors hold, as building it may take long."""
    longest = max((size for each in own.values() for size in each.shape), default=0)
    widths = ("vocab_size", "hidden_size", *config.mlp_widths, "num_attention_heads", "head_dim")
    bounds = {name: (size, _count(own, f"{stack}.")) for name, (size, stack) in stacks.items()}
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
