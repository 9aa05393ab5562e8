"""The fine-tuning loss beside `PeftTrainer`'s default, alone and in the trainer."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tunix.models.gemma3.vision import SigLIPConfig
from tunix.sft.peft_trainer import _default_loss_fn as stock_loss

from fusedjax.integrations.tunix import make_grpo_loss, make_sft_loss
from tests.integrations.tunix.batches import sft_batch
from tests.integrations.tunix.compare import assert_same, gap, train
from tests.integrations.tunix.models import VOCAB, randomise, tiny, with_lora

LOSS = make_sft_loss(chunk_size=16)


@pytest.mark.parametrize("family", ["llama3", "qwen3.5", "gemma4"])
def test_the_loss_and_gradients_are_the_stock_ones(family):
    assert_same(LOSS, stock_loss, tiny(family), sft_batch())


def test_a_mask_of_weights_and_ids_past_the_vocabulary():
    batch = sft_batch()
    batch["input_mask"] = batch["input_mask"] * np.arange(11, dtype=np.float32) / 4
    batch["input_tokens"][:, 4] = VOCAB
    assert_same(LOSS, stock_loss, tiny("gemma2"), batch)


def test_bfloat16_activations_with_float32_parameters():
    # Tunix rounds its logits to bfloat16, and fusedjax does not.
    assert_same(LOSS, stock_loss, tiny("qwen2", dtype=jnp.bfloat16), sft_batch(), tolerance=2e-2)


def test_images_reach_the_model():
    sizes = {"image_height": 4, "image_width": 4, "patch_size": (2, 2), "width": 8, "mlp_dim": 8}
    tokens = {"num_mm_tokens_per_image_prepool": 4, "num_mm_tokens_per_image": 1}
    vision = SigLIPConfig(depth=0, soft_token_placeholder=1, **sizes, **tokens)
    batch = sft_batch()
    batch["input_tokens"][:, 1] = 1
    batch["images"] = np.random.default_rng(0).standard_normal((4, 4, 4, 3), np.float32)
    assert_same(LOSS, stock_loss, tiny("gemma3", vision_config=vision), batch)


def test_the_trainer_takes_the_stock_steps_over_unequal_micro_batches():
    (steps, losses), (stock_steps, stock_losses) = (
        train(tiny(), loss_fn, gradient_accumulation_steps=2) for loss_fn in (LOSS, stock_loss)
    )
    assert gap(steps, stock_steps) < 1e-5
    assert gap(losses, stock_losses) < 1e-5
    assert losses[-1] < losses[-2]


def test_the_trainer_takes_the_stock_steps_with_lora_on_quantised_layers():
    model = with_lora(tiny("llama3"), weight_qtype="int8")
    randomise(model, nnx.LoRAParam, seed=1)
    (steps, _), (stock_steps, _) = (train(nnx.clone(model), fn) for fn in (LOSS, stock_loss))
    assert gap(steps, stock_steps) < 1e-5


def test_a_named_implementation_never_falls_back():
    loss_fn = nnx.jit(make_sft_loss(implementation="triton"))
    with pytest.raises(ImportError, match="triton is not installed"):
        loss_fn(tiny(), **sft_batch())


def test_a_mask_of_another_shape_raises():
    batch = sft_batch()
    with pytest.raises(ValueError, match=r"`input_mask` must have the shape of `input_tokens`"):
        LOSS(tiny(), **batch | {"input_mask": batch["input_mask"][:1]})


@pytest.mark.parametrize(
    "option", [{"chunk_size": 0}, {"axes": "fsdp"}, {"implementation": "cuda"}]
)
@pytest.mark.parametrize("make", [make_sft_loss, make_grpo_loss])
def test_a_bad_option_raises_before_any_step(make, option):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(option))}` must"):
        make(**option)
