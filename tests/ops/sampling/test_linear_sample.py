import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from jax.sharding import AxisType

import fusedjax
import torch_ref
from fusedjax import Axes, Head
from fusedjax.ops.sampling import api as drawing
from tests.models.helpers import shapes_in
from tests.parity import assert_close

KEY = jax.random.key(0)
PROBABILITIES = np.array([0.1, 0.4, 0.0, 0.05, 0.3, 0.15], np.float32)
with np.errstate(divide="ignore"):
    LOGITS = np.log(PROBABILITIES) + 2
# The options, and the tokens that they keep
FILTERS = {
    "none": ({}, [0, 1, 3, 4, 5]),
    "hot": ({"temperature": 2.0}, [0, 1, 3, 4, 5]),
    "top_k": ({"temperature": 0.5, "top_k": 3}, [1, 4, 5]),
    "a large top_k": ({"top_k": 99}, [0, 1, 3, 4, 5]),
    "a whole top_p": ({"top_p": 1.0}, [0, 1, 3, 4, 5]),
    "top_p below": ({"top_p": 0.69}, [1, 4]),
    "top_p above": ({"top_p": 0.71}, [1, 4, 5]),
    # At a temperature of 1, these two hold only 0.7.
    "cold top_p": ({"temperature": 0.5, "top_p": 0.8}, [1, 4]),
    # They hold 0.82 of what the top three do.
    "top_k and top_p": ({"top_k": 3, "top_p": 0.8}, [1, 4]),
    "min_p": ({"min_p": 0.3}, [1, 4, 5]),
    "top_p and min_p": ({"top_p": 0.8, "min_p": 0.3}, [1, 4, 5]),
    "suppressed": ({"suppress_tokens": [1, 3]}, [0, 4, 5]),
    "suppressed top_k": ({"suppress_tokens": [1], "top_k": 2}, [4, 5]),
    "penalty": (
        {"repetition_penalty": 3.0, "previous_tokens": [1, -1, 0, 1], "top_k": 3},
        [1, 4, 5],
    ),
}


def from_logits(lib, logits, rows, key=KEY, **options):
    """Draws from the same logits in each row."""
    if "previous_tokens" in options:
        options["previous_tokens"] = np.tile(options["previous_tokens"], (rows, 1))
    head = Head(np.zeros((1, len(logits)), np.float32), np.float32(logits))
    return lib.linear_sample(np.zeros((rows, 1), np.float32), head, key, **options)


def reference(logits, previous_tokens=None, **options):
    previous = None if previous_tokens is None else torch.tensor(previous_tokens)
    logits = torch.tensor(np.float64(logits))
    return torch_ref.sampling_probabilities(logits, previous_tokens=previous, **options).numpy()


def assert_drawn_from(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    kept = probabilities > 0
    assert scipy.stats.chisquare(counts[kept], len(tokens) * probabilities[kept]).pvalue > 1e-3


@pytest.mark.wide(4)
@pytest.mark.parametrize("name", FILTERS)
def test_draws_pass_a_chi_squared_test(api, name):
    options, kept = FILTERS[name]
    # The interpreter takes a filter's rows one at a time.
    is_slow = api.implementation == "triton" and jax.default_backend() == "cpu"
    tokens, log_probs = from_logits(api, LOGITS, 150 if is_slow else 50_000, **options)
    assert np.unique(tokens).tolist() == kept
    assert_drawn_from(tokens, reference(LOGITS, **options))
    whole = reference(LOGITS, temperature=options.get("temperature", 1.0))
    assert_close(log_probs, np.log(whole[tokens]))


def test_rare_tokens_of_a_long_vocabulary_get_their_share_and_rows_are_independent():
    logits = np.linspace(0, -4, 512)
    tokens = np.asarray(from_logits(fusedjax, logits, 40_000)[0])
    probabilities = reference(logits)
    assert_drawn_from(tokens, probabilities)
    coarse = probabilities.reshape(8, -1).sum(1)
    assert_drawn_from(tokens[::2] // 64 * 8 + tokens[1::2] // 64, np.outer(coarse, coarse).ravel())


def test_the_reference_is_transformers_processors_in_order():
    rng = np.random.default_rng(0)
    logits, previous = 3 * rng.standard_normal((5, 300)), rng.integers(300, size=(5, 90))
    processors = transformers.LogitsProcessorList([
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.SuppressTokensLogitsProcessor(range(0, 300, 7)),
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(60),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.05),
    ])  # fmt: skip
    want = processors(torch.tensor(previous), torch.tensor(logits)).softmax(-1)
    options = {"temperature": 1.5, "top_k": 60, "top_p": 0.9, "min_p": 0.05}
    got = reference(
        logits, previous, repetition_penalty=1.3, suppress_tokens=range(0, 300, 7), **options
    )
    assert_close(got, want, 1e-12)


def assert_filter_only_removes_tokens(api, hidden, head, **options):
    """The noise is fixed, so the draw is the unfiltered one with the dropped tokens banned."""
    tokens, _ = api.linear_sample(hidden, head, KEY, **options)
    logits = np.float64(hidden) @ np.float64(head)
    temperature = options.get("temperature", 1.0)
    kept = np.float32(np.where(reference(logits, **options) > 0, logits, -1e30))
    identity = np.eye(len(hidden), dtype=np.float32)
    want, _ = api.linear_sample(identity, kept, KEY, temperature=temperature)
    np.testing.assert_array_equal(tokens, want)


@pytest.mark.wide(4)
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 900},
        {"top_p": 1e-9},
        {"top_p": 0.6, "temperature": 3.0},
        {"top_k": 70, "top_p": 0.7, "min_p": 0.1, "temperature": 2.0},
    ],
    ids=str,
)
def test_filters_keep_what_a_sort_does(api, options, has_ties):
    rng = np.random.default_rng(0)
    hidden, head = (
        rng.standard_normal((12, 4), np.float32),
        rng.standard_normal((4, 1031), np.float32),
    )
    if has_ties:
        hidden, head = hidden.round(), head.round()
    assert_filter_only_removes_tokens(api, hidden, head, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"top_k": 50}, {"top_p": 0.95}, {"top_k": 9000}], ids=str)
