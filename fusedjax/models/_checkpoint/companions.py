"""The files beside a config and its weights: which a model keeps, and which a save sets aside."""

import hashlib
import itertools
import os
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from fusedjax.models._checkpoint.staging import REPLACED, TEMPLATES

GENERATION_CONFIG = "generation_config.json"
_VOCABULARY = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
_TOKENIZER = (*_VOCABULARY, "chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja")
# What a download must bring.
NEEDED = (*_TOKENIZER, GENERATION_CONFIG)
# These change what other libraries do with the weights, so an older checkpoint's must not stay.
_SETTINGS = (*NEEDED, *(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")))
# All that a model keeps. People upload what they save, so a token or a data set must not match.
WANTED = (*_SETTINGS, "*.json", "*.md", "*.py", "LICENSE*", "NOTICE*", "*.tiktoken", "*.model.v*")
# These describe weights, a trainer's state or subfolders, which a save does not bring along.
_LEFT_BEHIND = (
    *(".*", "config.json", "adapter_config.json", "*.index.json", "trainer_state.json"),
    "modules.json",
)
# Anything larger than a licence, a card or a script is the user's data.
_MOST_BYTES = 16 * 2**20
# Lists the settings that were in a folder before any weights, so that later saves keep them too.
_KEPT = ".fusedjax-kept"


def read(files: dict[str, Path]) -> tuple[tuple[str, bytes], ...]:
    """Returns the names and contents of the files that a model keeps."""
    others = {
        name
        for name in _matching(files, WANTED) - _matching(files, _LEFT_BEHIND)
        if os.access(files[name], os.R_OK) and files[name].stat().st_size <= _MOST_BYTES
    }
    names = sorted(others | _matching(files, _SETTINGS))
    return tuple((name, files[name].read_bytes()) for name in names)


def overlaid(
    base: tuple[tuple[str, bytes], ...], files: dict[str, Path]
) -> tuple[tuple[str, bytes], ...]:
    """Returns a base's files, under any tokenizer and settings that its adapter came with."""
    kept = dict(base)
    if _matching(files, _VOCABULARY) - {"tokenizer_config.json", "special_tokens_map.json"}:
        # Two tokenizers are never mixed.
        kept = {name: kept[name] for name in kept.keys() - _matching(kept, _TOKENIZER)}
    kept |= {name: files[name].read_bytes() for name in _matching(files, _SETTINGS)}
    return tuple(sorted(kept.items()))


def plan(
    folder: Path, files: dict[str, Path], own: dict[str, bytes], has_weights: bool, is_resave: bool
) -> tuple[dict[str, bytes], set[str]]:
    """Returns what to write, in order, and the settings to remove once they have been copied.

    Settings that are not the model's `own` are set aside, unless they came before any weights.
    `is_resave` says that the folder already has the very config that is being written.
    """
    found = {name: files[name].read_bytes() for name in _matching(files, _SETTINGS)}
    digests = {name: hashlib.sha256(data).hexdigest().encode() for name, data in found.items()}
    noted = files[_KEPT].read_bytes() if _KEPT in files else b""
    kept = {name for name in found if not has_weights or digests[name] in noted}
    different = {name for name in found if found[name] != own.get(name)}
    missing = own.keys() - files.keys()
    if _matching(kept & different, _VOCABULARY):  # Two tokenizers are never mixed.
        kept |= _matching(found, _TOKENIZER)
        missing -= _matching(own, _TOKENIZER)
    aside = different - kept
    if not _matching(own, _VOCABULARY) and _matching(found, _VOCABULARY):
        aside -= _matching(found, _TOKENIZER if is_resave else _VOCABULARY) - own.keys()

    new = {}
    if aside:
        place = _place(folder, {name: found[name] for name in aside})
        new = {f"{place}/{name}": found[name] for name in sorted(aside)}
        warnings.warn(
            f"Moving {', '.join(sorted(aside))} to {folder / place}, as the model came with other "
            "settings. If they are yours, copy them back after the save.",
            stacklevel=6,
        )
    if kept & different:
        new[_KEPT] = b"\n".join(sorted(digests[name] for name in kept))
        if _matching(own, _SETTINGS):
            warnings.warn(
                f"Kept your {', '.join(sorted(kept & different))} in {folder}, although the model "
                "came with other settings. To get the model's own, save to an empty folder.",
                stacklevel=6,
            )
    return new | {name: own[name] for name in own if name in missing | aside}, aside - own.keys()


def _place(folder: Path, contents: dict[str, bytes]) -> str:
    """Returns a subfolder that is new or has these very files, so that a loop fills only one."""
    places = (folder / f"{REPLACED}{number}" for number in itertools.count(1))
    return next(
        place.name
        for place in places
        if not place.exists()
        or all((place / n).is_file() and (place / n).read_bytes() == contents[n] for n in contents)
    )


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, each) for each in patterns)}
