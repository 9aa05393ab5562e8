"""`pack`, against what a batch's own sequences say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import pack
from fusedjax._base.trees import Trees, most_cuts, most_open_forks
from fusedjax.ops.delta_rule.pieces import find_pieces
from tests.ops.packing.forests import binary_tree, distinct_tokens, groups, random_batch


def used(packing):
    return (packing.ends >= 0).sum(1).tolist()


def assert_sound(packing, tokens, segment_ids=None):
    """Each token of the batch has a place, whose path from the root is its own sequence so far."""
    segment_ids = np.ones_like(tokens) if segment_ids is None else segment_ids
    (rows, length), places = packing.tokens.shape, packing.places
    assert np.array_equal(places >= 0, segment_ids != 0)
    assert np.array_equal(packing.tokens.ravel()[places][places >= 0], tokens[places >= 0])
    flat_parents = np.where(packing.parents < 0, -1, packing.parents + length * np.c_[:rows])
    goes_on = (segment_ids == np.roll(segment_ids, 1, -1)) & (np.arange(tokens.shape[-1]) > 0)
    before = np.where(goes_on, np.roll(places, 1, -1), -1)
    assert np.array_equal(flat_parents.ravel()[places][places >= 0], before[places >= 0])
    is_real = packing.ends >= 0
    assert np.array_equal(places.ravel()[packing.origins[is_real]], np.flatnonzero(is_real))
    for row, size in enumerate(used(packing)):
        parents, ends, counts = packing.parents[row, :size], np.arange(size), np.ones(size, int)
        assert is_real[row, :size].all()
        for token in np.flatnonzero(parents >= 0)[::-1]:
            ends[parents[token]] = max(ends[parents[token]], ends[token])
            counts[parents[token]] += counts[token]
        assert np.array_equal(packing.ends[row, :size], ends)
        assert np.array_equal(ends - np.arange(size) + 1, counts)  # Depth first
        depths = np.where(parents < 0, 0, packing.positions[row, parents] + 1)
        assert np.array_equal(packing.positions[row, :size], depths)
        is_branch = (parents >= 0) & (parents != np.arange(size) - 1)
        assert is_branch.sum() + len(set(parents[is_branch])) <= most_cuts(length)


@pytest.mark.parametrize("seed", range(40))
def test_any_batch_in_any_rows(seed):
    shape = {"rows": 1 + seed, "vocab": (2, 50)[seed % 2], "most_documents": 1 + seed % 3}
    tokens, segment_ids = random_batch(seed, **shape)
    for length in (40, 57, 200):
        fewest = pack(tokens, length=length, segment_ids=segment_ids)
        assert_sound(fewest, tokens, segment_ids)
        for rows in (len(fewest.tokens), len(fewest.tokens) + 2):
            packing = pack(tokens, length=length, rows=rows, segment_ids=segment_ids)
            assert packing.tokens.shape == (rows, length)
            assert_sound(packing, tokens, segment_ids)


@pytest.mark.parametrize("seed", range(20))
def test_with_room_each_prefix_is_there_once(seed):
    tokens, segment_ids = random_batch(seed, rows=8)
    distinct = distinct_tokens(tokens, segment_ids)
    assert used(pack(tokens, length=distinct, segment_ids=segment_ids)) == [distinct]


def test_groups_are_found_in_any_order_and_spread_evenly():
    tokens = np.random.default_rng(0).permutation(groups(16, 8, 64, 32))
    assert used(pack(tokens, length=4 * 320)) == 4 * [4 * 320]
    assert used(pack(tokens, length=4 * 320, rows=8)) == 8 * [2 * 320]


def test_a_first_token_that_all_rows_share_does_not_unbalance_them():
    tokens = np.pad(groups(8, 8, 64, 32), ((0, 0), (1, 0)), constant_values=7)
    assert used(pack(tokens, length=1024, rows=8)) == 8 * [321]


@pytest.mark.parametrize(("group", "prompt"), [(8, 3), (16, 20), (16, 100), (32, 200)])
def test_a_row_for_each_group_fits_though_completions_start_alike(group, prompt):
    tokens = groups(4, group, prompt, 32)
    tokens[:, prompt : prompt + 5] = np.random.default_rng(0).integers(2, size=(len(tokens), 5))
    assert_sound(pack(tokens, length=prompt + group * 32, rows=4), tokens)


def test_a_tree_too_large_for_a_row_repeats_its_trunk():
    tokens = groups(1, 8, 64, 32)
    packing = pack(tokens, length=64 + 7 * 32)
    assert used(packing) == 2 * [64 + 4 * 32]
    assert_sound(packing, tokens)


def test_trees_are_split_if_that_saves_a_row():
    tokens = groups(3, 8, 8, 32)
    assert used(pack(tokens, length=440, rows=3)) == 3 * [264]
    assert len(pack(tokens, length=440).tokens) == 2


def test_a_system_prompt_does_not_spoil_the_fit():
    """Filled in sorted order, these would take a third more rows."""
    rng = np.random.default_rng(0)
    sizes = rng.permutation([*range(2, 99), *range(2, 99)])
    tokens = np.concatenate([np.full((194, 70), 7), np.c_[:194].repeat(100, 1)], 1)
    packing = pack(tokens, length=170, segment_ids=np.arange(170) < 70 + sizes[:, None])
    assert used(packing) == 97 * [170]


def test_short_prefixes_are_repeated_when_forks_would_run_out():
    tokens = np.concatenate([np.zeros((200, 1), int), np.c_[:200].repeat(4, 1)], 1)
    packing = pack(tokens, length=1000)
    assert used(packing) == [1000]
    assert_sound(packing, tokens)


@pytest.mark.parametrize(
    "tokens", [binary_tree(5, 40), np.tri(20, dtype=int).repeat(9, 1), 1 - np.tri(20, dtype=int)]
)
def test_the_stack_of_open_forks_is_tall_enough(tokens):
    packing = pack(tokens, length=4096)
    trees = Trees(packing.positions, packing.parents, packing.ends)
    highest = jax.jit(find_pieces, static_argnums=1)(trees, 64).writes.max()
    assert 0 <= highest < np.log2(len(tokens)) <= most_open_forks(4096)


@pytest.mark.parametrize("shape", [(7,), (2, 2, 7), (0, 7), (2, 0)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.uint64])
def test_any_leading_axes_and_integers(shape, dtype):
    tokens = np.random.default_rng(0).integers(1, 3, shape).astype(dtype)
    packing = pack(tokens, length=9)
    assert np.array_equal(packing.unpack(packing.tokens), tokens)
    gradient = jax.grad(lambda x: packing.unpack(x).sum())(jnp.ones(packing.tokens.shape))
    assert gradient.sum() == tokens.size


@pytest.mark.parametrize("dtype", [bool, np.float32, jnp.bfloat16])
def test_an_attention_mask_marks_the_padding(dtype):
    mask = jnp.array([[0, 1, 1], [1, 1, 0], [0, 0, 0]], dtype)
    packing = pack(jnp.array([[9, 5, 6], [5, 6, 8], [1, 2, 3]]), length=3, segment_ids=mask)
    assert packing.tokens.tolist() == [[5, 6, 0]]
    assert packing.unpack(packing.tokens).tolist() == [[0, 5, 6], [5, 6, 0], [0, 0, 0]]


def test_a_huge_id_does_not_wrap_round():
    assert pack(np.array([2**32 + 5]), length=1).tokens.item() == 2**31 - 1


@pytest.mark.parametrize(
    ("tokens", "options", "error", "message"),
    [
        ([[1, 2, 3], [4, 5, 6]], {"length": 2}, ValueError, "3 tokens and is in row 0.*length=3"),
        (np.c_[:5].repeat(3, 1), {"rows": 2}, ValueError, "5 rows of 4.*rows=5 or length=9"),
        ([[1, 2], [3]], {}, ValueError, "different lengths. Pad"),
        ([[1.0]], {}, TypeError, "must be integers"),
        (3, {}, TypeError, "must be integers"),
        ([[1]], {"segment_ids": [1, 1]}, ValueError, "the tokens' shape"),
        ([[1]], {"length": 0}, ValueError, "length"),
        ([[1]], {"rows": 0}, ValueError, "rows"),
        ([[1]], {"vision": np.ones(3)}, TypeError, "prepare_vision"),
    ],
)
def test_errors(tokens, options, error, message):
    with pytest.raises(error, match=message):
        pack(tokens, **{"length": 4} | options)


def test_it_says_that_it_cannot_be_traced():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda tokens: pack(tokens, length=4))(jnp.ones((1, 2), int))
