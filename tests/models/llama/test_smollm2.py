"""A real checkpoint on real text. Needs the Hugging Face Hub once, to download 270 MB."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from fusedjax import linear_cross_entropy, linear_log_probs, models, shift_labels
from tests.smollm2 import SMOLLM2, why_unavailable

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def model():
    if reason := why_unavailable():
        pytest.skip(reason)
    return models.from_pretrained(SMOLLM2, dtype=jnp.float32)


@pytest.fixture(scope="module")
def tokens(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    return np.array([tokenizer(topics["specialnames"][:6000]).input_ids])


@pytest.mark.slow
def test_log_probs_match_transformers(model, tokens):
    tokens = tokens[:, :600]  # More than one block of attention.
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with torch.no_grad():
        logits = reference(torch.tensor(tokens)).logits
    want = logits[0].log_softmax(-1).numpy()[np.arange(599), tokens[0, 1:]]

    @jax.jit
    def log_probs(model, tokens):
        return linear_log_probs(model(tokens), model.head, shift_labels(tokens))

    gap = float(np.abs(log_probs(model, tokens)[0, :-1] - want).max())
    print(f"largest gap: {gap:.1e}")
    assert gap < 1e-3


@pytest.mark.slow
def test_greedy_answers_to_chat_prompts_are_transformers(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    questions = [
        "What is the capital of France?",
        "Count from 1 to 5.",
        "Why is the sky blue, do you think?",
    ]
    chats = [[{"role": "user", "content": each}] for each in questions]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(chats, **options)
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    want = reference.generate(**batch, do_sample=False, max_new_tokens=30)
    prompts, segment_ids = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
    got, mask, _ = models.generate(
        model,
        prompts,
        None,
        segment_ids=segment_ids,
        temperature=0,
        max_new_tokens=30,
        max_running=2,
    )
    assert mask.sum(1).min() < mask.sum(1).max()
    np.testing.assert_array_equal(got, want)


@pytest.mark.slow
def test_fine_tuning_lowers_the_loss(model, tokens):
    tokens = tokens[:, :64]

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(
            lambda m: linear_cross_entropy(m(tokens), m.head, shift_labels(tokens))
        )(model)
        optimizer.update(model, gradients)
        return loss

    model = nnx.clone(model)
    optimizer = nnx.Optimizer(model, optax.sgd(3e-3), wrt=nnx.Param)
    losses = [float(step(model, optimizer)) for _ in range(3)]
    print(f"losses: {losses}")
    assert losses[0] > losses[1] > losses[2]
    assert losses[2] < losses[0] - 0.2
