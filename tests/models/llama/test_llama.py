import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax import linear_cross_entropy, models, shift_labels
from tests.models.helpers import (
    TINY,
    assert_all_close,
    assert_close,
    by_name,
    random_tokens,
    shapes_in,
    tiny_model,
)


@jax.jit
def hidden_states(model, tokens=None, **inputs):
    return model(tokens, **inputs)


@jax.jit
def gradients_and_hidden(model, tokens, segment_ids=None):
    def loss(model):
        hidden = model(tokens, segment_ids=segment_ids)
        labels = shift_labels(tokens, segment_ids=segment_ids)
        return linear_cross_entropy(hidden, model.head, labels, reduction="sum"), hidden

    return nnx.grad(loss, has_aux=True)(model)


def test_packed_rows_equal_their_documents_run_apart():
    model = tiny_model()
    documents = random_tokens(4, 6)
    a, b, c, d = documents
    # Padding holds ids outside the vocabulary, and the first row's id 7 comes back.
    tokens = np.array([[*a, *b, *c], [-100] * 5 + [*d] + [999] * 7])
    segment_ids = np.array([[7] * 6 + [2] * 6 + [7] * 6, [0] * 5 + [1] * 6 + [0] * 7])

    got_gradients, got = gradients_and_hidden(model, tokens, segment_ids)
    want_gradients, want = gradients_and_hidden(model, documents)
    assert_close(got[segment_ids != 0], want.reshape(24, -1))
    assert not got[segment_ids == 0].any()
    assert_all_close(by_name(got_gradients), by_name(want_gradients))


def test_positions_restart_in_each_sequence():
    # RoPE sees only differences, so a missed restart shows only as the rounding of large angles.
    model, tokens = tiny_model(), random_tokens(1, 700)
    segment_ids = np.array([[1] * 690 + [2] * 10])
    positions = np.r_[:690, :10]
    np.testing.assert_array_equal(
        model(tokens, segment_ids=segment_ids),
        model(tokens, segment_ids=segment_ids, positions=positions),
    )


def test_embeddings_replace_the_lookup_and_padding_may_hold_nan():
    model, tokens = tiny_model(), random_tokens(2, 9)
    mask = np.arange(9) >= np.array([[0], [4]])
    embeddings = np.where(mask[..., None], model.embed_tokens.embedding[...][tokens], np.nan)
    want = hidden_states(model, tokens, segment_ids=mask)
    assert_close(hidden_states(model, embeddings=embeddings, segment_ids=mask), want)
    assert_close(hidden_states(model, tokens * 0, embeddings=embeddings, segment_ids=mask), want)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_mask_may_hold_floats_and_an_additive_one_gives_nan_under_jit(dtype):
    model, tokens = tiny_model(), random_tokens(2, 9)
    mask = np.arange(9) >= np.array([[0], [4]])
    want = hidden_states(model, tokens, segment_ids=mask)
    np.testing.assert_array_equal(
        hidden_states(model, tokens, segment_ids=mask.astype(dtype)), want
    )
    additive = np.where(mask, 0, -1e9).astype(dtype)
    assert np.isnan(hidden_states(model, tokens, segment_ids=additive)[1]).any()


def test_any_leading_axes_and_narrow_ids():
    model, tokens = tiny_model(vocab_size=300), random_tokens(6, 5)
    want = hidden_states(model, tokens)
    assert_close(hidden_states(model, tokens.reshape(3, 2, 5)), want.reshape(3, 2, 5, -1))
    assert_close(hidden_states(model, tokens[0].astype(np.uint8)), want[0])


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_batches(shape):
    tokens = np.zeros(shape, np.int32)
    assert hidden_states(tiny_model(), tokens, segment_ids=tokens).shape == (*shape, 24)


