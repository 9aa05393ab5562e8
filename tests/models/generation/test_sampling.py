import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax.models._generation import sampling

sample = jax.jit(sampling.sample, static_argnums=3)
PROBABILITIES = np.array([0.1, 0.4, 0.0, 0.05, 0.3, 0.15], np.float32)
with np.errstate(divide="ignore"):
    LOGITS = np.tile(np.log(PROBABILITIES) + 3, (20_000, 1))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1.0, None, None, [0, 1, 3, 4, 5]),
        (2.0, None, None, [0, 1, 3, 4, 5]),
        (0.5, 3, None, [1, 4, 5]),
        (1.0, 99, None, [0, 1, 3, 4, 5]),
        (1.0, None, 1.0, [0, 1, 3, 4, 5]),
        (1.0, None, 0.69, [1, 4]),
        (1.0, None, 0.71, [1, 4, 5]),
        (1.0, None, 1e-9, [1]),
        (0.5, None, 0.8, [1, 4]),  # At a temperature of 1, these two hold only 0.7.
        (1.0, 3, 0.8, [1, 4]),  # They hold 0.82 of what the top three do.
    ],
)
def test_frequencies_and_log_probs(temperature, top_k, top_p, kept):
    tokens, log_probs = sample(LOGITS, jax.random.key(0), temperature, top_k, top_p)
    tempered = PROBABILITIES ** (1 / temperature)
    assert np.unique(tokens).tolist() == kept
    frequencies = np.bincount(tokens)[kept] / len(tokens)
    np.testing.assert_allclose(frequencies, tempered[kept] / tempered[kept].sum(), atol=0.012)
    np.testing.assert_allclose(np.exp(log_probs), (tempered / tempered.sum())[tokens], rtol=1e-5)


@pytest.mark.parametrize(("temperature", "probability"), [(0.0, 0.4), (1e-37, 1.0)])
def test_no_temperature_or_almost_none_takes_the_likeliest(temperature, probability):
    tokens, log_probs = sample(LOGITS + 100, jax.random.key(0), temperature, None, None)
    assert (tokens == 1).all()
    np.testing.assert_allclose(np.exp(log_probs), probability, rtol=1e-4)


def test_the_nucleus_is_what_a_sort_finds():
    logits = np.random.default_rng(0).standard_normal((7, 1031), np.float32) * 3
    probabilities = np.asarray(jax.nn.softmax(logits), np.float64)
    ordered = -np.sort(-probabilities)
    smallest = ordered[np.arange(7), (ordered.cumsum(1) < 0.9).sum(1)]
    got = sampling._nucleus(logits, jnp.float32(0.9))
    np.testing.assert_array_equal(got, probabilities >= smallest[:, None])


@pytest.mark.parametrize(("temperature", "top_p"), [(-1.0, 0.5), (np.inf, 0.5), (1.0, 1.5)])
def test_a_traced_setting_out_of_range_gives_nan(temperature, top_p):
    assert np.isnan(sample(LOGITS, jax.random.key(0), temperature, None, top_p)[1]).all()
