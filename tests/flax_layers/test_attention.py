"""Flax's own attention layers, with our `attention_fn`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import fusedjax.linen
import fusedjax.nnx
from tests.parity import assert_close

X = np.random.default_rng(0).standard_normal((2, 9, 8), np.float32)
IDS = np.array([[1] * 4 + [2] * 5, [1] * 9])


def in_nnx(x, mask, options, **call):
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)
    return layer(x, mask=mask, **call)


def in_linen(x, mask, options, **call):
    layer = linen.MultiHeadAttention(2, **options)
    return layer.init_with_output(jax.random.key(0), x, mask=mask, **call)[0]


@pytest.mark.wide(2)
@pytest.mark.parametrize("run", [in_nnx, in_linen])
@pytest.mark.parametrize("causal", [True, False])
def test_it_matches_a_full_mask(run, causal):
    full = (IDS[:, :, None] == IDS[:, None]) & (np.tri(9, dtype=bool) | (not causal))

    def both_passes(mask, **options):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(run(x, mask, options)).sum()))(X)

    ours = both_passes(IDS, attention_fn=fusedjax.nnx.attention_fn(causal=causal))
    assert_close(ours, both_passes(full[:, None]))


@pytest.mark.wide
@pytest.mark.parametrize("run", [in_nnx, in_linen])
def test_a_packing_is_a_mask(run):
    tokens = np.array([[0, 1, 2], [0, 1, 3]])
    packing = fusedjax.pack(tokens, length=5)
    options = {"attention_fn": fusedjax.linen.attention_fn(causal=True)}
    ours = jax.jit(lambda: packing.unpack(run(X[0][packing.tokens], packing, options)))()
    assert_close(ours, jax.jit(lambda: run(X[0][tokens], np.tri(3, dtype=bool), {}))())


def test_a_full_mask_is_not_taken_for_the_ids_of_as_many_rows():
    options = {"attention_fn": fusedjax.nnx.attention_fn(causal=False)}
    with pytest.raises(ValueError, match="may be a full mask"):
        jax.eval_shape(lambda: in_nnx(X[:, :2], np.tri(2, dtype=bool), options))


@pytest.mark.parametrize("run", [in_nnx, in_linen])
@pytest.mark.parametrize(
    ("mask", "layer", "call", "message"),
    [
        (np.ones((2, 1, 9, 9)), {}, {}, r"segment ids of \(2, 9\)"),
        (None, {"dropout_rate": 0.1}, {"deterministic": False}, "`dropout_rate`"),
        (None, {}, {"sow_weights": True}, "`sow_weights`"),
    ],
)
def test_what_it_cannot_do_is_an_error(run, mask, layer, call, message):
    options = layer | {"attention_fn": fusedjax.nnx.attention_fn(causal=True)}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: run(X, mask, options, **call))