@pytest.mark.parametrize("token", [-1, 131])
def test_a_token_outside_the_vocabulary_raises_or_gives_nan(token):
    model, tokens = tiny_model(), np.array([[1, 2, 3], [1, token, 3]])
    with pytest.raises(ValueError, match=f"from 0 to 130. Received {token}"):
        model(tokens)
    hidden = hidden_states(model, tokens)
    assert np.isfinite(hidden[0]).all()
    assert np.isnan(hidden[1, 1]).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tokens": None}, "`tokens` or `embeddings`"),
        ({"tokens": np.ones((2, 3))}, "`tokens` must hold integer"),
        ({"tokens": 3}, "no length axis"),
        ({"segment_ids": np.ones((2, 1), int)}, r"`segment_ids`.*\(2, 3\).*\(2, 1\)"),
        ({"segment_ids": np.full((2, 3), 0.5)}, "`segment_ids` must .* 1 .* 0 .* Received 0.5"),
        ({"segment_ids": np.array([[0, 0, -np.inf]] * 2)}, "Received -inf"),
        ({"positions": np.ones(2, int)}, r"`positions`.*\(2, 3\).*\(2,\)"),
        ({"embeddings": np.ones((2, 3, 5))}, r"`embeddings`.*\(2, 3, 24\).*\(2, 3, 5\)"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny_model()(**{"tokens": np.ones((2, 3), int)} | inputs)


@pytest.mark.parametrize("packed", [False, True])
def test_no_array_has_two_axes_as_long_as_the_row(packed):
    def largest_array(length):
        tokens = np.ones((1, length), np.int32)
        loss = nnx.grad(lambda model: model(tokens, segment_ids=tokens if packed else None).sum())
        return max(map(np.prod, shapes_in(jax.make_jaxpr(loss)(tiny_model()).jaxpr)))

    # One block of scores, for each of four heads.
    assert largest_array(4096) == largest_array(8192) == 4 * 512 * 512


def test_remat_keeps_less_for_the_backward_pass():
    def saved_floats(remat):
        model, tokens = tiny_model(num_hidden_layers=4, remat=remat), random_tokens(4, 64)
        residuals = jax.eval_shape(lambda m: jax.vjp(lambda m: m(tokens), m)[1], model)
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert saved_floats(True) < saved_floats(False) / 3


def test_remat_in_a_model_that_a_jitted_function_closes_over():
    frozen, tokens = tiny_model(remat=True), random_tokens(2, 9)
    assert_close(jax.jit(lambda tokens: frozen(tokens))(tokens), hidden_states(frozen, tokens))


def test_remat_advances_the_state_of_a_users_dropout():
    model, tokens = tiny_model(remat=True), random_tokens(2, 9)
    layer = model.layers[0]
    layer.mlp = nnx.Sequential(layer.mlp, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    step = nnx.jit(nnx.value_and_grad(lambda model: model(tokens).sum()))
    assert step(model)[0] != step(model)[0]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("dtype", "tolerance", "options"),
    [
        (jnp.bfloat16, 5e-2, {}),
        (jnp.float16, 1e-2, {}),
        # Heads of 8 features reach cuDNN.
        pytest.param(jnp.bfloat16, 5e-2, {"head_dim": 8, "remat": True}, marks=pytest.mark.gpu),
    ],
)
def test_half_precision_follows_float32(dtype, tolerance, options):
    tokens = random_tokens(2, 70)
    got_gradients, got = gradients_and_hidden(tiny_model(dtype=dtype, **options), tokens)
    want_gradients, want = gradients_and_hidden(tiny_model(**options), tokens)
    assert got.dtype == dtype
    assert {gradient.dtype.name for gradient in by_name(got_gradients).values()} == {"float32"}
    assert_close(got, want, tolerance)
    assert_all_close(by_name(got_gradients), by_name(want_gradients), tolerance)


def test_a_frequent_token_has_its_gradient_summed_in_float32():
    def gradient(rows):
        model = tiny_model(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
        loss = nnx.grad(lambda model: model(np.zeros((rows, 1), int)).astype(jnp.float32).sum())
        return by_name(jax.jit(loss)(model))["embed_tokens.embedding"].astype(np.float32)

    assert_close(gradient(2048), 2048 * gradient(1), 2e-2)


def test_the_default_dtype_on_a_cpu_is_float32():
    with jax.default_device(jax.devices("cpu")[0]):
        assert tiny_model(dtype=None).dtype == jnp.float32


@pytest.mark.gpu
def test_the_default_dtype_on_a_gpu_needs_no_loss_scaling():
    has_bfloat16 = float(jax.devices()[0].compute_capability) >= 8
    assert tiny_model(dtype=None).dtype == (jnp.bfloat16 if has_bfloat16 else jnp.float32)


def test_a_new_model_is_initialised_as_its_config_says():
    config = TINY | {"intermediate_size": 24, "initializer_range": 0.1, "mlp_bias": True}
    for name, values in by_name(models.from_config(config, rngs=nnx.Rngs(0))).items():
        if name.endswith(("scale", "bias")):
            assert (values == name.endswith("scale")).all(), name
        else:
            assert values.std() == pytest.approx(0.1, rel=0.2), name


@pytest.mark.slow
def test_building_needs_no_extras_and_loading_names_them(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["safetensors", "huggingface_hub", "tokenizers", "torch"]))
from flax import nnx
from fusedjax import models
model = nnx.eval_shape(lambda: models.from_config({TINY}, rngs=nnx.Rngs(0)))
for call in (models.from_pretrained, lambda folder: models.save_pretrained(model, folder)):
    try:
        call({str(tmp_path)!r})
    except ImportError as error:
        print(error)
"""
    command, environment = [sys.executable, "-c", script], os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.stdout.count("`models` extra, or run `pip install safetensors`") == 2, result
