"""Trains one model from scratch in bfloat16 and in float8, and compares their held-out losses.

It needs a GPU: `python -m benchmarks.jobs.float8_training`.
"""

import functools
import pathlib
import sysconfig
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import fusedjax
from benchmarks.results.markdown import markdown
from fusedjax import models

# 114M parameters. A token is a byte, so nearly all of them are in the layers.
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
# Each has a seed, for the weights and the order of the rows, and a `matmul_dtype`.
RUNS: dict[str, tuple[int, Any]] = {
    "bfloat16": (0, None),
    "bfloat16, another seed": (1, None),
    "float8": (0, jnp.float8_e4m3fn),
}
_LEARNING_RATE, _WARM_SHARE, _HELD_OUT_EVERY = 6e-4, 0.1, 20


class Plan(NamedTuple):
    """The size of a run."""

    settings: dict[str, Any] = SETTINGS
    steps: int = 1000
    rows: int = 16
    length: int = 512


def library_source(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns rows of bytes from Python's standard library, to train on and from other files."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    others = {"site-packages", "dist-packages", "test", "encodings"}
    paths = sorted(x for x in root.rglob("*.py") if not others & set(x.relative_to(root).parts))
    held_out = paths[::_HELD_OUT_EVERY]

    def rows(files: list[pathlib.Path]) -> np.ndarray:
        text = np.frombuffer(b"".join(each.read_bytes() for each in files), np.uint8)
        return text[: len(text) // length * length].reshape(-1, length).astype(np.int32)

    return rows(sorted(set(paths) - set(held_out))), rows(held_out)


def held_out_loss(plan: Plan, seed: int, matmul_dtype: Any, rows: Any, held_out: Any) -> float:
    """Trains float32 parameters with AdamW, and evaluates in the precision that it trained in."""
    options: dict[str, Any] = {"dtype": jnp.bfloat16, "matmul_dtype": matmul_dtype}
    model = models.from_config(plan.settings, **options, rngs=nnx.Rngs(seed))
    warm = int(_WARM_SHARE * plan.steps)
    rates = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, warm, plan.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rates, b2=0.95))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Any, state: Any, tokens: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(_loss)(model, tokens), state, model)
        return optax.apply_updates(model, updates), state

    state, order = optimizer.init(model), np.random.default_rng(seed).permutation(len(rows))
    for batch in np.resize(order, (plan.steps, plan.rows)):
        model, state = step(model, state, rows[batch])
    whole = held_out[: len(held_out) // plan.rows * plan.rows].reshape(-1, plan.rows, plan.length)
    return float(np.mean([jax.jit(_loss)(model, each) for each in whole]))


def table(losses: dict[str, float]) -> str:
    first = next(iter(losses.values()))
    rows = [[name, f"{loss:.4f}", f"{loss / first - 1:+.2%}"] for name, loss in losses.items()]
    return markdown(("", "Held-out loss", "Beside the first"), rows)


def _loss(model: Any, tokens: jax.Array) -> jax.Array:
    return fusedjax.linear_cross_entropy(model(tokens), model.head, fusedjax.shift_labels(tokens))


if __name__ == "__main__":
    text = library_source(Plan().length)
    print(table({name: held_out_loss(Plan(), *run, *text) for name, run in RUNS.items()}))
