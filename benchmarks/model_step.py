"""A whole training step beside transformers with FLA and Liger, from the same weights."""

import functools
import math
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
import transformers
from flax import nnx

from benchmarks.measure import GIB, Contender, race
from benchmarks.pytorch import require_close, scratch_bytes
from fusedjax import models
from fusedjax.demo.training import fused_loss, train_step

# The text model of Qwen3.5-0.8B, which has 752M parameters
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": 6 * (3 * ["linear_attention"] + ["full_attention"]),
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
TOKENS = (4, 4096)
_LEARNING_RATE = 1e-5
# Two bfloat16 networks round differently at every layer.
_MOST_LOSS_GAP, _MOST_GRADIENT_GAP = 1e-2, 0.2


def measure(settings: dict[str, Any], shape: tuple[int, int]) -> dict[str, dict[str, float]]:
    """Races the two steps. `gib` is the memory beyond the weights and AdamW's state."""
    return race(contenders(settings, shape))


def contenders(settings: dict[str, Any], shape: tuple[int, int]) -> list[Contender]:
    """Returns both libraries' steps, having compared the losses and gradients of their first."""
    dtypes: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    model = models.from_config(settings, **dtypes, rngs=nnx.Rngs(0))
    tokens = jax.random.randint(jax.random.key(0), shape, 0, settings["vocab_size"])
    with tempfile.TemporaryDirectory() as folder:
        models.save_pretrained(model, folder)
        peer, expected = _transformers_step(folder, torch.from_dlpack(tokens).long())
    ours, actual = _our_step(model, tokens)
    require_close("the step's loss", actual[0], expected[0], _MOST_LOSS_GAP)
    ours.figures["gradient_gap"] = require_close(
        "the embedding's gradient", actual[1], expected[1], _MOST_GRADIENT_GAP
    )
    return [ours, peer]


def _our_step(model: Any, tokens: jax.Array) -> tuple[Contender, Any]:
    """Also returns the first loss and AdamW's mean of the embedding's gradient."""
    optimizer: Any = nnx.Optimizer(model, optax.adamw(_LEARNING_RATE), wrt=nnx.Param)
    # Taking the modules apart costs the host milliseconds, which a real loop would overlap.
    state, structure = jax.tree.flatten((model, optimizer))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: list[jax.Array], tokens: jax.Array) -> Any:
        *modules, loss = train_step(*jax.tree.unflatten(structure, state), tokens, fused_loss)
        return jax.tree.leaves(modules), loss

    start = time.perf_counter()
    compiled: Any = step.lower(state, tokens).compile()

    def run() -> jax.Array:
        state[:], loss = compiled(state, tokens)
        return loss.block_until_ready()

    loss = run()
    figures = {"first_call_s": time.perf_counter() - start}
    figures["gib"] = compiled.memory_analysis().temp_size_in_bytes / GIB
    _, optimizer = jax.tree.unflatten(structure, state)
    mean = optimizer.opt_state[0].mu["embed_tokens"]["embedding"][...]
    return Contender("fusedjax", run, figures), (loss, jnp.copy(mean))


def _transformers_step(folder: str, tokens: torch.Tensor) -> tuple[Contender, Any]:
    """As `_our_step`. transformers takes FLA's kernels by itself, and Liger patches the rest."""
    if tokens.is_cuda:
        # Without FLA, transformers would quietly run a slow delta rule.
        from fla.ops import gated_delta_rule  # noqa: F401
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5

        apply_liger_kernel_to_qwen3_5()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(tokens.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)

    def run() -> Any:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach().cpu()]

    first = *run(), optimizer.state[model.get_input_embeddings().weight]["exp_avg"].clone()
    gib = scratch_bytes(run) / GIB if tokens.is_cuda else math.nan
    return Contender("transformers", run, {"gib": gib}), first
