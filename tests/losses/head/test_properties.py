"""Seeded searches over shapes, masks and chunk sizes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedjax
import torch_ref
from tests.losses.head.problems import make_head, make_logits, make_problem
from tests.parity import assert_parity

shapes = st.lists(st.integers(1, 7), max_size=3).map(tuple)
seeds = st.integers(0, 2**16)
vocabs = st.sampled_from([2, 15, 16, 129, 256, 300])
densities = st.sampled_from([0.0, 0.1, 0.5, 1.0])
chunk_sizes = st.none() | st.integers(1, 50)


def ragged(constants, density, seed):
    shape = constants["labels"].shape
    return constants | {"where": np.asarray(np.random.default_rng(seed).random(shape) < density)}


@pytest.mark.wide
@given(shapes, st.integers(1, 70), vocabs, densities, chunk_sizes, st.booleans(), seeds)
def test_linear_cross_entropy(api, shape, features, vocab, density, chunk_size, tied, seed):
    inputs, constants = make_problem(shape=shape, features=features, vocab=vocab, seed=seed)

    def call(lib, hidden, kernel, bias, **rest):
        head = make_head(lib, kernel, bias, tied=tied)
        return lib.linear_cross_entropy(hidden, head, chunk_size=chunk_size, **rest)

    assert_parity(api, call, inputs, ragged(constants, density, seed))


@pytest.mark.wide
@given(shapes, st.integers(1, 70), vocabs, densities, chunk_sizes, st.booleans(), seeds)
def test_linear_log_probs(api, shape, features, vocab, density, chunk_size, tied, seed):
    inputs, constants = make_problem(shape=shape, features=features, vocab=vocab, seed=seed)

    def call(lib, hidden, kernel, bias, **rest):
        head = make_head(lib, kernel, bias, tied=tied)
        return lib.linear_log_probs(
            hidden, head, return_entropy=True, chunk_size=chunk_size, **rest
        )

    assert_parity(api, call, inputs, ragged(constants, density, seed))


@pytest.mark.wide
@given(shapes, vocabs, densities, st.sampled_from(["mean", "sum", "none"]), seeds)
def test_cross_entropy(api, shape, vocab, density, reduction, seed):
    inputs, constants = make_logits(shape=shape, vocab=vocab, seed=seed)

    def call(lib, **arrays):
        return lib.cross_entropy(**arrays, reduction=reduction)

    assert_parity(api, call, inputs, ragged(constants, density, seed))


@settings(max_examples=30)
@given(st.integers(0, 2), st.integers(0, 6), st.booleans(), st.booleans(), seeds)
def test_shift_labels(rows, length, is_packed, is_masked, seed):
    rng = np.random.default_rng(seed)
    arrays = {"tokens": rng.integers(50, size=(rows, length))}
    if is_packed:
        arrays["segment_ids"] = rng.integers(3, size=(rows, length))
    if is_masked:
        arrays["where"] = rng.integers(2, size=(rows, length))
    expected = torch_ref.shift_labels(**{name: torch.tensor(each) for name, each in arrays.items()})
    np.testing.assert_array_equal(fusedjax.shift_labels(**arrays), expected.numpy())
