"""Writes a Hugging Face checkpoint folder, so that it is whole whenever the process stops.

Our own reader sees all of the files change at once. Other libraries see them arrive in turn, and
one rename or deletion switches those from the old weights to the new. So the caller makes sure
that the old config describes the new weights too.
"""

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from fusedjax.models._checkpoint import companions, reading, staging
from fusedjax.models._checkpoint.extras import require
from fusedjax.models._checkpoint.reading import (
    CONFIG,
    INDEX,
    PYTORCH_INDEX,
    PYTORCH_WEIGHTS,
    WEIGHTS,
)
from fusedjax.models._checkpoint.weights import PendingTensor
from fusedjax.models._common.origin import OriginalFiles

# A save holds one shard in host memory.
MAX_SHARD_BYTES = 4 * 2**30

_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors")


def write_checkpoint(
    folder: Path, settings: dict[str, Any], tensors: dict[str, PendingTensor], origin: OriginalFiles
) -> None:
    """Writes the config, the weights and the origin's files, and clears what they make stale."""
    folder.mkdir(parents=True, exist_ok=True)
    staging.finish(folder)
    files, config = staging.list_files(folder), _json(settings)
    old_shards = _existing_shards(files)
    shards = _plan_shards(tensors, taken=old_shards)
    small_files, stale = companions.plan(
        folder,
        {name: file for name, file in files.items() if name not in old_shards},
        dict(origin.companions) | {each.name: each.data for each in origin.side_files},
        has_weights=not files.keys().isdisjoint((WEIGHTS, INDEX, PYTORCH_WEIGHTS, PYTORCH_INDEX)),
        is_resave=CONFIG in files and files[CONFIG].read_bytes() == config,
    )
    if WEIGHTS not in shards:
        small_files[INDEX] = _json(_index(shards, tensors))
    small_files[CONFIG] = config
    # A new folder is no checkpoint until its config arrives, last.
    new = [*shards, *small_files]
    # Readers prefer the single file to the index, and need the shards while the index is there.
    gone = [name for name in (WEIGHTS, INDEX, *old_shards, *stale) if name not in new]

    with staging.changing(folder, new, gone) as staged:
        for name, contents in small_files.items():
            (staged / name).write_bytes(contents)
        for name, members in shards.items():
            _write_shard(staged / name, {each: tensors[each].fetch() for each in members})
            # safetensors ignores the umask, and would hide the weights from the user's team.
            with contextlib.suppress(OSError):  # Some mounted drives have no modes.
                shutil.copymode(staged / CONFIG, staged / name)


def _write_shard(file: Path, arrays: dict[str, Any]) -> None:
    safetensors = require("safetensors", "Saving a checkpoint")
    save_file = require("safetensors.numpy", "Saving a checkpoint").save_file
    try:
        save_file(arrays, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(
            f"Could not write {file}: {error}. The folder is as it was. Check that its disk has "
            "room for the new checkpoint beside any old one."
        ) from error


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


def _existing_shards(files: dict[str, Path]) -> set[str]:
    """Returns the shards that the index lists, and any that an interrupted save left."""
    shards = set(filter(_SHARD.fullmatch, files))
    with contextlib.suppress(KeyError, ValueError):  # A broken index is replaced like any other.
        shards.update(reading.indexed_shards(files[INDEX]))
    return shards


def _index(shards: dict[str, list[str]], tensors: dict[str, PendingTensor]) -> dict[str, Any]:
    return {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, names in shards.items() for name in names},
    }


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
