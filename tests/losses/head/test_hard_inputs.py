"""Inputs that are known to trip kernels of this kind, each with its right value."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import Head, shift_labels
from tests.losses.head.problems import make_problem
from tests.parity import Api, assert_close, relative_error


def near(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, np.float32), expected, atol=6e-4)


def ids(*labels):
    return jnp.array(labels)


def test_block_padding_stays_out_of_the_softmax(api):
    logits = jnp.full((1, 3), -10.0)
    near(api.log_probs(logits, ids(0)), [-1.099])
    near(api.linear_log_probs(jnp.ones((1, 1)), logits, ids(0)), [-1.099])


@pytest.mark.wide(2)
def test_logits_are_not_rounded_to_bfloat16(mean_loss):
    hidden = jnp.ones((1, 2), jnp.bfloat16)
    kernel = jnp.array([[20, 20], [0.0625, 0]], jnp.bfloat16)
    near(jax.value_and_grad(mean_loss)(hidden, kernel, ids(0))[0], 0.662)


@pytest.mark.wide
def test_the_gradient_is_not_summed_in_bfloat16(mean_loss):
    # The first chunk gives 16. In bfloat16, adding 1/32 for each other one would change nothing.
    hidden = jnp.array([256] * 2 + [0.5] * 14, jnp.bfloat16)[:, None]
    kernel, labels = jnp.zeros((1, 2), jnp.bfloat16), jnp.zeros(16, jnp.int32)
    near(jax.grad(mean_loss, 1)(hidden, kernel, labels, chunk_size=2), [[-16.25, 16.25]])


def test_a_thousand_chunks_add_up():
    def loss(kernel):
        hidden, labels = jnp.ones((2048, 1), jnp.bfloat16), jnp.zeros(2048, jnp.int32)
        return Api(None).linear_cross_entropy(hidden, kernel, labels, reduction="sum", chunk_size=2)

    near(jax.grad(loss)(jnp.zeros((1, 2), jnp.bfloat16)), [[-1024, 1024]])


def test_entropy_does_not_cancel(api):
    logits = jnp.array([[10000.0, 10001.0]])
    near(api.log_probs(logits, ids(0), return_entropy=True), [[-1.313], [0.582]])
    outputs = api.linear_log_probs(jnp.ones((1, 1)), logits, ids(0), return_entropy=True)
    near(outputs, [[-1.313], [0.582]])


def test_entropy_has_a_gradient(api):
    def from_logits(logits):
        return api.log_probs(logits, ids(0), return_entropy=True)[1][0]

    def from_head(kernel):
        return api.linear_log_probs(jnp.ones((1, 1)), kernel, ids(0), return_entropy=True)[1][0]

    for entropy in (from_logits, from_head):
        value, gradient = jax.value_and_grad(entropy)(jnp.array([[math.log(3), 0]]))
        near(value, 0.562)
        near(gradient, [[-0.206, 0.206]])


def test_each_token_has_its_own_cotangent(api):
    def losses(kernel):
        return api.linear_cross_entropy(jnp.ones((2, 1)), kernel, ids(0, 0), reduction="none")

    near(jax.vjp(losses, jnp.zeros((1, 2)))[1](jnp.array([0.0, 3.0]))[0], [[-1.5, 1.5]])


def test_the_scale_comes_before_the_cap(mean_loss):
    head = Head(jnp.array([[15.0, 0.0]]), scale=2, softcap=30)
    near(mean_loss(jnp.ones((1, 1)), head, ids(1)), 22.848)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_uncounted_tokens_poison_nothing(mean_loss, dtype):
    hidden = jnp.array([[jnp.inf], [1], [jnp.nan]], dtype)
    arguments = (hidden, jnp.zeros((1, 200)), ids(10**6, 0, -100), jnp.array([False, True, True]))
    loss, (d_hidden, d_kernel) = jax.value_and_grad(mean_loss, (0, 1))(*arguments)
    near(loss, math.log(200))
    near(d_hidden, np.zeros((3, 1)))
    near(d_kernel, 1 / 200 - np.eye(1, 200))


def test_uncounted_logits_poison_nothing(api):
    logits = jnp.array([[0, 0], [jnp.nan, jnp.inf], [-jnp.inf, -jnp.inf]])
    weights = jnp.array([1, jnp.nan, jnp.inf])

    def losses(logits):
        options = {"label_smoothing": 0.5, "z_loss": 1e-9, "reduction": "none"}
        return api.cross_entropy(logits, ids(0, -100, -1), weights=weights, **options)

    values, pull_back = jax.vjp(losses, logits)
    near(values, [math.log(2), 0, 0])
    near(pull_back(weights)[0], [[-0.25, 0.25], [0, 0], [0, 0]])


@pytest.mark.wide(3)
def test_a_label_far_below_the_maximum(mean_loss):
    loss, gradient = jax.value_and_grad(mean_loss, 1)(
        jnp.ones((1, 1)), jnp.array([[0.0, 200]]), ids(0)
    )
    near(loss, 200)
    near(gradient, [[-1, 1]])


@pytest.mark.wide
@pytest.mark.parametrize("z_loss", [None, 1e-4])
def test_a_weight_near_underflow_poisons_nothing(api, z_loss):
    """VESPO and a saturated sigmoid give such weights. The maximum is past the sampled columns."""
    weights = jnp.array([1.0, *10.0 ** -np.arange(15, 45, 2)])
    hidden, labels = jnp.ones((weights.size, 1), jnp.bfloat16), jnp.full(weights.size, 300)

    def loss(kernel):
        options = {"weights": weights, "z_loss": z_loss}
        return api.linear_cross_entropy(hidden, kernel, labels, **options)

    gradient = jax.grad(loss)(jnp.zeros((1, 512)).at[0, 300:302].set(15))
    np.testing.assert_allclose(gradient[0, 299:303], [0, -0.5, 0.5, 0], atol=6e-3)


def test_a_z_loss_that_cancels_the_other_columns(api):
    # With logsumexp = -1 and z_loss = 1/2, only the label's column has a gradient.
    def loss(kernel):
        return api.linear_cross_entropy(jnp.ones((1, 1)), kernel, ids(0), z_loss=0.5)

    near(jax.grad(loss)(jnp.array([[-1.0, -200.0]])), [[-1, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_small_float16_gradients_do_not_flush(api, reduction):
    rng = np.random.default_rng(0)
    tokens = 256
    hidden = rng.standard_normal((tokens, 16)).astype(np.float16)
    kernel = rng.standard_normal((16, 50_000), np.float32) / 8
    labels = rng.integers(50_000, size=tokens)

    def scaled_loss(hidden, kernel):
        if reduction == "mean":
            return 1024 * api.linear_cross_entropy(hidden, kernel, labels, denominator=65536)
        return api.linear_cross_entropy(hidden, kernel, labels, reduction="none").sum() / 64

    def reference(hidden, kernel):
        return -jax.nn.log_softmax(hidden @ kernel)[np.arange(tokens), labels].sum() / 64

    actual = jax.grad(scaled_loss, (0, 1))(hidden, kernel)
    expected = jax.grad(reference, (0, 1))(hidden.astype(np.float32), kernel)
    assert_close(actual, expected, 2e-3)
    unlabelled = np.setdiff1d(np.arange(50_000), labels)
    assert relative_error(actual[1][:, unlabelled], expected[1][:, unlabelled]) < 2e-3


def test_float16_arrays_in_a_users_loss_get_their_gradients_after_the_scale(api):
    hidden, kernel = jnp.ones((64, 1)), jnp.array([[2000.0]])

    def loss(shared, own):
        def loss_fn(logits, own):
            return logits[:, 0] * shared + 1e-9 * own.astype(jnp.float32)

        return api.linear_loss(loss_fn, hidden, kernel, own)

    arrays = (jnp.ones((), jnp.float16), jnp.ones(64, jnp.float16))
    # The sum over tokens would overflow before the mean, and 1e-9 flush before the loss scale.
    assert jax.grad(loss, 0)(*arrays) == 2000
    scaled = jax.grad(lambda *arrays: 2.0**26 * loss(*arrays), 1)(*arrays)
    assert_close(scaled, np.full(64, 2**20 * 1e-9), 1e-3)


def test_a_temperature_near_zero(api):
    logits, labels = jnp.array([[0.0, 45.0, 1.0]] * 2), ids(0, 1)
    options = {"temperature": 1e-8, "return_entropy": True}

    def from_logits(logits):
        return api.log_probs(logits, labels, **options)

    def from_head(logits):
        return api.linear_log_probs(jnp.eye(2), logits, labels, **options)

    for function in (from_logits, from_head):
        outputs, pull_back = jax.vjp(function, logits)
        np.testing.assert_allclose(outputs, [[-4.5e9, 0], [0, 0]], rtol=1e-6)
        (gradient,) = pull_back((jnp.ones(2), jnp.ones(2)))
        np.testing.assert_allclose(gradient, [[1e8, -1e8, 0], [0, 0, 0]], rtol=1e-6)


def test_a_64_bit_label_does_not_wrap_round_to_a_valid_one():
    labels = np.array([2**32 + 1, -(2**32)])
    with pytest.raises(ValueError, match="Received 4294967297"):
        Api(None).log_probs(jnp.zeros((2, 3)), labels)
    masked = jax.jit(lambda where: Api(None).log_probs(jnp.zeros((2, 3)), labels, where=where))
    near(masked(jnp.ones(2)), [np.nan, 0])


@pytest.mark.wide
def test_a_short_last_chunk(mean_loss):
    inputs, constants = make_problem(shape=(5,), vocab=20)

    def run(chunk_size):
        labels = np.abs(constants["labels"]) % 20
        differentiate = jax.value_and_grad(mean_loss, (0, 1))
        return differentiate(inputs["hidden"], inputs["kernel"], labels, chunk_size=chunk_size)

    assert_close(run(2), run(5))


def test_micro_batches_add_up(api):
    def part(losses):
        hidden = jnp.ones((len(losses), 1))
        return api.linear_loss(
            lambda _, given: given, hidden, jnp.ones((1, 2)), jnp.array(losses), denominator=4
        )

    near(part([4.0]) + part([0.0, 0.0, 0.0]), 1)


def test_no_label_crosses_a_boundary():
    labels = shift_labels(ids(5, 6, 7, 8, 0), segment_ids=ids(1, 1, 2, 2, 0))
    assert labels.tolist() == [6, -100, 8, -100, -100]


def test_an_attention_mask_serves_as_segment_ids():
    labels = shift_labels(ids(5, 6, 7), segment_ids=jnp.array([False, True, True]))
    assert labels.tolist() == [-100, 7, -100]


def test_unsigned_tokens_can_be_ignored():
    assert shift_labels(np.array([1, 65535], np.uint16)).tolist() == [65535, -100]


@pytest.mark.wide
@pytest.mark.parametrize("label", [3, 16, 2**31 - 1])
def test_a_traced_label_past_the_vocabulary_gives_nan(api, label):
    head = Head(jnp.zeros((2, 5)), vocab_size=3)
    hidden, labels = jnp.ones((2, 2)), ids(label, 1)
    near(jax.jit(api.linear_log_probs)(hidden, head, labels), [np.nan, -1.099])
    near(jax.jit(api.log_probs)(jnp.zeros((2, 3)), labels), [np.nan, -1.099])
    assert np.isnan(jax.jit(jax.value_and_grad(api.linear_cross_entropy))(hidden, head, labels)[0])


@pytest.mark.wide(2)
def test_a_banned_label_costs_infinity_with_a_finite_gradient(mean_loss):
    head = Head(jnp.zeros((1, 3)), jnp.array([-jnp.inf, 0, 0]))
    loss, gradient = jax.value_and_grad(mean_loss, 1)(jnp.ones((1, 1)), head, ids(0))
    assert loss == np.inf
    near(gradient.kernel, [[-1, 0.5, 0.5]])


@pytest.mark.wide
def test_nan_in_a_counted_token_is_not_hidden(mean_loss):
    hidden = jnp.array([[1.0], [jnp.nan]])
    loss, gradient = jax.value_and_grad(mean_loss, 1)(hidden, jnp.ones((1, 3)), ids(0, 1))
    assert np.isnan(loss)
    assert np.isnan(gradient).all()


@pytest.mark.wide
def test_padding_columns_are_never_seen(mean_loss):
    head = Head(jnp.array([[0, 0, jnp.nan]]), jnp.array([0, 0, jnp.inf]), vocab_size=2)
    loss, (d_hidden, d_head) = jax.value_and_grad(mean_loss, (0, 1))(jnp.ones((1, 1)), head, ids(0))
    near(loss, math.log(2))
    near(d_hidden, [[0]])
    near([d_head.kernel[0], d_head.bias], [[-0.5, 0.5, 0]] * 2)


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(2, 0), (2, 3)], ids=["empty", "all_ignored"])
def test_a_mean_over_no_tokens_is_zero(mean_loss, shape):
    hidden, labels = jnp.full((*shape, 4), jnp.nan), jnp.full(shape, -100)
    loss, gradients = jax.value_and_grad(mean_loss, (0, 1))(hidden, jnp.ones((4, 5)), labels)
    assert loss == 0
    assert gradients[0].shape == hidden.shape
    assert not any(gradient.any() for gradient in gradients)


def test_empty_logits_and_features(api):
    assert api.log_probs(jnp.zeros((0, 2, 5)), jnp.zeros((0, 2), int)).shape == (0, 2)
    near(api.linear_cross_entropy(jnp.zeros((2, 0)), jnp.zeros((0, 2)), ids(0, 1)), math.log(2))


@pytest.mark.wide(2)
def test_one_class(mean_loss):
    loss, gradient = jax.value_and_grad(mean_loss)(jnp.ones((2, 3)), jnp.ones((3, 1)), ids(0, 0))
    assert loss == 0
    assert not gradient.any()


def test_weights_get_no_gradient():
    def loss(weights):
        return Api(None).cross_entropy(jnp.eye(2), ids(0, 0), weights=weights)

    assert not jax.grad(loss)(jnp.array([1.0, 2.0])).any()