@pytest.mark.parametrize(("rows", "vocab"), [(128, 151_936), (3, 50_257)])
def test_both_implementations_draw_the_same_at_real_sizes(options, rows, vocab):
    hidden = jax.random.normal(KEY, (rows, 512), jnp.bfloat16)
    head = jax.random.normal(jax.random.key(1), (512, vocab), jnp.bfloat16) / 8
    for each in (head, Head.tied(head.T)):
        got, want = (
            fusedjax.linear_sample(hidden, each, KEY, **options, implementation=name)
            for name in ("triton", "xla")
        )
        np.testing.assert_array_equal(got[0], want[0])
        assert_close(got[1], want[1])


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}], ids=str)
def test_both_implementations_draw_the_same(options):
    rng = np.random.default_rng(0)
    hidden, table = rng.standard_normal((2, 20, 9), np.float32), rng.standard_normal((700, 9))
    table[650:] = np.nan
    head = Head.tied(
        np.float32(table), np.float32(table[:, 0]), scale=0.7, softcap=4.0, vocab_size=650
    )
    got, want = (
        fusedjax.linear_sample(hidden, head, KEY, temperature=1.3, **options, implementation=name)
        for name in ("triton", "xla")
    )
    np.testing.assert_array_equal(got[0], want[0])
    assert_close(got[1], fusedjax.linear_log_probs(hidden, head, got[0], temperature=1.3))


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}], ids=str)
def test_no_temperature_overflows(api, options):
    for temperature, probability in ((0.0, 0.4), (1e-37, 1.0)):
        tokens, log_probs = from_logits(api, LOGITS + 100, 3, temperature=temperature, **options)
        assert (tokens == 1).all()
        np.testing.assert_allclose(np.exp(log_probs), probability, rtol=1e-4)
    tokens, log_probs = from_logits(api, LOGITS, 20, temperature=1e37, **options)
    assert 2 not in tokens
    assert len(np.unique(tokens)) > 3
    np.testing.assert_allclose(np.exp(log_probs), 0.2, rtol=1e-4)


