"""The trainer's compiled step holds no whole logits, and no gradient for a frozen head."""

import re

import pytest
from tunix.sft.peft_trainer import _default_loss_fn

from fusedjax.integrations.tunix import make_grpo_loss, make_sft_loss
from tests.integrations.tunix.batches import rollouts, sft_batch
from tests.integrations.tunix.memory import as_the_learner_calls, lowered_step, temporary_bytes
from tests.integrations.tunix.models import tiny, with_lora

VOCAB = 16_384
ROWS, LENGTH = 32, 128
LOGITS = ROWS * LENGTH * VOCAB * 4
STEPS = {
    "sft": (make_sft_loss(), sft_batch(ROWS, LENGTH)),
    "grpo": (
        # A size that would hold the whole batch must not enlarge the chunks.
        as_the_learner_calls(make_grpo_loss(), compute_logps_chunk_size=LENGTH),
        {"train_example": rollouts(rows=ROWS, completion=LENGTH)},
    ),
}


@pytest.mark.optimised
def test_the_stock_step_holds_the_logits():
    assert temporary_bytes(tiny(vocab_size=VOCAB), _default_loss_fn, STEPS["sft"][1]) > LOGITS


@pytest.mark.optimised
@pytest.mark.parametrize("step", STEPS)
def test_our_step_does_not(step):
    assert temporary_bytes(tiny(vocab_size=VOCAB), *STEPS[step]) < LOGITS / 2


@pytest.mark.parametrize("step", STEPS)
def test_lora_forms_no_gradient_for_the_frozen_head(step):
    def has_gradient(model):
        program = lowered_step(model, *STEPS[step]).as_text()
        products = re.findall(r"dot_general.* -> tensor<(\d+)x(\d+)xf32>", program)
        # The features by a block of the vocabulary, which is longer than a chunk of tokens.
        return any(min(map(int, shape)) == 16 and max(map(int, shape)) > 512 for shape in products)

    assert has_gradient(tiny(vocab_size=VOCAB))
    assert not has_gradient(with_lora(tiny(vocab_size=VOCAB)))
