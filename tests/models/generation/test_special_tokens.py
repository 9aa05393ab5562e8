"""A completion ends wherever any of the checkpoint's files says that a turn does."""

import dataclasses
import json

import numpy as np
import pytest

from fusedjax import models
from fusedjax.models import families
from fusedjax.models._common.origin import OriginalFiles
from fusedjax.models._generation import special_tokens
from tests.models.helpers import TINY, tiny_model

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

END = "<|im_end|>"
NAMED = {"tokenizer_config.json": {"eos_token": END}}


def origin_of(settings, files):
    # With the mark that Notepad puts first.
    encoded = ((name, json.dumps(value).encode("utf-8-sig")) for name, value in files.items())
    return OriginalFiles(json.dumps(settings), tuple(encoded))


def end_ids(settings, files):
    config = dataclasses.replace(families.read_config(settings), vocab_size=131)
    return special_tokens.end_ids(None, origin_of(settings, files), config).tolist()


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config.json": {"eos_token_id": [9, -1]}},
        {
            "tokenizer_config.json": {
                "eos_token": END,
                "added_tokens_decoder": {9: {"content": END}},
            }
        },
        NAMED | {"tokenizer.json": {"added_tokens": [{"id": 9, "content": END}]}},
        NAMED | {"tokenizer.json": {"model": {"vocab": {END: 9}}}},
        NAMED | {"tokenizer.json": {"model": {"vocab": [["a", 0.0]] * 9 + [[END, 0.0]]}}},
        NAMED | {"vocab.json": {END: 9}},
        {"special_tokens_map.json": {"eos_token": {"content": END}}, "added_tokens.json": {END: 9}},
    ],
)
def test_each_file_adds_to_the_configs_end_id(files):
    qwen = {"model_type": "qwen3_5", "text_config": {"eos_token_id": 7}}
    assert sorted(end_ids(qwen, files)) == [7, 9]
    assert end_ids({"model_type": "llama"}, files) == [9]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "qwen3_5_text"])
def test_a_config_with_no_end_id_gets_transformers_default(model_type):
    want = transformers.AutoConfig.for_model(model_type).eos_token_id
    assert end_ids({"model_type": model_type}, {}) == ([] if want is None else [want])
    assert end_ids({"model_type": model_type, "eos_token_id": None}, {}) == []


@pytest.mark.slow
def test_generate_ends_and_pads_as_a_tokenizer_that_transformers_saved_says(tmp_path):
    def generate():
        model = models.from_pretrained(tmp_path)
        return models.generate(model, np.array([[3, 4]]), None, max_new_tokens=4, temperature=0)

    models.save_pretrained(tiny_model(), tmp_path)
    first = int(generate()[0][0, 2])
    words = {f"<{number}>": number for number in range(TINY["vocab_size"])}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<0>")),
        eos_token=f"<{first}>",
        pad_token="<130>",
    ).save_pretrained(tmp_path)
    tokens, mask, _ = generate()
    assert tokens.tolist() == [[3, 4, first, 130, 130, 130]]
    assert mask.sum() == 1
