"""Refuses a folder in which a save would not mean what the model does."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusedjax.models._checkpoint import reading
from fusedjax.models._checkpoint.reading import ADAPTER_CONFIG, CONFIG
from fusedjax.models._checkpoint.staging import list_files
from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.origin import OriginalFiles


def check_replaceable(
    folder: Path, origin: OriginalFiles, config: DecoderConfig, read_config: Callable[[Any], Any]
) -> None:
    """Refuses an adapter, and a config that the new weights would be wrong under, even briefly."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"`folder` must be a folder. Received the file {folder}.")
    files = list_files(folder)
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
        if old == config or old in map(read_config, (loaded, saved)):
            return
        names = [field.name for field in dataclasses.fields(config) if field.compare]
        changed = [name for name in names if getattr(old, name, None) != getattr(config, name)]
        difference = f"differs in {', '.join(changed)}"
    raise FileExistsError(
        f"A save replaces only a checkpoint of the same architecture. {folder / CONFIG} "
        f"{difference}. Save to another folder, or delete that file first."
    )
