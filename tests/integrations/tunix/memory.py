"""The memory of the trainer's compiled step. Run as a module, it prints the docs' figures."""

import dataclasses

import jax.numpy as jnp
import optax
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.qwen3 import model as qwen3
from tunix.rl.algo_core import grpo_loss_fn
from tunix.rl.algorithm_config import GRPOConfig
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig, _default_loss_fn

from fusedjax.integrations.tunix import make_grpo_loss, make_sft_loss
from tests.integrations.tunix.batches import EOS, PAD, rollouts, sft_batch
from tests.integrations.tunix.models import with_lora


def lowered_step(model, loss_fn, batch):
    """Lowers the step as the trainer does. No weights are needed, only their shapes."""
    trainers = []

    def build(model):
        trainers.append(PeftTrainer(model, optax.adamw(1e-5), TrainingConfig(eval_every_n_steps=1)))
        return trainers[0].optimizer, trainers[0].grad_accumulator

    state = nnx.eval_shape(build, model)
    step = trainers[0].with_loss_fn(loss_fn).create_train_step_fn()
    jitted = nnx.jit(step, donate_argnames=("optimizer", "grad_accumulator"))
    return jitted.lower(model, *state, batch, True)


def temporary_bytes(model, loss_fn, batch):
    return lowered_step(model, loss_fn, batch).compile().memory_analysis().temp_size_in_bytes


def as_the_learner_calls(policy_loss_fn, **kwargs):
    config = GRPOConfig()
    config.temperature = 0.9
    return lambda model, train_example: policy_loss_fn(
        model, train_example, config, PAD, EOS, **kwargs
    )


def main():
    config = dataclasses.replace(gemma3.ModelConfig.gemma3_270m(), param_dtype=jnp.float32)
    gemma = nnx.eval_shape(lambda: gemma3.Gemma3(config, rngs=nnx.Rngs(0)))
    qwen = nnx.eval_shape(lambda: qwen3.Qwen3(qwen3.ModelConfig.qwen3_0p6b(), rngs=nnx.Rngs(0)))
    adapted = nnx.eval_shape(lambda model: with_lora(model, "layers/.*", rank=16), gemma)
    sft = {"Tunix": _default_loss_fn, "fusedjax": make_sft_loss()}
    grpo = {
        "Tunix": as_the_learner_calls(grpo_loss_fn),
        "Tunix in chunks": as_the_learner_calls(grpo_loss_fn, compute_logps_chunk_size=128),
        "fusedjax": as_the_learner_calls(make_grpo_loss()),
    }
    text, sampled = sft_batch(4, 1024), {"train_example": rollouts(prompt=256, completion=768)}
    rows = [
        ("Gemma 3 270M, fine-tuning", gemma, sft, text),
        ("Gemma 3 270M, LoRA", adapted, sft, text),
        ("Gemma 3 270M, GRPO", gemma, grpo, sampled),
        ("Qwen3 0.6B, fine-tuning", qwen, sft, text),
    ]
    for step, subject, losses, batch in rows:
        for name, loss_fn in losses.items():
            size = temporary_bytes(subject, loss_fn, batch) / 2**30
            print(f"{step}, {name}: {size:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
