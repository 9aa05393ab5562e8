"""Turns a folder's path or a Hugging Face Hub id into a local folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from fusedjax.models import reading
from fusedjax.models.extras import require

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(source: str | os.PathLike[str], check: Callable[[Path], object]) -> Path:
    """Returns the folder of `source`. `check` sees a download before its weights are fetched."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise NotADirectoryError(
            f"A checkpoint is a folder, and {folder} is a file. Pass the folder that holds it."
        )
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise FileNotFoundError(
            f"A checkpoint must be a folder, or a Hub id such as 'owner/name'. Received "
            f"'{source}', and there is no folder {folder.absolute()}."
        )
    small_files = [reading.CONFIG, reading.INDEX, *reading.COMPANION_PATTERNS]
    folder = _download(source, small_files)
    check(folder)
    # By name, since many repositories hold a second copy of the weights in another layout.
    return _download(source, small_files + reading.weight_files(folder))


def _download(hub_id: str, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", f"'{hub_id}' is not a folder here, and downloading it")
    try:
        return Path(hub.snapshot_download(hub_id, allow_patterns=patterns))
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        reason = " ".join(str(error).split())
        raise OSError(
            f"'{hub_id}' is not a folder here, and downloading it from the Hugging Face Hub "
            "failed. Check the name and the network, and run `hf auth login` for a gated model. "
            f"The Hub's client said: {reason}"
        ) from error