@pytest.mark.wide(4)
@pytest.mark.parametrize("options", [{}, {"top_k": 3, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("logits", [[1, np.nan, 2, 3], [1, np.inf, 2, 3], 4 * [-np.inf]], ids=str)
def test_logits_that_are_no_distribution_give_nan_and_a_valid_id(api, options, logits):
    tokens, log_probs = from_logits(api, logits, 2, **options)
    assert np.isin(tokens, range(4)).all()
    assert np.isnan(log_probs).all()


def test_traced_settings_out_of_range_give_nan(api):
    draw = jax.jit(lambda options: from_logits(api, LOGITS, 2, previous_tokens=[0], **options)[1])
    good = {"temperature": 1.0, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.1}
    assert np.isfinite(draw(good)).all()
    for name in good:
        for value in (-1.0, np.inf, np.nan):
            assert np.isnan(draw(good | {name: value})).all(), (name, value)


def test_traced_ids_out_of_range_give_nan():
    def draw(suppressed, previous):
        options = {"suppress_tokens": suppressed, "previous_tokens": previous}
        head = np.ones((1, 5))
        return fusedjax.linear_sample(np.ones((2, 1)), head, KEY, repetition_penalty=2, **options)

    assert np.isnan(jax.jit(draw)([5], np.array([[0], [4]]))[1]).all()
    assert np.isnan(jax.jit(draw)([4], np.array([[5], [4]]))[1]).tolist() == [True, False]


def test_a_row_with_its_own_key_draws_as_it_would_alone():
    keys, head = jax.random.split(KEY, (2, 3)), np.zeros((1, 1000), np.float32)
    tokens, _ = fusedjax.linear_sample(np.ones((2, 3, 1)), head, keys)
    alone = jax.vmap(lambda key: fusedjax.linear_sample(np.ones(1), head, key)[0])(keys.ravel())
    np.testing.assert_array_equal(tokens.ravel(), alone)
    assert len(np.unique(tokens)) == 6
    assert fusedjax.linear_sample(np.ones((2, 0, 1)), head, KEY)[1].shape == (2, 0)


def test_the_kernel_stores_no_logits_and_nothing_sorts():
    def traced(**options):
        draw = functools.partial(fusedjax.linear_sample, key=KEY, **options)
        return jax.make_jaxpr(draw)(jnp.ones((64, 8)), jnp.ones((8, 9000))).jaxpr

    assert (64, 9000) not in shapes_in(traced(implementation="triton", suppress_tokens=[1]))
    for name in ("xla", "triton"):
        filtered = traced(implementation=name, top_k=9, top_p=0.5)
        assert not [*shapes_in(filtered, "sort"), *shapes_in(filtered, "top_k")]


def test_many_rows_go_in_chunks(monkeypatch):
    options = {"repetition_penalty": 2.0, "previous_tokens": [1]}
    want = from_logits(fusedjax, LOGITS, 23, **options)
    monkeypatch.setattr(drawing, "MOST_LOGITS", 5 * len(LOGITS))
    drawing.draw.clear_cache()
    jaxpr = jax.make_jaxpr(lambda: from_logits(fusedjax, LOGITS, 23, **options))()
    assert (23, len(LOGITS)) not in shapes_in(jaxpr.jaxpr)
    assert_close(from_logits(fusedjax, LOGITS, 23, **options), want)
    drawing.draw.clear_cache()


@pytest.mark.wide(3)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_mesh_draws_what_one_device_does(api, kind, is_filtered):
    if api.implementation == "triton" and jax.default_backend() != "cpu":
        pytest.skip("needs several devices")
    rng = np.random.default_rng(0)
    hidden, kernel = (
        rng.standard_normal((6, 8), np.float32),
        rng.standard_normal((8, 52), np.float32),
    )
    options = {"suppress_tokens": range(10, 30)}
    if is_filtered:
        previous = rng.integers(45, size=(6, 30))
        options |= {"top_p": 0.8, "repetition_penalty": 2.0, "previous_tokens": previous}
    want = api.linear_sample(hidden, Head(kernel, vocab_size=45), KEY, **options)
    mesh = jax.make_mesh((2, 4), ("data", "model"), 2 * (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        hidden, kernel = jax.device_put((hidden, kernel), (jax.P("data"), jax.P(None, "model")))
        head = Head(kernel, vocab_size=45, axes=Axes(batch="data", vocab="model"))
        got = api.linear_sample(hidden, head, KEY, **options)
    np.testing.assert_array_equal(got[0], want[0])
    assert_close(got[1], want[1])


def test_float64_stays_and_a_gradient_is_refused():
    with jax.enable_x64(True):
        tokens, log_probs = fusedjax.linear_sample(np.ones(1), np.log([[0.3, 0.7]]), KEY, top_k=1)
    assert (tokens.dtype, int(tokens)) == (jnp.int32, 1)
    assert_close(log_probs, np.log(0.7), 1e-14)
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        jax.grad(lambda x: fusedjax.linear_sample(x, np.ones((1, 2)), KEY)[1])(jnp.ones(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": jax.random.split(KEY, 3)}, r"one for each row, \(2,\)"),
        ({"repetition_penalty": 1.2}, "go together"),
        ({"repetition_penalty": 1.2, "previous_tokens": [1, 2]}, r"\[\.\.\., count\]"),
        ({"suppress_tokens": [[1]]}, "a list of ids"),
        ({"suppress_tokens": [-1]}, "from 0 to 4. Received -1"),
        ({"repetition_penalty": 1.2, "previous_tokens": [[1], [5]]}, "below 5. Received 5"),
    ],
)
def test_bad_inputs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fusedjax.linear_sample(np.ones((2, 3)), np.ones((3, 5)), **{"key": KEY} | options)
