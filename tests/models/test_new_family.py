"""The family in docs/new_family.md works, with nothing but its own files and its line."""

import re
import sys
import types

import jax
import numpy as np
import pytest

from fusedjax import linear_log_probs, models, pack
from fusedjax.models import families
from tests.models.helpers import assert_close, random_tokens, tiny_model
from tests.test_docs import examples, read, run

PAGE = "docs/new_family.md"

pytest.importorskip("safetensors")


@pytest.fixture
def toy_tests(monkeypatch):
    """Makes each block the module that its first line names, and returns the last."""
    for source in examples(PAGE):
        module = types.ModuleType(re.match(r"\s*# (\S+)\.py\n", source)[1].replace("/", "."))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        run(PAGE, source, vars(module))
    line = re.search(r'^"(fusedjax\..*)",$', read(PAGE), re.MULTILINE)[1]
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, line))
    return module


def test_the_new_family_passes_its_tests(toy_tests, tmp_path):
    toy_tests.test_packed_rows_and_a_cache_match_a_plain_call()
    toy_tests.test_a_save_has_the_checkpoints_names_and_loads(tmp_path)


def test_a_mixer_that_does_not_read_packings_refuses_one(toy_tests):
    with pytest.raises(NotImplementedError, match="able to read a packing"):
        tiny_model(**toy_tests.TOY)(pack([[1, 2], [1, 3]], length=3))


def test_the_new_family_samples_after_padded_prompts(toy_tests):
    model, is_real = tiny_model(**toy_tests.TOY), np.array([[1, 1, 1], [0, 1, 1]])
    tokens, _, log_probs = models.generate(
        model, random_tokens(2, 3), jax.random.key(0), max_new_tokens=2, segment_ids=is_real
    )
    segment_ids = np.pad(is_real, ((0, 0), (0, 2)), constant_values=1)
    hidden = toy_tests.call(model, tokens, segment_ids=segment_ids)
    assert_close(log_probs[:, 3:], linear_log_probs(hidden[:, 2:-1], model.head, tokens[:, 3:]))
