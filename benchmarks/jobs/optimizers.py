"""Fine-tunes one small model with four optimizers, and compares their held-out losses.

It needs no network and no GPU: `python -m benchmarks.jobs.optimizers`.
"""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import DTypeLike

from benchmarks.results.markdown import Results
from fusedjax import models, optim
from fusedjax.demo import training
from fusedjax.demo._harness.text import builtin_text

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
ROWS, LENGTH = 16, 64
PRETRAINING_RATE, RATE = 3e-3, 2e-5
# The model learns English from Python's language reference, and then code from these modules.
TRAINING_MODULES = ("argparse", "ast", "configparser", "inspect", "logging", "pickle", "tarfile")
HELD_OUT_MODULES = ("calendar", "shutil", "zipfile")
BASELINE = "float32, optax.adamw"


def measure(pretraining_steps: int = 1000, steps: int = 500, held_out_batches: int = 64) -> Results:
    """Returns the held-out loss, in nats a byte, before fine-tuning and after each way of it."""
    pretrained = _pretrained_weights(pretraining_steps)
    held_out = list(_batches(_source(HELD_OUT_MODULES), held_out_batches))
    batches = list(_batches(_source(TRAINING_MODULES), steps))
    ways = {
        BASELINE: (jnp.float32, optax.adamw(RATE)),
        "bfloat16, 16-bit moments": (jnp.bfloat16, optim.adamw(RATE, moment_bits=16)),
        "bfloat16, 8-bit moments": (jnp.bfloat16, optim.adamw(RATE, moment_bits=8)),
        "bfloat16, optax.adamw": (jnp.bfloat16, optax.adamw(RATE)),
    }
    after = {}
    for name, (dtype, transformation) in ways.items():
        model = _model(pretrained, dtype)
        optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
        after[name] = _mean_loss(_trained(model, optimizer, batches), held_out)
    return {"before": _mean_loss(_model(pretrained, jnp.float32), held_out), "after": after}


def _pretrained_weights(steps: int) -> nnx.State:
    """Returns them in bfloat16, as a published checkpoint is, so that every way starts alike."""
    model = models.from_config(CONFIG, rngs=nnx.Rngs(0))
    optimizer = training.make_optimizer(model, PRETRAINING_RATE, steps)
    trained = _trained(model, optimizer, list(_batches(builtin_text(), steps)))
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(trained, nnx.Param))


def _model(weights: nnx.State, dtype: DTypeLike) -> nnx.Module:
    """Each computes in bfloat16, so that only the stored weights and the optimizer differ."""
    model = models.from_config(CONFIG, rngs=nnx.Rngs(0), dtype=jnp.bfloat16, param_dtype=dtype)
    # A copy, since training donates it.
    nnx.update(model, jax.tree.map(lambda x: jnp.array(x, dtype), weights))
    return model


def _trained(model: nnx.Module, optimizer: nnx.Optimizer, batches: list[np.ndarray]) -> nnx.Module:
    for tokens in batches:
        model, optimizer, _ = training.train_step(model, optimizer, tokens, training.fused_loss)
    return model


def _mean_loss(model: Any, batches: list[np.ndarray]) -> float:
    loss = jax.jit(training.fused_loss)
    return float(np.mean([loss(model, tokens) for tokens in batches]))


def _source(modules: tuple[str, ...]) -> str:
    return "\n".join(inspect.getsource(importlib.import_module(name)) for name in modules)


def _batches(text: str, count: int) -> Iterator[np.ndarray]:
    """Yields rows of bytes from random places in the text."""
    data, rng = np.frombuffer(text.encode(), np.uint8).astype(np.int32), np.random.default_rng(0)
    for _ in range(count):
        yield data[rng.integers(len(data) - LENGTH, size=(ROWS, 1)) + np.arange(LENGTH)]


if __name__ == "__main__":
    results = measure()
    print("| Weights and optimizer | Held-out loss | Above float32's |\n|---|---|---|")
    for way, value in {"Before fine-tuning": results["before"], **results["after"]}.items():
        print(f"| {way} | {value:.4f} | {value / results['after'][BASELINE] - 1:+.2%} |")
