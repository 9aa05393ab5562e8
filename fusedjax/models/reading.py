"""Reads a Hugging Face checkpoint folder."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from fusedjax.models.extras import require
from fusedjax.models.origin import Origin

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_PATTERNS = (
    "tokenizer*.json",
    "tokenizer.model*",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
COMPANION_PATTERNS = (GENERATION_CONFIG, *TOKENIZER_PATTERNS)


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. `format` is safetensors' name for its dtype."""

    file: Path
    name: str
    shape: tuple[int, ...]
    format: str

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        """Returns the tensor, or a part of it without reading the rest."""
        with _open(self.file) as contents:
            if part is None:
                return contents.get_tensor(self.name)
            return contents.get_slice(self.name)[part]


def read_origin(folder: Path) -> Origin:
    """Returns the folder's config, tokenizer and generation settings."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"A checkpoint must have a {CONFIG}, and {folder} has none. Pass the folder that "
            "`save_pretrained` wrote."
        )
    companions = [(name, (folder / name).read_bytes()) for name in find(folder, COMPANION_PATTERNS)]
    return Origin(json.dumps(read_json(folder / CONFIG), sort_keys=True), tuple(companions))


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Lists the folder's tensors, without reading their values."""
    tensors: dict[str, StoredTensor] = {}
    for file in (folder / name for name in weight_files(folder)):
        if not file.is_file():
            raise FileNotFoundError(
                f"A checkpoint must have {WEIGHTS}, or every shard that {INDEX} lists. {file} is "
                "missing. Copy it again, or convert .bin weights by saving them with transformers."
            )
        with _open(file) as contents:
            for name in contents.keys():  # noqa: SIM118 (not a dictionary)
                if name in tensors:
                    raise ValueError(
                        f"A tensor must be in one shard. `{name}` is in {tensors[name].file} and "
                        f"in {file}. Check that all the shards come from the same save."
                    )
                header = contents.get_slice(name)
                shape = tuple(header.get_shape())
                tensors[name] = StoredTensor(file, name, shape, header.get_dtype())
    return tensors


def weight_files(folder: Path) -> list[str]:
    """Returns the files that should hold the weights. As in transformers, a single file wins."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [WEIGHTS]
    return indexed_shards(folder)


def indexed_shards(folder: Path) -> list[str]:
    """Returns the names of the shards that the folder's index lists."""
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_shard_name, weight_map.values())):
        raise ValueError(
            f"{folder / INDEX} must have a `weight_map` from tensors to .safetensors files in the "
            "same folder. Copy or download the checkpoint again."
        )
    return sorted(set(weight_map.values()))


def read_json(file: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, in any Unicode encoding."""
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} must be JSON. Reading it gave: {error}.") from error
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object. Received {type(value).__name__}.")
    return value


def find(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    """Returns the files that match, relative to `folder`."""
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return sorted(file.relative_to(folder).as_posix() for file in files)


def _is_shard_name(name: Any) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name


def _open(file: Path) -> Any:
    safetensors = require("safetensors", "Loading a checkpoint")
    try:
        return safetensors.safe_open(file, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} must be a whole safetensors file. Reading it gave: {error}. Download it "
            "again or, in a git clone, run `git lfs pull`."
        ) from error
