"""QLoRA on a real checkpoint and real text. Needs the Hugging Face Hub once, for 270 MB."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from fusedjax import linear_cross_entropy, models, shift_labels
from tests.smollm2 import SMOLLM2, why_unavailable

transformers = pytest.importorskip("transformers")

STEPS, ROWS, LENGTH = 6, 2, 64


def loss_of(model, tokens):
    return linear_cross_entropy(model(tokens), model.head, shift_labels(tokens))


@nnx.jit
def step(model, optimizer, tokens):
    gradients = nnx.grad(loss_of, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, tokens)
    optimizer.update(model, gradients)


@pytest.mark.slow
def test_the_held_out_loss_falls_and_the_adapter_loads_again(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)

    def rows_of(topic, count):
        ids = tokenizer(topics[topic][:25_000], verbose=False).input_ids
        return np.reshape(ids[: count * LENGTH], (count, LENGTH))

    # Two chapters of Python's language reference
    rows, held_out = rows_of("specialnames", STEPS * ROWS), rows_of("compound", 12)
    model = models.from_pretrained(SMOLLM2, quantize="nf4", dtype=jnp.float32)
    models.add_lora(model, rank=8, alpha=16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.LoRAParam)
    evaluate = jax.jit(loss_of)
    before = float(evaluate(model, held_out))
    for tokens in np.random.default_rng(0).permutation(rows).reshape(STEPS, ROWS, LENGTH):
        step(model, optimizer, tokens)
    after = float(evaluate(model, held_out))
    print(f"held-out loss: {before:.3f} before, and {after:.3f} after")
    assert after < before - 0.1

    models.save_adapter(model, tmp_path)
    loaded = models.from_pretrained(tmp_path, quantize="nf4", dtype=jnp.float32)
    assert loaded.origin.source == SMOLLM2
    assert all(map(np.array_equal, jax.tree.leaves(loaded), jax.tree.leaves(model)))
