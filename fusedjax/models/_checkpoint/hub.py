"""Turns a folder's path or a Hugging Face Hub id into a local folder."""

import dataclasses
import functools
import os
import re
from pathlib import Path

from fusedjax._base import checks
from fusedjax.models._checkpoint import companions, reading
from fusedjax.models._checkpoint.extras import require
from fusedjax.models._checkpoint.staging import list_files

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# `Path` drops one of a URL's two slashes. A single letter is a Windows drive.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]")
# Only a name can tell a side file from a second copy of the weights before it is downloaded.
_SIDE_FILES = ("*mtp*.safetensors", "*_head.safetensors")


@dataclasses.dataclass(frozen=True)
class Source:
    """A local folder, which may be a download that lacks its weights so far."""

    folder: Path
    hub_id: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        """What finds it again from any working directory."""
        return self.hub_id or str(self.folder.resolve())

    def has(self, name: str) -> bool:
        return name in list_files(self.folder)

    def with_weights(self) -> Path:
        """Returns the folder, having downloaded a model's weights if need be."""
        # By name, since many repositories hold a second copy of the weights in another layout.
        folder = self._with(reading.WEIGHTS)
        names = reading.weight_files(list_files(folder))
        if names != [reading.WEIGHTS]:
            return self._with(*names)
        if (folder / reading.WEIGHTS).exists():
            return folder
        return self._with(reading.PYTORCH_WEIGHTS)

    def adapter_weights(self) -> Path:
        """Returns the file of an adapter's weights, having downloaded it if need be."""
        for name in reading.ADAPTER_WEIGHTS:
            if file := list_files(self._with(name)).get(name):
                return file
        raise FileNotFoundError(
            f"A PEFT adapter must have {' or '.join(reading.ADAPTER_WEIGHTS)}, and {self.name} "
            "has neither. Copy or download it again."
        )

    def _with(self, *names: str) -> Path:
        if self.hub_id is None:
            return self.folder
        return _download(self.hub_id, self.revision, [*names])


def local_path(folder: str | os.PathLike[str]) -> Path:
    """Returns `folder` as a path, unless it is a URL, which would become a folder named `gs:`."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"A folder must be a string or a path. Received {checks.describe(folder)}.")
    if _URL.match(os.fspath(folder)):
        raise ValueError(
            f"A checkpoint's folder must be a local path. Received the URL '{folder}'. Mount the "
            "bucket or copy the folder, or pass a Hub id as 'owner/name'."
        )
    return Path(folder).expanduser()


def locate(source: str | os.PathLike[str], revision: str | None) -> Source:
    """Finds a folder, or downloads all but the weights, so that the settings can be checked."""
    folder = local_path(source)
    if revision is not None and not isinstance(revision, str):
        raise TypeError(
            "`revision` must be a branch, a tag or a commit, as a string. Received "
            f"{checks.describe(revision)}."
        )
    if folder.is_dir():
        if revision is not None:
            raise ValueError(
                f"`revision` is for a Hub id. Received {revision!r} with the folder "
                f"{folder.absolute()}. Leave it out, or rename the folder if you meant the Hub."
            )
        return Source(folder)
    if folder.exists():
        raise NotADirectoryError(
            f"A checkpoint is a folder, and {folder} is a file. Pass the folder that holds it."
        )
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise FileNotFoundError(
            f"A checkpoint must be a folder, or a Hub id such as 'owner/name'. Received "
            f"'{source}', and there is no folder {folder.absolute()}."
        )
    return Source(_download(source, revision, []), source, revision)


def _download(hub_id: str, revision: str | None, weights: list[str]) -> Path:
    hub = require("huggingface_hub", f"'{hub_id}' is not a folder here, and downloading it")
    needed = [reading.CONFIG, reading.INDEX, reading.ADAPTER_CONFIG, *companions.NEEDED, *weights]
    wanted = [*companions.WANTED, *(_SIDE_FILES if weights else ())]
    download = functools.partial(hub.snapshot_download, hub_id, revision=revision)
    try:
        try:
            return Path(download(allow_patterns=[*needed, *wanted]))
        except getattr(hub.errors, "IncompleteSnapshotError", ()):  # Older clients never check.
            # Offline, with a cache that transformers filled and so has no README.
            return Path(download(allow_patterns=needed, local_files_only=True))
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        reason = " ".join(str(error).split())
        raise OSError(
            f"'{hub_id}' is not a folder here, and downloading it from the Hugging Face Hub "
            f"failed. Check the name{'' if revision is None else ', the revision'} and the "
            "network, and run `hf auth login` for a gated model. "
            f"The Hub's client said: {reason}"
        ) from error
