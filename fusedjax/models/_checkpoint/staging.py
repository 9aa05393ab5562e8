"""Changes several files of a folder as one, whenever the process stops.

The new files are written to a hidden folder, and renaming that folder commits them. They are then
moved into place. If that is cut short, `list_files` sees through it, and `finish` completes it.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_STAGING_PREFIX = ".fusedjax-saving-"
_COMMITTED = ".fusedjax-saved"
_PLAN = ".plan.json"
TEMPLATES = "additional_chat_templates"
REPLACED = "replaced-"
_SUBFOLDERS = re.compile(rf"^({REPLACED}\d+/)?({TEMPLATES}/)?")


def list_files(folder: Path) -> dict[str, Path]:
    """Returns where each of a checkpoint's files is, by its name."""
    found = *folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")
    files = {file.relative_to(folder).as_posix(): file for file in found if file.is_file()}
    new, stale = _read_plan(folder)
    pending = (name for name in new if not name.startswith(REPLACED))
    files |= {name: file for name in pending if (file := folder / _COMMITTED / name).is_file()}
    return {name: files[name] for name in sorted(files) if name not in stale}


@contextlib.contextmanager
def changing(folder: Path, new: list[str], stale: list[str]) -> Iterator[Path]:
    """Yields where to write the `new` files. They arrive in order, and then the `stale` go."""
    for abandoned in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    before = {name: _state(folder / name) for name in (*new, *stale)}
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as temporary:
        staging = Path(temporary, "files")
        for name in new:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
        yield staging
        _flush(staging, new)
        states = {name: [state, _state(staging / name)] for name, state in before.items()}
        (staging / _PLAN).write_text(json.dumps([new, stale, states]))
        _flush(staging, [_PLAN])
        os.replace(staging, folder / _COMMITTED)
    finish(folder)


def finish(folder: Path) -> None:
    """Carries out what is left of a committed change, if there is one."""
    committed = folder / _COMMITTED
    if not committed.exists():
        return
    new, stale = _read_plan(folder)
    _flush_folders(folder, [_COMMITTED])
    for name in new:
        if (committed / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(committed / name, folder / name)
            _flush_folders(folder, [name])
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    _flush_folders(folder, stale)
    shutil.rmtree(committed)


def _read_plan(folder: Path) -> tuple[list[str], list[str]]:
    committed = folder / _COMMITTED
    if not (file := committed / _PLAN).is_file():
        return [], []
    new, stale, states = json.loads(file.read_bytes())
    # A folder may come from anywhere, and must not get files outside it read or deleted.
    names = (_SUBFOLDERS.sub("", name) for name in (*new, *stale))
    if any(Path(name).name != name for name in names):
        raise ValueError(f"{file} must name only files in {folder}. Delete {committed}.")
    changed = []
    for name, (before, after) in states.items():
        is_pending = name in stale or (committed / name).exists()
        if _state(folder / name) not in (None, before if is_pending else after):
            changed.append(name)
    if changed:
        raise FileExistsError(
            f"A folder's files must not change while a save is unfinished. {folder} has such a "
            f"save, and these have changed: {', '.join(changed)}. If you copied a whole checkpoint "
            f"there, delete {committed}. To get the unfinished save, move those files away."
        )
    return new, stale


def _state(file: Path) -> list[int] | None:
    """Returns what changes when a file is written again, and not when it is renamed."""
    return [file.stat().st_size, file.stat().st_mtime_ns] if file.is_file() else None


def _flush(folder: Path, names: list[str]) -> None:
    # Otherwise a power cut could keep the rename and lose the contents.
    for name in names:
        with (folder / name).open("rb+") as stream:
            os.fsync(stream.fileno())
    _flush_folders(folder, names)


def _flush_folders(folder: Path, names: list[str]) -> None:
    for parent in {parent for name in names for parent in Path(name).parents}:
        # Windows and some mounted drives cannot flush a folder.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder / parent, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            os.fsync(descriptor)
