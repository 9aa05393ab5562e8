"""Writes a Hugging Face checkpoint folder, so that it is whole whenever the process stops.

Our own reader sees all of the files change at once. Other libraries see them arrive in turn, and
one rename or deletion switches those from the old weights to the new. So `check_replaceable`
makes sure that the old config describes the new weights too.
"""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from fusedjax.models._checkpoint import companions, reading, staging
from fusedjax.models._checkpoint.extras import require
from fusedjax.models._checkpoint.matching import shortened
from fusedjax.models._checkpoint.reading import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS
from fusedjax.models._checkpoint.weights import PendingTensor
from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.origin import OriginalFiles
from fusedjax.models._common.sharding import on_host

Tensors = dict[str, PendingTensor]

# A save holds one shard in host memory.
MAX_SHARD_BYTES = 4 * 2**30

_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors")


def write_once(model: nnx.Module, tensors: Tensors, write: Callable[[Tensors], None]) -> None:
    """Calls `write`, which fetches in order, in one process. All return when it has, or raise."""
    # Several processes may hold the model. All of them fetch each tensor, and one writes.
    shared = [each for each in jax.tree.leaves(model) if not each.is_fully_addressable]
    if not shared:
        return write(tensors)
    mesh = shared[0].sharding.mesh
    writer = min(device.process_index for device in mesh.devices.flat)
    unfetched, has_failed = dict(tensors), False

    def fetch(name: str) -> np.ndarray:
        return unfetched.pop(name).fetch()

    try:
        if jax.process_index() == writer:
            write({n: t._replace(fetch=functools.partial(fetch, n)) for n, t in tensors.items()})
    except BaseException:
        has_failed = True
        raise
    finally:
        # A writer that has failed must still take its part, or the others would wait for ever.
        for name in list(unfetched):
            with contextlib.suppress(ValueError):  # The writer meets it too, and reports it.
                fetch(name)
        has_failed = _is_true_anywhere(mesh, has_failed)
    if has_failed:
        raise OSError(f"Process {writer} could not write the checkpoint. Its own error says why.")


def _is_true_anywhere(mesh: Mesh, flag: bool) -> bool:
    sharding = NamedSharding(mesh, jax.P(mesh.axis_names))
    flags = jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.array([flag]))
    return bool(on_host(flags).any())


def check_replaceable(
    folder: Path, origin: OriginalFiles, config: DecoderConfig, read_config: Callable[[Any], Any]
) -> None:
    """Refuses an adapter, and a config that the new weights would be wrong under, even briefly."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"`folder` must be a folder. Received the file {folder}.")
    files = staging.list_files(folder)
    if ADAPTER_CONFIG in files:
        raise FileExistsError(
            "A save needs a folder with no PEFT adapter, which transformers would apply to the "
            f"new weights. {folder} has an {ADAPTER_CONFIG}. Save to another folder, or move the "
            "adapter's files away."
        )
    if CONFIG not in files:
        return
    try:
        old = read_config(reading.read_json(files[CONFIG]))
    except ValueError:
        difference = "is not the config of a supported model"
    else:
        # A config that the tensors overruled on loading is overruled by the new ones too.
        loaded = json.loads(origin.config_json)
        saved = loaded | {"tie_word_embeddings": config.tie_word_embeddings}
        if reading.read_json(files[CONFIG]).get("quantization_config"):
            whose = "bitsandbytes'" if old.is_quantized else "MXFP4 ones"
            raise FileExistsError(
                f"A save does not replace quantised weights, and {folder} holds {whose}. "
                "Save to another folder."
            )
        if old == config or old in map(read_config, (loaded, saved)):
            return
        names = [field.name for field in dataclasses.fields(config) if field.compare]
        changed = [name for name in names if getattr(old, name, None) != getattr(config, name)]
        difference = f"differs in {', '.join(changed)}"
    raise FileExistsError(
        f"A save replaces only a checkpoint of the same architecture. {folder / CONFIG} "
        f"{difference}. Save to another folder, or delete that file first."
    )


def check_keeps_towers(folder: Path, origin: OriginalFiles, towers: tuple[str, ...]) -> None:
    """Refuses to replace towers that the model does not carry, which its config cannot tell."""

    def shapes(tensors: Iterable[Any]) -> list[tuple[str, tuple[int, ...]]]:
        # Versions of transformers differ in how they name what lies inside a tower.
        found = ((shortened(each.name).split(".")[0], each.shape) for each in tensors)
        return sorted(each for each in found if each[0] in towers)

    try:
        old = shapes(reading.read_tensors(folder).values()) if towers else []
    except (OSError, ValueError):  # It holds no weights, or broken ones.
        return
    if old and old != shapes(origin.carried):
        raise FileExistsError(
            f"A save replaces only a checkpoint of the same architecture. {folder} holds "
            f"{', '.join(dict(old))}, and this model has other towers or none. Save to another "
            "folder."
        )


def write_checkpoint(
    folder: Path, settings: dict[str, Any], tensors: Tensors, origin: OriginalFiles
) -> None:
    """Writes the config, the weights and the origin's files, and clears what they make stale."""
    folder.mkdir(parents=True, exist_ok=True)
    staging.finish(folder)
    files, config = staging.list_files(folder), json_bytes(settings)
    old_shards = _existing_shards(files)
    shards = _plan_shards(tensors, taken=old_shards)
    small_files, stale = companions.plan(
        folder,
        {name: file for name, file in files.items() if name not in old_shards},
        dict(origin.companions) | {each.name: each.data for each in origin.side_files},
        has_weights=not files.keys().isdisjoint(reading.ANY_WEIGHTS),
        is_resave=CONFIG in files and files[CONFIG].read_bytes() == config,
    )
    if WEIGHTS not in shards:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        weight_map = {name: file for file, names in shards.items() for name in names}
        small_files[INDEX] = json_bytes({"metadata": metadata, "weight_map": weight_map})
    small_files[CONFIG] = config
    # A new folder is no checkpoint until its config arrives, last.
    new = [*shards, *small_files]
    # Readers prefer the single file to the index, and need the shards while the index is there.
    gone = [name for name in (WEIGHTS, INDEX, *old_shards, *stale) if name not in new]

    with staging.changing(folder, new, gone) as staged:
        for name, contents in small_files.items():
            (staged / name).write_bytes(contents)
        for name, members in shards.items():
            write_shard(staged / name, {x: tensors[x].fetch() for x in members}, staged / CONFIG)


def write_shard(file: Path, arrays: dict[str, Any], config: Path) -> None:
    """Writes a safetensors file, with the permissions that its `config` has."""
    safetensors = require("safetensors", "Saving a checkpoint")
    save_file = require("safetensors.numpy", "Saving a checkpoint").save_file
    try:
        save_file(arrays, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(
            f"Could not write {file}: {error}. The folder is as it was. Check that its disk has "
            "room for the new checkpoint beside any old one."
        ) from error
    # safetensors ignores the umask, and would hide the weights from the user's team.
    with contextlib.suppress(OSError):  # Some mounted drives have no modes.
        shutil.copymode(config, file)


def _plan_shards(tensors: Tensors, taken: set[str]) -> dict[str, list[str]]:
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


def json_bytes(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
