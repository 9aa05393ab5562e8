from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax._core.sequences import sequence_ends, sequence_starts
from fusedjax.models import hardware
from fusedjax.models.attention import causal_attention
from fusedjax.models.blockwise_attention import blockwise_attention
from tests.models.helpers import assert_close

# Sequences that cross blocks, an id that comes back, and padding at both ends.
SEGMENTS = np.array([[1] * 37, [0] * 3 + [4] * 18 + [2] * 1 + [4] * 10 + [0] * 5])


def visible(segment_ids):
    batch, length = segment_ids.shape
    mask = np.zeros((batch, length, length), bool)
    for row, query in np.ndindex(batch, length):
        ids, key = segment_ids[row], query
        while key > 0 and ids[query] != 0 and ids[key - 1] == ids[query]:
            key -= 1
        mask[row, query, key : query + 1] = True
    return mask


def reference(query, key, value, mask):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("bqnd,bknd->bnqk", query, key) / np.sqrt(query.shape[-1])
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
    return jnp.einsum("bnqk,bknd->bqnd", weights, value)


def assert_matches_float64(attend, mask, dtype, tolerance, head_dim=8, query_scale=1):
    rng = np.random.default_rng(0)
    query, key, value, cotangent = (
        rng.standard_normal((*mask.shape[:2], heads, head_dim)) for heads in (6, 2, 2, 6)
    )
    arrays = [x.astype(dtype) for x in (query * query_scale, key, value, cotangent)]

    def value_and_grads(fn, query, key, value, cotangent):
        output, vjp = jax.vjp(fn, query, key, value)
        return output, *vjp(cotangent)

    actual = jax.jit(partial(value_and_grads, attend))(*arrays)
    with jax.enable_x64(True):
        run = jax.jit(partial(value_and_grads, partial(reference, mask=mask)))
        expected = jax.device_get(run(*(x.astype(np.float64) for x in arrays)))
    names = "output", "d_query", "d_key", "d_value"
    for name, got, want in zip(names, actual, expected, strict=True):
        assert got.dtype == dtype
        assert_close(got, want, tolerance, name)


@pytest.mark.parametrize(
    ("dtype", "max_block", "tolerance"),
    [
        (jnp.float32, 8, 1e-5),
        (jnp.float32, 64, 1e-5),
        (jnp.bfloat16, 8, 1e-2),
        (jnp.float16, 8, 2e-3),
    ],
)
def test_packed_blocks_match_float64(dtype, max_block, tolerance):
    attend = partial(blockwise_attention, first_key=sequence_starts(SEGMENTS), max_block=max_block)
    assert_matches_float64(attend, visible(SEGMENTS), dtype, tolerance)


def test_both_ways_within_each_frame():
    bounds = {"first_key": sequence_starts(SEGMENTS), "last_key": sequence_ends(SEGMENTS)}
    mask = visible(SEGMENTS) | visible(SEGMENTS).mT
    assert_matches_float64(
        partial(blockwise_attention, **bounds, max_block=8), mask, jnp.float32, 1e-5
    )


def test_scores_too_large_to_exponentiate():
    attend = partial(blockwise_attention, first_key=sequence_starts(SEGMENTS), max_block=8)
    assert_matches_float64(attend, visible(SEGMENTS), jnp.float32, 1e-4, query_scale=60)


def test_window_and_packing_across_default_blocks():
    segments = np.array([[1] * 700 + [2] * 391])
    mask = visible(segments) & ~np.tri(1091, k=-200, dtype=bool)
    attend = partial(causal_attention, starts=sequence_starts(segments), window=200)
    assert_matches_float64(attend, mask, jnp.float32, 1e-5)


def test_vmap_over_rows_with_different_packings():
    def attend_row(*row):
        return blockwise_attention(*(x[None] for x in row), max_block=8)[0]

    def attend(query, key, value):
        return jax.vmap(attend_row)(query, key, value, sequence_starts(SEGMENTS))

    assert_matches_float64(attend, visible(SEGMENTS), jnp.float32, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "expected"),
    [
        (jnp.bfloat16, (1, 128, 2, 64), {}, True),
        (jnp.float16, (1, 128, 2, 64), {"window": 128}, True),
        (jnp.bfloat16, (1, 128, 2, 64), {"window": 127}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"starts": np.zeros((1, 128), np.int32)}, False),
        (jnp.float32, (1, 128, 2, 64), {}, False),
        (jnp.bfloat16, (1, 128, 2, 60), {}, False),
        (jnp.bfloat16, (1, 128, 2, 256), {}, True),
        (jnp.bfloat16, (1, 128, 2, 264), {}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"ends": np.full((1, 128), 127)}, False),
        (jnp.bfloat16, (1, 1, 2, 64), {}, False),
    ],
)
def test_cudnn_gets_only_what_it_computes(monkeypatch, dtype, shape, options, expected):
    calls = []
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    monkeypatch.setattr(hardware, "is_hopper", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k) or a[0])
    x = jax.ShapeDtypeStruct(shape, dtype)
    jax.eval_shape(partial(causal_attention, **options), x, x, x)
    assert calls == [{"is_causal": True, "implementation": "cudnn"}] * expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "length", "head_dim", "tolerance"),
    [
        (jnp.bfloat16, 512, 64, 1e-2),
        (jnp.bfloat16, 512, 256, 1e-2),
        (jnp.bfloat16, 67, 128, 1e-2),
        (jnp.float16, 333, 24, 2e-3),
    ],
)
def test_cudnn_matches_float64(dtype, length, head_dim, tolerance):
    if not hardware.is_ampere_or_newer():
        pytest.skip("cuDNN's flash attention needs Ampere or newer")
    if head_dim > 128 and not hardware.is_hopper():
        pytest.skip("heads this wide need Hopper")
    x = jax.ShapeDtypeStruct((2, length, 2, head_dim), dtype)
    assert "cudnn$fmha" in jax.jit(causal_attention).lower(x, x, x).compile().as_text()
    mask = np.broadcast_to(np.tri(length, dtype=bool), (2, length, length))
    assert_matches_float64(causal_attention, mask, dtype, tolerance, head_dim)
