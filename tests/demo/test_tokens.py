import json

import numpy as np
import pytest

from fusedjax.demo._harness import tokens
from fusedjax.demo._harness.errors import DemoError


def test_words_past_the_vocabulary_are_spelled_in_bytes():
    ids = tokens.encode_words(" to be to be to é", vocab_size=258)
    assert ids.tolist() == [256, 257, 256, 257, 256, *" é".encode()]


@pytest.mark.parametrize(("size", "held_rows"), [(16, 1), (170, 2), (1000, 4)])
def test_held_out_tokens_are_never_trained_on(size, held_rows):
    train, held_out = tokens.hold_out(np.arange(size), rows=4, length=8)
    assert held_out.shape == (held_rows, 8)
    assert sorted([*train, *held_out.ravel()]) == list(range(size))
    seen = np.stack(list(tokens.batches(train, steps=50, rows=4, length=8)))
    assert seen.shape == (50, 4, 8)
    assert not np.isin(seen, held_out).any()


def test_a_pretrained_tokenizer_encodes_everything_and_must_fit_the_model():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
    last_use = {"truncation": truncation, "padding": padding}
    saved = json.dumps(json.loads(tokenizer.to_str()) | last_use).encode()
    assert tokens.encode_pretrained("abba", saved, vocab_size=2).tolist() == [0, 1, 1, 0]
    with pytest.raises(DemoError, match="below the model's 1"):
        tokens.encode_pretrained("abba", saved, vocab_size=1)
    for damaged in (saved[:-9], b"[]", b"{}", saved.replace(b"BPE", b"Unheard")):
        with pytest.raises(DemoError, match="cannot be read"):
            tokens.encode_pretrained("abba", damaged, vocab_size=2)
