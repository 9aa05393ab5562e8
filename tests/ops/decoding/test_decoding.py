"""A decoding step against the last token of each whole row, in float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import torch_ref
from fusedjax.ops.decoding.api import choose_decoding, decoding_attention
from fusedjax.ops.decoding.pages import Extras, Options, Pool, Tables
from tests.parity import TOLERANCES, assert_close


class Problem(NamedTuple):
    """`groups` has each prompt's length, and its rows' ages. An age of -1 is an idle slot."""

    groups: tuple = ((37, (0, 16, -1)), (0, (5, 33, 0)), (16, (-1, -1, -1)))
    heads: tuple = (4, 2, 16)
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    pairs: int = 0
    has_norms: bool = False
    is_gated: bool = False
    page: int = 16
    waiting: int = 0  # Rows of each group that hold no slot


PROBLEMS = {
    "plain": Problem(),
    "every option": Problem(
        heads=(3, 1, 24), window=20, softcap=2.0, has_sinks=True, pairs=4, has_norms=True,
        is_gated=True,
    ),
    "rows wait": Problem(window=30, waiting=9),
    "a window of one": Problem(window=1, pairs=8),
    "rings wrap": Problem(((90, (3, 15, 16)), (64, (70, 47, 14))), (1, 1, 16), window=17),
    "one long row": Problem(((150, (90,)),), (2, 1, 8), page=32),
    "a wide group": Problem(((20, (1, 2, 3, -1, 0, 4, 5)),), (7, 1, 8), has_norms=True),
    "many heads": Problem(((20, (1, 2)),), (20, 1, 8)),
}  # fmt: skip
LARGE = {
    "groups": Problem(4 * ((1023, range(0, 512, 64)),), (16, 8, 128), None, None, False, 64, True),
    "one row": Problem(((3000, (2500,)),), (32, 8, 128), pairs=64),
    "gated": Problem(((700, range(40)),), (8, 2, 256), 300, 30.0, True, 32, True, True),
    "odd": Problem(((130, (64, -1, 127)), (1, (1, 0, 300))), (9, 3, 72), pairs=36),
    "widest": Problem(((130, (64, 5)),), (4, 1, 512), pairs=256),
}


def stored(problem, rng, dtype):
    """Returns the tables, a pool that has NaN wherever nothing is held, and each slot's row."""
    page, (_, key_heads, head_dim) = problem.page, problem.heads
    lengths = np.array([length for length, _ in problem.groups], np.int32)
    group_ages = np.array([ages for _, ages in problem.groups], np.int32)
    members = rng.permutation(group_ages.size).reshape(group_ages.shape).astype(np.int32)
    ages = np.empty(members.size, np.int32)
    ages[members] = group_ages
    ring = 10**6 if problem.window is None else -(-(problem.window - 1) // page) + 1
    columns = [min(max(each.max(), 0) // page + 1, ring) for each in (lengths, ages)]
    ids = rng.permutation(len(lengths) * columns[0] + len(ages) * columns[1] + 1).astype(np.int32)
    prompt_pages = ids[: len(lengths) * columns[0]].reshape(len(lengths), -1)
    own_pages = ids[prompt_pages.size : -1].reshape(len(ages), -1)
    pool = np.full((len(ids) * page, 2, key_heads, head_dim), np.nan, dtype)

    def write(table, length):
        tokens = rng.standard_normal((max(length, 0), *pool.shape[1:])).astype(dtype)
        for at, token in enumerate(tokens):
            pool[table[at // page % len(table)] * page + at % page] = token
        table[max(length, 0) // page + 1 :] = -1
        return tokens

    rows = {}
    for table, length, slots in zip(prompt_pages, lengths, members, strict=True):
        prompt = write(table, length)
        rows |= {at: np.concatenate([prompt, write(own_pages[at], ages[at])]) for at in slots}
    members = np.pad(members, ((0, 0), (problem.waiting, 0)), constant_values=-1)
    return Tables(prompt_pages, lengths, members, own_pages, ages), pool, rows


def expected(problem, projected, row, extras, position):
    """Returns one slot's output, and its new key and value."""
    heads, key_heads, head_dim = problem.heads
    projected, row, extras = jax.tree.map(
        lambda each: torch.tensor(np.float64(each)), (projected, row, extras)
    )
    query, key, value = projected.reshape(1, -1, head_dim).tensor_split(
        [-2 * key_heads, -key_heads], 1
    )
    if problem.is_gated:
        query, gate = query[:, ::2], query[:, 1::2]
    if problem.has_norms:
        query, key = (
            torch_ref.rms_norm(each, scale, epsilon=0.1, offset=1.0)
            for each, scale in ((query, extras.query_scale), (key, extras.key_scale))
        )
    if problem.pairs:
        at = torch.tensor([position])
        query, key = (torch_ref.rope(x, at, rotary_dim=2 * problem.pairs) for x in (query, key))
    keys, values = torch.cat([row[:, 0], key]), torch.cat([row[:, 1], value])
    keys, values = (each[-(problem.window or len(each)) :] for each in (keys, values))
    keys, values = (each.repeat_interleave(heads // key_heads, 1) for each in (keys, values))
    scores = 0.3 * torch.einsum("nd,tnd->nt", query[0], keys)
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    sinks = extras.sinks if problem.has_sinks else torch.full((heads,), -torch.inf)
    weights = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
    output = torch.einsum("nt,tnd->nd", weights, values)
    output = output * torch.sigmoid(gate[0]) if problem.is_gated else output
    return output.ravel().numpy(), torch.cat([key, value]).numpy()


def check(api, problem, dtype):
    rng, (heads, key_heads, head_dim) = np.random.default_rng(0), problem.heads
    tables, pool, rows = stored(problem, rng, dtype)
    width = ((1 + problem.is_gated) * heads + 2 * key_heads) * head_dim
    projected = rng.standard_normal((len(rows), width)).astype(dtype)
    projected[tables.ages < 0] = np.nan
    positions = rng.integers(20, size=len(rows))
    radians = positions[:, None] * 1e4 ** -(np.arange(problem.pairs) / max(problem.pairs, 1))
    scales = [0.3 * rng.standard_normal(head_dim, np.float32) for _ in range(2)]
    extras = Extras(
        *(scales if problem.has_norms else (None, None)),
        np.float32(np.stack([np.cos(radians), np.sin(radians)], 1)) if problem.pairs else None,
        rng.standard_normal(heads, np.float32) if problem.has_sinks else None,
    )
    options = Options(
        problem.page, 0.3, problem.window, problem.softcap, problem.is_gated, 0.1, 1.0
    )
    choice = choose_decoding(api.implementation, dtype, head_dim)
    given = Pool(pool[:, 0], pool[:, 1])
    output, after = decoding_attention(choice, options, projected, given, tables, extras)

    assert output.dtype == dtype
    output, after = np.asarray(output), np.stack(after, 1)
    tolerance = 2 * TOLERANCES[jnp.dtype(dtype).name]
    for slot, age in enumerate(tables.ages):
        if age < 0:
            assert not output[slot].any()
            continue
        want, new = expected(problem, projected[slot], rows[slot], extras, positions[slot])
        table = tables.own_pages[slot]
        place = table[age // problem.page % len(table)] * problem.page + age % problem.page
        assert_close((output[slot], after[place]), (want, new), tolerance)
        pool[place] = after[place]
    np.testing.assert_array_equal(np.float32(after), np.float32(pool))


@pytest.mark.wide(6)
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_slot_gets_its_rows_last_token(api, name):
    check(api, PROBLEMS[name], np.float32)


@pytest.mark.wide(2)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision(api, dtype):
    check(api, PROBLEMS["every option"], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_real_sizes(name_implementation, name):
    check(name_implementation("triton"), LARGE[name]._replace(page=64), jnp.bfloat16)
