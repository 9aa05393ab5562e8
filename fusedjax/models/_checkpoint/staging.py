"""Changes several files of a folder as one, whenever the process stops.

The new files are written to a hidden folder, and renaming that folder commits them. They are then
moved into place. If that is cut short, `list_files` sees through it, and `finish` completes it.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_STAGING_PREFIX = ".fusedjax-saving-"
_COMMITTED = ".fusedjax-saved"
_PLAN = ".plan.json"
TEMPLATES = "additional_chat_templates"


def list_files(folder: Path) -> dict[str, Path]:
    """Returns where each of a checkpoint's files is, by its name."""
    found = *folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")
    files = {file.relative_to(folder).as_posix(): file for file in found if file.is_file()}
    new, stale = _read_plan(folder)
    files |= {name: file for name in new if (file := folder / _COMMITTED / name).is_file()}
    return {name: files[name] for name in sorted(files) if name not in stale}


@contextlib.contextmanager
def changing(folder: Path, new: list[str], stale: list[str]) -> Iterator[Path]:
    """Yields where to write the `new` files. They arrive in order, and then the `stale` go."""
    for abandoned in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as temporary:
        staging = Path(temporary, "files")
        for name in new:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
        yield staging
        (staging / _PLAN).write_text(json.dumps([new, stale]))
        for name in (*new, _PLAN):
            _flush(staging / name)
        os.replace(staging, folder / _COMMITTED)
    finish(folder)


def finish(folder: Path) -> None:
    """Carries out what is left of a committed change, if there is one."""
    committed = folder / _COMMITTED
    if not committed.exists():
        return
    new, stale = _read_plan(folder)
    for name in new:
        if (committed / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            os.replace(committed / name, folder / name)
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(committed)


def _read_plan(folder: Path) -> list[list[str]]:
    file = folder / _COMMITTED / _PLAN
    plan = json.loads(file.read_bytes()) if file.is_file() else [[], []]
    # A folder may come from anywhere, and must not get files outside it read or deleted.
    names = (name.removeprefix(f"{TEMPLATES}/") for names in plan for name in names)
    if any(Path(name).name != name for name in names):
        raise ValueError(f"{file} must name only files in {folder}. Delete {file.parent}.")
    return plan


def _flush(file: Path) -> None:
    # Otherwise a power cut could keep the rename and lose the contents.
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
