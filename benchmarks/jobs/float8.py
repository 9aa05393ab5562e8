"""What float8 does to a pretrained model's perplexity, gradients and sampling.

It downloads SmolLM2, and needs no GPU: `python -m benchmarks.jobs.float8`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers

import fusedjax
from benchmarks.results.markdown import Results, markdown
from fusedjax import models
from fusedjax.demo._harness.text import builtin_text

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH = 32, 256
PROMPTS, PROMPT, COMPLETION = 8, 64, 64
WAYS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": jnp.float32},
    "bfloat16": {"dtype": jnp.bfloat16},
    "bfloat16 with float8": {"dtype": jnp.bfloat16, "matmul_dtype": jnp.float8_e4m3fn},
}


def measure(checkpoint: str, tokens: np.ndarray) -> Results:
    """Returns each way's figures on `[rows, length]` tokens. The first way is the reference."""
    results, exact = {}, None
    for name, options in WAYS.items():
        model = models.from_pretrained(checkpoint, **options)
        losses = [float(jax.jit(_loss)(model, row[None])) for row in tokens]
        gradients = jax.tree.leaves(jax.jit(jax.grad(_loss))(model, tokens[:2]))
        exact = exact or gradients
        distance = optax.tree.norm(optax.tree.sub(gradients, exact)) / optax.tree.norm(exact)
        gaps = _sampler_gaps(model, tokens[:PROMPTS, :PROMPT])
        results[name] = {
            "perplexity": math.exp(np.mean(losses)),
            "gradient_error": float(distance),
            "mean_gap": float(gaps.mean()),
            "most_gap": float(gaps.max()),
        }
    return results


def table(results: Results) -> str:
    formats = "{perplexity:.2f}", "{gradient_error:.1%}", "{mean_gap:.3f}", "{most_gap:.2f}"
    rows = [[name, *(each.format(**row) for each in formats)] for name, row in results.items()]
    return markdown(("", "Perplexity", "Gradient error", "Mean gap", "Largest gap"), rows)


def _loss(model: Any, tokens: jax.Array) -> jax.Array:
    return fusedjax.linear_cross_entropy(model(tokens), model.head, fusedjax.shift_labels(tokens))


def _sampler_gaps(model: Any, prompts: np.ndarray) -> np.ndarray:
    """Returns how far each drawn token's log-probability is from the trainer's."""
    options: dict[str, Any] = {"max_new_tokens": COMPLETION, "eos_token_id": ()}
    tokens, mask, drawn = models.generate(model, prompts, jax.random.key(0), **options)

    @jax.jit
    def log_probs(model: Any, tokens: jax.Array) -> jax.Array:
        return fusedjax.linear_log_probs(model(tokens), model.head, fusedjax.shift_labels(tokens))

    return np.abs(np.roll(log_probs(model, tokens), 1, axis=1) - drawn)[np.asarray(mask)]


if __name__ == "__main__":
    ids = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(builtin_text())["input_ids"]
    rows = np.reshape(ids[: len(ids) // LENGTH * LENGTH], (-1, LENGTH))
    print(table(measure(CHECKPOINT, np.random.default_rng(0).permutation(rows)[:ROWS])))
