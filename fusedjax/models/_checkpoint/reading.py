"""Reads a Hugging Face checkpoint folder."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from fusedjax.models._checkpoint import companions, pytorch_files
from fusedjax.models._checkpoint.extras import require
from fusedjax.models._checkpoint.staging import list_files
from fusedjax.models._common.origin import CarriedTensor, OriginalFiles

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PYTORCH_WEIGHTS = "pytorch_model.bin"
PYTORCH_INDEX = "pytorch_model.bin.index.json"
ANY_WEIGHTS = WEIGHTS, INDEX, PYTORCH_WEIGHTS, PYTORCH_INDEX
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"  # The first wins.
# Files and tensors that are another copy of the model or a trainer's state, and so go stale.
_STALE_FILE = re.compile(r"\.|model-\d+-of-|adapter_model|optim|scheduler|rng_state")
_STALE_TENSOR = re.compile(
    r"((\w*model|module|_orig_mod)\.)*(embed_tokens|layers|norm|lm_head|visual)\."
)
# Closing a file frees the pages that were read, but opening it parses its whole header again. With
# several tensors for each expert, one file may have tens of thousands.
_MOST_TO_REOPEN = 2000


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. `format` is safetensors' name for its dtype."""

    file: Path
    name: str
    shape: tuple[int, ...]
    format: str
    mapped: np.ndarray | None = dataclasses.field(default=None, compare=False)  # For a .bin file.
    opened: Any = dataclasses.field(default=None, compare=False)  # For a file of many tensors.

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        """Returns the tensor, or a part of it without reading the rest."""
        if self.mapped is not None:
            return np.array(self.mapped[part or ()], order="C")
        contents = self.opened or _open(self.file)
        if part is None:
            return contents.get_tensor(self.name)
        return contents.get_slice(self.name)[part]

    def four_bit(self) -> "tuple[StoredTensor, StoredTensor] | None":
        """Returns an `NF4`'s codes and scales, in this tensor's order of axes, if it holds them."""
        return None


def read_settings(folder: Path) -> dict[str, Any]:
    files = list_files(folder)
    if CONFIG not in files:
        raise FileNotFoundError(
            f"A checkpoint must have a {CONFIG}, and {folder} has none. Pass the folder that "
            "`save_pretrained` wrote."
        )
    return read_json(files[CONFIG])


def read_origin(folder: Path) -> OriginalFiles:
    """Returns the folder's config, and its files other than the weights."""
    files, config_json = list_files(folder), json.dumps(read_settings(folder), sort_keys=True)
    return OriginalFiles(config_json, companions.read(files), side_files=_side_files(files))


def _side_files(files: dict[str, Path]) -> tuple[CarriedTensor, ...]:
    """Returns the safetensors files that no index lists, and that hold no part of the model."""
    found = []
    for name in sorted(files.keys() - weight_files(files)):
        if name.endswith(".safetensors") and not _STALE_FILE.match(name):
            with contextlib.suppress(ValueError, OSError):  # Such as a pointer of Git LFS.
                if not any(_STALE_TENSOR.match(each.name) for each in tensors_in(files[name])):
                    found.append(CarriedTensor.of(name, np.memmap(files[name], mode="r")))
    return tuple(found)


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Lists the folder's tensors, without reading their values."""
    files = list_files(folder)
    tensors: dict[str, StoredTensor] = {}
    for shard in weight_files(files):
        if (file := files.get(shard)) is None:
            if WEIGHTS in files:  # transformers reads that alone.
                continue
            raise FileNotFoundError(
                f"A checkpoint must have {WEIGHTS}, {PYTORCH_WEIGHTS}, or every shard that an "
                f"index lists. {folder / shard} is missing. Copy or download it again."
            )
        for tensor in tensors_in(file):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(
                    f"A tensor must be in one shard. `{tensor.name}` is in {first.file} and in "
                    f"{file}. Check that all the shards come from the same save."
                )
    return tensors


def weight_files(files: dict[str, Path]) -> list[str]:
    """Returns the files that should hold the weights. As in transformers, a single file wins."""
    if WEIGHTS not in files:
        if INDEX in files:
            return indexed_shards(files[INDEX])
        if PYTORCH_WEIGHTS in files:
            return [PYTORCH_WEIGHTS]
        if PYTORCH_INDEX in files:
            return indexed_shards(files[PYTORCH_INDEX], (".bin", ".safetensors"))
    with contextlib.suppress(KeyError, ValueError):
        # Tools that put a draft head back give it a file of its own, and list both in an index.
        if WEIGHTS in (shards := indexed_shards(files[INDEX])):
            return shards
    return [WEIGHTS]


def indexed_shards(index: Path, suffixes: tuple[str, ...] = (".safetensors",)) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and name.endswith(suffixes) and Path(name).name == name
        for name in weight_map.values()
    ):
        raise ValueError(
            f"{index} must have a `weight_map` from tensors to {suffixes[0]} files in the "
            "same folder. Copy or download the checkpoint again."
        )
    return sorted(set(weight_map.values()))


def read_json(file: Path) -> dict[str, Any]:
    return parse_json(str(file), file.read_bytes())


def parse_json(name: str, data: bytes) -> dict[str, Any]:
    """Returns the object in a file's contents, in any Unicode encoding."""
    rule = f"{name} must hold a JSON object."
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ValueError(
            f"{rule} Reading it gave: {error}. Repair it, or copy it again."
        ) from error
    if not isinstance(value, dict):
        raise ValueError(f"{rule} Received {type(value).__name__}. Repair it, or copy it again.")
    return value


def tensors_in(file: Path) -> list[StoredTensor]:
    if file.suffix == ".bin":
        return [
            StoredTensor(file, name, array.shape, _format(array.dtype), array)
            for name, array in pytorch_files.map_tensors(file).items()
        ]
    contents = _open(file)
    headers = {name: contents.get_slice(name) for name in contents.keys()}  # noqa: SIM118
    opened = contents if len(headers) > _MOST_TO_REOPEN else None
    return [
        StoredTensor(file, name, tuple(header.get_shape()), header.get_dtype(), opened=opened)
        for name, header in headers.items()
    ]


def _format(dtype: np.dtype) -> str:
    return dtype.name.upper().replace("FLOAT", "F").replace("UINT", "U").replace("INT", "I")


def _open(file: Path) -> Any:
    safetensors = require("safetensors", "Loading a checkpoint")
    try:
        return safetensors.safe_open(file, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} must be a whole safetensors file. Reading it gave: {error}. Download it "
            "again or, in a git clone, run `git lfs pull`."
        ) from error
