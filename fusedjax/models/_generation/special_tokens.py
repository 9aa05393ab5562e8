"""The ids that end a completion, pad it and may be in it: the caller's, or the checkpoint's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks
from fusedjax.models._checkpoint.companions import GENERATION_CONFIG
from fusedjax.models._checkpoint.reading import parse_json
from fusedjax.models._common.config import DecoderConfig
from fusedjax.models._common.origin import OriginalFiles

# The tokenizer's files give a special token's text, under these keys.
_NAMING = ("tokenizer_config.json", "special_tokens_map.json")
_KEYS = {"eos_token_id": ("eos_token", "eot_token"), "pad_token_id": ("pad_token",)}
# These give its id. The first that knows the token is right, and the small ones come first.
_NUMBERING = ("tokenizer_config.json", "added_tokens.json", "tokenizer.json", "vocab.json")


def end_ids(given: Any, origin: OriginalFiles, config: DecoderConfig) -> jax.Array:
    """Returns the ids that end a completion, `[count]`."""
    if given is None:
        given = stored_ids(origin, "eos_token_id", config)
    if isinstance(given, list | tuple) and not given:
        given = np.zeros(0, np.int32)
    with jax.ensure_compile_time_eval():  # So that they are known under `jit` too.
        return _ids("eos_token_id", given, config, "an id or a list of ids", max_ndim=1).reshape(-1)


def pad_id(given: Any, origin: OriginalFiles, config: DecoderConfig) -> jax.Array:
    """Returns the id to pad with. It is in the vocabulary, so the model can be run on it."""
    if given is None:
        stored = (stored_ids(origin, name, config) for name in ("pad_token_id", "eos_token_id"))
        given = next((ids[0] for ids in stored if ids), 0)
    return _ids("pad_token_id", given, config, "one id", max_ndim=0)


def has_token(
    given: Any, origin: OriginalFiles, config: DecoderConfig, ends: jax.Array
) -> np.ndarray | jax.Array | None:
    """Returns which ids of the head stand for a token, or `None` if all do."""
    size = checks.positive_size("vocab_size", given)
    tokenizer = tuple(each for each in origin.companions if each[0] in _NUMBERING)
    known = _known_ids(tokenizer) if size is None else np.arange(min(size, config.vocab_size))
    if known is None:
        return None
    mask = np.zeros(config.vocab_size, bool)
    mask[known[known < config.vocab_size]] = True
    # An end id is always allowed, or a row that ends with a new token never would.
    if isinstance(ends, jax.core.Tracer):
        return None if mask.all() else mask | (np.arange(len(mask))[None] == ends[:, None]).any(0)
    mask[np.asarray(ends)] = True
    return None if mask.all() else mask


@functools.lru_cache(maxsize=8)
def _known_ids(companions: tuple[tuple[str, bytes], ...]) -> np.ndarray | None:
    """Returns the tokenizer's ids, if a file lists its whole vocabulary."""
    if not dict(companions).keys() & {"tokenizer.json", "vocab.json"}:
        return None
    listed = (_vocabulary(file, _parse(file, data, "`vocab_size`")) for file, data in companions)
    ids = [each for vocabulary in listed for each in vocabulary.values() if type(each) is int]
    return np.array([each for each in ids if 0 <= each < 2**31], np.int32) if ids else None


def _ids(name: str, given: Any, config: DecoderConfig, form: str, max_ndim: int) -> jax.Array:
    # So that Python's numbers are checked under `jit` too.
    with jax.ensure_compile_time_eval():
        ids = checks.integer_array(name, given)
    if ids.ndim > max_ndim:
        raise ValueError(
            f"`{name}` must be {form}. Received shape {ids.shape}. All rows share the same."
        )
    if not isinstance(ids, jax.core.Tracer):
        for each in np.asarray(ids).ravel().tolist():
            if not 0 <= each < config.vocab_size:
                raise ValueError(
                    f"`{name}` must be from 0 to {config.vocab_size - 1}. Received {each}. Take it "
                    "from the model's own tokenizer, or leave it out to use the checkpoint's."
                )
    return ids.astype(jnp.int32)


def stored_ids(origin: OriginalFiles, name: str, config: DecoderConfig) -> list[int]:
    """Returns every id that any of the checkpoint's files gives, less placeholders such as -1.

    No one file is enough. Qwen3.5's config has only the end of a document, and only its tokenizer
    has the end of a turn.
    """
    settings, vocab_size = origin.settings, config.vocab_size
    tokenizer = tuple(each for each in origin.companions if each[0] in _NAMING + _NUMBERING)
    found = *configured_ids(origin, name), *_tokenizer_ids(tokenizer, name)
    ids = [each for each in found if each is not None]
    if not ids and name not in settings:
        ids = [config.MODEL_TYPES[settings["model_type"]].defaults.get(name)]
    return list(dict.fromkeys(each for each in ids if type(each) is int and 0 <= each < vocab_size))


def configured_ids(origin: OriginalFiles, name: str) -> list[Any]:
    """Returns what the generation settings and the config say, which is all transformers reads."""
    files, settings = dict(origin.companions), origin.settings
    generation = _parse(GENERATION_CONFIG, files.get(GENERATION_CONFIG, b"{}"))
    values = [each.get(name) for each in (generation, settings, settings.get("text_config") or {})]
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


@functools.lru_cache(maxsize=8)  # Every `generate` asks, and a tokenizer.json has megabytes.
def _tokenizer_ids(companions: tuple[tuple[str, bytes], ...], name: str) -> tuple[int | None, ...]:
    files = dict(companions)
    naming = [_parse(file, files[file]) for file in _NAMING if file in files]
    tokens = (each.get(key) for each in naming for key in _KEYS[name])
    texts = (token.get("content") if isinstance(token, dict) else token for token in tokens)
    ids: dict[str, int | None] = dict.fromkeys(text for text in texts if isinstance(text, str))
    for file in _NUMBERING:
        if file in files and None in ids.values():
            known = _vocabulary(file, _parse(file, files[file]))
            ids = {text: known.get(text) if each is None else each for text, each in ids.items()}
    return tuple(ids.values())


def _vocabulary(file: str, contents: dict[str, Any]) -> dict[str, int]:
    if file == "tokenizer_config.json":
        added = contents.get("added_tokens_decoder") or {}
        return {token["content"]: int(number) for number, token in added.items()}
    if file != "tokenizer.json":
        return contents
    vocabulary = (contents.get("model") or {}).get("vocab") or {}
    if isinstance(vocabulary, list):  # A unigram model lists each piece with its score.
        vocabulary = {text: number for number, (text, _) in enumerate(vocabulary)}
    return vocabulary | {each["content"]: each["id"] for each in contents.get("added_tokens") or ()}


def _parse(
    file: str, data: bytes, instead: str = "`eos_token_id` and `pad_token_id`"
) -> dict[str, Any]:
    try:
        return parse_json(f"The checkpoint's {file}", data)
    except ValueError as error:
        raise ValueError(f"{error} Or pass {instead}.") from error
