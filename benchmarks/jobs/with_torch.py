"""Steps in transformers, with Liger's layers and losses, and FLA's delta rule."""

import gc
import importlib
import math
import time
from typing import Any

import torch
import transformers
from liger_kernel import chunked_loss as liger

from benchmarks.harness.measure import GIB
from benchmarks.harness.pytorch import scratch_bytes
from benchmarks.jobs.problems import (
    KL_WEIGHT,
    LEARNING_RATE,
    RANK,
    Batch,
    FineTuning,
    Iteration,
    Outcome,
    Problem,
    milliseconds,
)


def _sft(model: Any, teacher: None, batch: Batch) -> torch.Tensor:
    return model(input_ids=batch.tokens, labels=batch.tokens, use_cache=False).loss


def _packed_sft(model: Any, teacher: None, batch: Batch) -> torch.Tensor:
    """transformers masks each document off from the last, where the positions restart."""
    labels = batch.tokens.where(batch.positions > 0, -100)
    inputs = {"input_ids": batch.tokens, "position_ids": batch.positions}
    return model(**inputs, labels=labels, use_cache=False).loss


def _grpo(model: Any, teacher: None, batch: Batch) -> torch.Tensor:
    hidden, labels = _hidden(model, batch), batch.tokens[:, 1:]
    loss = liger.LigerFusedLinearGRPOLoss(KL_WEIGHT, loss_type="grpo", compiled=hidden.is_cuda)
    return loss(
        hidden,
        model.lm_head.weight,
        labels,
        torch.ones_like(labels),
        batch.advantages,
        ref_per_token_logps=batch.ref_log_probs[:, :-1],
    )[0]


def _distillation(model: Any, teacher: Any, batch: Batch) -> torch.Tensor:
    student, target = (_hidden(each, batch).flatten(0, 1) for each in (model, teacher))
    loss = liger.LigerFusedLinearJSDLoss(0.0, 1.0, compiled=student.is_cuda)
    labels = batch.tokens[:, 1:].flatten()
    return loss(student, model.lm_head.weight, target, teacher.lm_head.weight, labels)


def _hidden(model: Any, batch: Batch) -> torch.Tensor:
    return model.model(input_ids=batch.tokens, use_cache=False).last_hidden_state[:, :-1]


_LOSSES: dict[str, Any] = {
    "SFT": _sft,
    "packed SFT": _packed_sft,
    "GRPO": _grpo,
    "distillation": _distillation,
}


def measure(problem: Problem, folder: str, device: str = "cuda") -> Outcome | None:
    """Times a step from the checkpoints in `folder`. `None` did not fit."""
    if device == "cuda":
        # Without FLA, transformers would quietly run a slow delta rule.
        importlib.import_module("fla.ops.gated_delta_rule")
        patches = importlib.import_module("liger_kernel.transformers")
        patches.apply_liger_kernel_to_llama()
        patches.apply_liger_kernel_to_qwen3_5()
        patches.apply_liger_kernel_to_gemma3_text()
        patches.apply_liger_kernel_to_gpt_oss()
        # Liger's own experts tune themselves for minutes, so transformers keeps its own.
        patches.apply_liger_kernel_to_qwen3_moe(swiglu=False)
    try:
        return _measure(problem, folder, device)
    except torch.OutOfMemoryError:
        return None
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def iteration(job: Iteration, device: str = "cuda") -> dict[str, float]:
    """Times `generate`, and the gradients of its rows a group at a time."""
    if device == "cuda":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3()
    model = _random_model(job.settings, device)
    prompts = torch.as_tensor(job.tokens(), device=device).repeat_interleave(job.group, 0)
    loss = liger.LigerFusedLinearGRPOLoss(KL_WEIGHT, loss_type="grpo", compiled=device == "cuda")

    def sample(count: int) -> torch.Tensor:
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "max_new_tokens": count}
        # cuDNN's attention would plan afresh for each length.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).cpu()

    def gradients() -> None:
        for rows in tokens.to(device).split(job.group):
            hidden = model.model(input_ids=rows, use_cache=False).last_hidden_state
            labels = rows[:, job.prompt :]
            ones = torch.ones(labels.shape, device=device)
            arguments = model.lm_head.weight, labels, ones, ones[:, 0]
            reference = -math.log(model.config.vocab_size) * ones
            value = loss(hidden[:, job.prompt - 1 : -1], *arguments, ref_per_token_logps=reference)
            value[0].backward()
        model.lm_head.weight.grad[0, 0].item()

    sample(2)
    start = time.perf_counter()
    tokens = sample(job.completion)
    sampling_ms = 1000 * (time.perf_counter() - start)
    return {"sampling_ms": sampling_ms, "gradients_ms": milliseconds(gradients)}


def lora(job: FineTuning, device: str = "cuda") -> dict[str, float]:
    """Times PEFT's step, with float32 adapters under autocast, as transformers' trainer runs it."""
    peft = importlib.import_module("peft")
    if device == "cuda":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    model = _random_model(job.settings, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
    tokens = torch.randint(job.settings["vocab_size"], job.shape, device=device)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    step()
    ms = milliseconds(step)
    return {"ms": ms, "gib": torch.cuda.max_memory_allocated() / GIB if device == "cuda" else 0}


def _random_model(settings: dict[str, Any], device: str) -> Any:
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _measure(problem: Problem, folder: str, device: str) -> Outcome:
    def load(seed: int) -> Any:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            problem.checkpoint(folder, seed), dtype=torch.bfloat16
        )
        return model.to(device)

    model = load(0).train()
    teacher = load(1).requires_grad_(False) if problem.task == "distillation" else None
    if problem.remat:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    batch = Batch(*(torch.as_tensor(each, device=device) for each in problem.batch()))
    batch = batch._replace(tokens=batch.tokens.long())

    def step() -> Any:
        loss = _LOSSES[problem.task](model, teacher, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.item()]

    (loss,) = step()
    layer = model.model.layers[0]
    last = layer.self_attn.o_proj if problem.has_experts else layer.mlp.down_proj
    gradient = optimizer.state[last.weight]["exp_avg"].T.float().numpy(force=True)
    gib = scratch_bytes(step) / GIB if device == "cuda" else math.nan
    return Outcome({"gib": gib, "ms": milliseconds(step)}, loss, gradient)
