"""Writes a Hugging Face checkpoint folder, so that it is whole whenever the process stops.

Files are written to a hidden folder and then renamed into place. One rename, or one deletion,
switches readers from the old weights to the new. Nothing could switch the config at that same
instant, so the caller makes sure that the old config describes the new weights too.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from fusedjax.models import reading
from fusedjax.models.extras import require
from fusedjax.models.reading import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS
from fusedjax.models.weights import PendingTensor

# A save holds one shard in host memory.
MAX_SHARD_BYTES = 4 * 2**30

_STAGING_PREFIX = ".fusedjax-saving-"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors")


def write_checkpoint(
    folder: Path,
    settings: dict[str, Any],
    tensors: dict[str, PendingTensor],
    companions: dict[str, bytes],
) -> None:
    """Writes the config and weights, and the companions that the folder lacks."""
    safetensors = require("safetensors.numpy", "Saving a checkpoint")
    folder.mkdir(parents=True, exist_ok=True)
    old_shards = _existing_shards(folder)
    shards = _plan_shards(tensors, taken=old_shards)
    small_files = _missing_companions(folder, companions)
    if WEIGHTS not in shards:
        small_files[INDEX] = _json(_index(shards, tensors))
    small_files[CONFIG] = _json(settings)

    for abandoned in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as temporary:
        staging = Path(temporary)
        for file, contents in small_files.items():
            (staging / file).parent.mkdir(exist_ok=True)
            (staging / file).write_bytes(contents)
        for file, names in shards.items():
            arrays = {name: tensors[name].fetch() for name in names}
            safetensors.save_file(arrays, staging / file, metadata={"format": "pt"})
            del arrays
            # safetensors ignores the umask, and would hide the weights from the user's team.
            with contextlib.suppress(OSError):  # Some mounted drives have no modes.
                shutil.copymode(staging / CONFIG, staging / file)
        # A new folder is no checkpoint until its config arrives, last.
        files = [*shards, *small_files]
        for file in files:
            _flush(staging / file)
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            os.replace(staging / file, folder / file)

    # Readers prefer the single file to the index, and need the shards while the index is there.
    for stale in (WEIGHTS, INDEX, *old_shards):
        if stale not in files:
            (folder / stale).unlink(missing_ok=True)


def _plan_shards(tensors: dict[str, PendingTensor], taken: set[str]) -> dict[str, list[str]]:
    groups: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > MAX_SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensor.nbytes
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}

    # The old index must keep finding the old shards, so the new ones take other names.
    attempt = 1
    while True:
        suffix = f"-of-{len(groups):05}{f'-{attempt}' if attempt > 1 else ''}.safetensors"
        shards = {f"model-{number:05}{suffix}": names for number, names in enumerate(groups, 1)}
        if taken.isdisjoint(shards):
            return shards
        attempt += 1


def _existing_shards(folder: Path) -> set[str]:
    """Returns the shards that the index lists, and any that an interrupted save left."""
    shards = {file.name for file in folder.iterdir() if _SHARD.fullmatch(file.name)}
    return shards.union(reading.indexed_shards(folder) if (folder / INDEX).is_file() else ())


def _missing_companions(folder: Path, companions: dict[str, bytes]) -> dict[str, bytes]:
    """Leaves what the user put in the folder alone, and never mixes two tokenizers' files."""
    missing = {name: data for name, data in companions.items() if not (folder / name).exists()}
    different = [
        name
        for name in reading.find(folder, reading.TOKENIZER_PATTERNS)
        if (folder / name).read_bytes() != companions.get(name)
    ]
    if not different or companions.keys() <= {GENERATION_CONFIG}:
        return missing
    warnings.warn(
        f"Kept the tokenizer that is already in {folder}, although its {', '.join(different)} "
        "did not come with this model. To get the model's own, save to an empty folder.",
        stacklevel=6,
    )
    return {name: data for name, data in missing.items() if name == GENERATION_CONFIG}


def _index(shards: dict[str, list[str]], tensors: dict[str, PendingTensor]) -> dict[str, Any]:
    return {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, names in shards.items() for name in names},
    }


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _flush(file: Path) -> None:
    # Otherwise a power cut could keep the rename and lose the contents.
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
