"""Text to token ids, and token ids to batches."""

import collections
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fusedjax.demo._harness.errors import DemoError
from fusedjax.models._checkpoint.extras import require

_BYTES = 256
_PIECE = re.compile(r" ?\w+| ?[^\w\s]+|\s+")


def encode_words(text: str, vocab_size: int) -> np.ndarray:
    """Gives the commonest words an id each, and spells the others out in bytes."""
    pieces = _PIECE.findall(text)
    commonest = collections.Counter(pieces).most_common(vocab_size - _BYTES)
    ids = {piece: (_BYTES + rank,) for rank, (piece, _) in enumerate(commonest)}
    return np.array([i for piece in pieces for i in ids.get(piece) or piece.encode()], np.int32)


def encode_pretrained(text: str, tokenizer_json: bytes, vocab_size: int) -> np.ndarray:
    tokens = np.array(_load_tokenizer(tokenizer_json).encode(text).ids, np.int32)
    if tokens.max(initial=0) >= vocab_size:
        raise DemoError(
            f"The tokenizer of --model must give ids below the model's {vocab_size}. It gave "
            f"{tokens.max()}. Put the model's own tokenizer.json in its folder."
        )
    return tokens


def _load_tokenizer(tokenizer_json: bytes) -> Any:
    """Works with tokenizers 1, and with the 0.x that transformers asks for."""
    try:
        tokenizers = require("tokenizers", "--model")
    except ImportError as error:
        raise DemoError(str(error)) from error
    try:
        # A saved tokenizer remembers these from its last use.
        settings = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # tokenizers 0.x raises nothing narrower.
        raise DemoError(
            f"The tokenizer.json of --model cannot be read: {error}. Put the model's own "
            "tokenizer.json in its folder."
        ) from error


def hold_out(
    tokens: np.ndarray, rows: int, length: int, multiple: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens to train on, and about `rows` rows or fewer from all through the text.

    Their number is a multiple of `multiple`, so that a mesh can split them.
    """
    if len(tokens) < (least := (1 + multiple) * length):
        held = "a row" if multiple == 1 else f"a row for each of {multiple} devices"
        raise DemoError(
            f"--text must have at least {least} tokens, a row to train on and {held} to hold "
            f"out. It has {len(tokens)}. Pass a longer file."
        )
    available = len(tokens) // length
    count = max(min(available // 10, rows) // multiple, 1) * multiple
    starts = np.linspace(available - 1, 0, count, endpoint=False).astype(int) * length
    held_out = starts[:, None] + np.arange(length)
    return np.delete(tokens, held_out.ravel()), tokens[held_out]


def batches(tokens: np.ndarray, steps: int, rows: int, length: int) -> Iterator[np.ndarray]:
    """Yields `[rows, length]` windows at random places, the same ones on every call."""
    rng = np.random.default_rng(0)
    for _ in range(steps):
        starts = rng.integers(len(tokens) - length + 1, size=(rows, 1))
        yield tokens[starts + np.arange(length)]


def shuffled_pairs(
    rows: Iterable[np.ndarray], seed: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs each row with one that has the same prompt, and the rest in another order.

    Yields `[rows, 2, length]` tokens, and a mask of those after the prompt.
    """
    rng = np.random.default_rng(seed)
    for chosen in rows:
        length = chosen.shape[1]
        prompt, completion = np.split(chosen, [length // 4], axis=1)
        rejected = np.concatenate([prompt, rng.permuted(completion, axis=1)], axis=1)
        pairs = np.stack([chosen, rejected], axis=1)
        yield pairs, np.broadcast_to(np.arange(length) >= length // 4, pairs.shape)
