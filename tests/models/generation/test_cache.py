"""Calls with a cache, against one full pass without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax import attention
from fusedjax.ops.attention.xla_cached import KeyValues, cached_attention
from tests.models.helpers import assert_close, random_tokens, shapes_in, tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@jax.jit
def call(model, tokens=None, **inputs):
    return model(tokens, **inputs)


def in_pieces(model, cache, sizes, **arrays):
    outputs = []
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        piece = {name: array[:, end - size : end] for name, array in arrays.items()}
        hidden, cache = call(model, **piece, cache=cache)
        outputs.append(hidden)
    return np.concatenate(outputs, axis=1), cache


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"num_hidden_layers": 2, "remat": True, "rope_scaling": YARN}, 1e-5),
        ({"model_type": "mistral", "sliding_window": 3}, 1e-5),
        ({"model_type": "qwen3", "head_dim": 10, "dtype": jnp.bfloat16}, 2e-2),
    ],
)
def test_pieces_of_any_size_equal_one_pass(options, tolerance):
    model, tokens = tiny_model(**options), random_tokens(3, 13)
    got, cache = in_pieces(model, model.init_cache(3, 13), [5, 1, 1, 5, 1], tokens=tokens)
    assert got.dtype == model.dtype
    assert_close(got, call(model, tokens), tolerance)
    assert cache.lengths.tolist() == cache.positions.tolist() == [13] * 3


@pytest.mark.slow
def test_padding_anywhere_is_skipped_and_takes_no_room():
    model, documents = tiny_model(model_type="mistral", sliding_window=4), random_tokens(3, 6)
    rows = ["000000111111", "111111000000", "101000011101"]
    mask = np.array([[digit == "1" for digit in row] for row in rows])
    tokens = np.full(mask.shape, -100)
    tokens[mask] = documents.ravel()
    got, _ = in_pieces(model, model.init_cache(3, 6), [4, 4, 4], tokens=tokens, segment_ids=mask)
    assert_close(got[mask], call(model, documents).reshape(18, -1))
    assert not got[~mask].any()


@pytest.mark.slow
def test_a_row_goes_on_from_the_positions_and_embeddings_that_it_was_given():
    model, tokens = tiny_model(), random_tokens(2, 7)
    positions = np.array([[0, 3, 4, 9, 10, 11, 12], [5, 9, 2, 1, 2, 3, 4]])
    embeddings = model.embed_tokens.embedding[...][tokens[:, :4]]
    _, cache = call(
        model, embeddings=embeddings, positions=positions[:, :4], cache=model.init_cache(2, 9)
    )
    got, _ = call(model, tokens[:, 4:], cache=cache)
    whole = call(model, tokens, positions=positions, segment_ids=np.ones_like(tokens))
    assert_close(got, whole[:, 4:])


@pytest.mark.slow
def test_a_cache_can_be_donated_and_its_rows_repeated():
    model, tokens = tiny_model(), random_tokens(3, 6)
    tokens[:, :5] = tokens[0, :5]
    prefill = jax.jit(lambda cache: model(tokens[:1, :5], cache=cache)[1], donate_argnums=0)
    cache = jax.tree.map(lambda x: x.repeat(3, axis=0), prefill(model.init_cache(1, 6)))
    assert_close(call(model, tokens[:, 5:], cache=cache)[0], call(model, tokens)[:, 5:])


@pytest.mark.wide
@pytest.mark.parametrize("window", [None, 5])
def test_attention_over_many_blocks(window):
    rng = np.random.default_rng(0)
    query = rng.standard_normal((2, 23, 4, 6), np.float32)
    key, value = rng.standard_normal((2, 2, 23, 2, 6), np.float32)
    want = attention(query, key, value, window=window)
    # The second row starts late. 23 is prime, so the last block of keys overlaps another.
    slots = np.maximum(np.arange(23) - np.array([[0], [9]]), -1)
    arrays = [np.stack([x[0], np.roll(x[1], 9, axis=0)]) for x in (query, key, value)]
    state, outputs = KeyValues(*np.zeros((2, 2, 2, 23, 6), np.float32)), []
    for piece in (slice(0, 13), slice(13, 14), slice(14, 23)):
        output, state = cached_attention(
            *(x[:, piece] for x in arrays), state, slots[:, piece], window=window, max_block=4
        )
        outputs.append(output)
    got = np.concatenate(outputs, axis=1)
    assert_close(got[0], want[0])
    assert_close(got[1, 9:], want[1, :14])


def test_a_long_prefill_holds_one_block_of_scores():
    model, tokens = tiny_model(), np.ones((1, 8192), np.int32)
    jaxpr = jax.make_jaxpr(lambda: model(tokens, cache=model.init_cache(1, 9000)))()
    assert max(map(np.prod, shapes_in(jaxpr.jaxpr))) == 4 * 512 * 512


def test_overflow_raises_or_gives_nan_in_that_row_alone():
    model, tokens = tiny_model(), random_tokens(2, 9)
    mask = np.arange(9) >= np.array([[0], [5]])
    cache = model.init_cache(2, 4)
    got, full = in_pieces(model, cache, [3, 3, 3], tokens=tokens, segment_ids=mask)
    want = call(model, tokens, segment_ids=mask)
    assert_close(got[0, :4], want[0, :4])
    assert np.isnan(got[0, 4:]).all()
    assert_close(got[1], want[1])

    with pytest.raises(ValueError, match=r"room for 4 tokens.* to 5\. .*`max_length`"):
        model(tokens[:, :1], segment_ids=np.array([[0], [1]]), cache=full)
    with pytest.raises(ValueError, match=r"room for 4 tokens.* to 9\."):
        call(model, tokens, cache=cache)


def test_packed_rows_raise_or_give_nan():
    model, tokens = tiny_model(), random_tokens(2, 3)
    inputs = {"segment_ids": np.array([[1, 1, 2], [1, 1, 0]]), "cache": model.init_cache(2, 4)}
    with pytest.raises(ValueError, match=r"one sequence in each row.*Received 2"):
        model(tokens, **inputs)
    hidden, _ = call(model, tokens, **inputs)
    assert np.isnan(hidden[0, 2]).all()
    assert np.isfinite(hidden[1]).all()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_calls(shape):
    model = tiny_model()
    hidden, cache = call(model, np.zeros(shape, int), cache=model.init_cache(shape[0], 3))
    assert hidden.shape == (*shape, 24)
    assert not cache.lengths.any()


def test_mistakes():
    model, tokens = tiny_model(), random_tokens(2, 3)
    cache = model.init_cache(2, 4)
    mistakes = {
        r"`cache` must come from.*Received tuple": lambda: model(tokens, cache=(tokens, cache)),
        r"\[2, length\]. Received shape \(1, 3\)": lambda: model(tokens[:1], cache=cache),
        r"Received shape \(2,\).*tokens\[:, None\]": lambda: model(tokens[:, 0], cache=cache),
        "2 layers.*Received 1 layers": lambda: tiny_model(num_hidden_layers=2)(tokens, cache=cache),
        "float16.*Received.*float32": lambda: tiny_model(dtype=jnp.float16)(tokens, cache=cache),
        "`max_length` must be at least 1": lambda: model.init_cache(2, 0),
        "`batch` sets array shapes": lambda: model.init_cache((2, 3), 4),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(mistake)
    with pytest.raises(NotImplementedError, match="without `cache`"):
        jax.eval_shape(nnx.grad(lambda model: model(tokens, cache=cache)[0].sum()), model)
