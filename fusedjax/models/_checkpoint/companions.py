"""The files beside a config and its weights: which a model keeps, and which a save replaces."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from fusedjax.models._checkpoint.staging import TEMPLATES
from fusedjax.models._common.origin import Origin

GENERATION_CONFIG = "generation_config.json"
_VOCABULARY = (
    *("tokenizer*.json", "tokenizer*.model*", "tekken.json", "*.tiktoken"),
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
_TOKENIZER = (*_VOCABULARY, "chat_template.*", f"{TEMPLATES}/*.jinja")
# These change what other libraries do with the weights, so an older checkpoint's must not stay.
_SETTINGS = (*_TOKENIZER, GENERATION_CONFIG, "*processor_config.json")
# What a download must bring, and what it brings if the Hub can be reached.
NEEDED = (*_TOKENIZER, GENERATION_CONFIG)
WANTED = (*_SETTINGS, "*.json", "*.md", "*.py", "*.txt", "LICENSE*", "NOTICE*")

# Weights in any format, and a trainer's state, would be stale after a step of training.
_LEFT_BEHIND = (
    *(".*", "config.json", "*.safetensors", "*.index.json", "trainer_state.json", "*.tfevents.*"),
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx*", "*.h5", "*.msgpack"),
)
# Anything larger than a licence, a card or a script is the user's data.
_MOST_BYTES = 16 * 2**20


def read(files: dict[str, Path]) -> tuple[tuple[str, bytes], ...]:
    """Returns the names and contents of the files that a model keeps."""
    others = {
        name
        for name in files.keys() - _matching(files, _LEFT_BEHIND)
        if os.access(files[name], os.R_OK) and files[name].stat().st_size <= _MOST_BYTES
    }
    names = sorted(others | _matching(files, _SETTINGS))
    return tuple((name, files[name].read_bytes()) for name in names)


def fingerprint(origin: Origin) -> str:
    """Returns what is the same in every save of a model, however far it has been trained."""
    digest, own = hashlib.sha256(origin.config_json.encode()), dict(origin.companions)
    for name in sorted(_matching(own, _SETTINGS)):
        digest.update(name.encode() + own[name])
    return digest.hexdigest()[:16]


def replacing(own: dict[str, bytes], files: dict[str, Path]) -> tuple[set[str], set[str]]:
    """Returns what to write and what to delete, in the folder of another checkpoint."""
    stale = _matching(files, _SETTINGS) - own.keys()
    if not _matching(own, _VOCABULARY):
        stale -= _matching(files, _VOCABULARY)
    return _matching(own, _SETTINGS) | (own.keys() - files.keys()), stale


def completing(own: dict[str, bytes], files: dict[str, Path], folder: Path) -> set[str]:
    """Returns what to write among the user's own files. It never mixes two tokenizers."""
    missing, tokenizer = own.keys() - files.keys(), _matching(own, _TOKENIZER)
    different = [
        name for name in _matching(files, _TOKENIZER) if files[name].read_bytes() != own.get(name)
    ]
    if not different or not tokenizer:
        return missing
    warnings.warn(
        f"Kept the tokenizer that is already in {folder}, although its "
        f"{', '.join(sorted(different))} did not come with this model. To get the model's own, "
        "save to an empty folder.",
        stacklevel=6,
    )
    # A chat template alone goes with the model's own vocabulary.
    return missing - tokenizer if _matching(different, _VOCABULARY) else missing


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, each) for each in patterns)}
