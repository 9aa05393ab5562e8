"""Writes an adapter's two files as one change to a folder."""

from pathlib import Path
from typing import Any

from fusedjax.models._checkpoint import staging
from fusedjax.models._checkpoint.reading import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from fusedjax.models._checkpoint.writing import Tensors, json_bytes, write_shard


def write_adapter(
    folder: Path, settings: dict[str, Any], source: str | None, tensors: Tensors
) -> None:
    """`source` is where the model came from."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"`folder` must be a folder. Received the file {folder}.")
    folder.mkdir(parents=True, exist_ok=True)
    staging.finish(folder)
    files = staging.list_files(folder)
    # Weights with no adapter beside them may be this very model's, with its adapter merged in.
    if CONFIG in files and not (ADAPTER_CONFIG in files and str(folder.resolve()) == source):
        raise FileExistsError(
            "An adapter needs a folder with no checkpoint, since loading would apply it to those "
            f"weights. {folder} has a {CONFIG}. Save to another folder."
        )
    # A new folder is no adapter until its config arrives, last.
    with staging.changing(folder, [ADAPTER_WEIGHTS[0], ADAPTER_CONFIG], []) as staged:
        (staged / ADAPTER_CONFIG).write_bytes(json_bytes(settings))
        arrays = {name: tensor.fetch() for name, tensor in tensors.items()}
        write_shard(staged / ADAPTER_WEIGHTS[0], arrays, staged / ADAPTER_CONFIG)
