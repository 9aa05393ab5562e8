"""Steps of a large model on one card: with adapters, from 4 bits, and of every weight."""

import gc
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import fusedjax
from benchmarks.harness.measure import GIB
from benchmarks.jobs.problems import LEARNING_RATE, RANK, FineTuning, milliseconds
from benchmarks.results.markdown import Results
from fusedjax import models, optim


class Step(NamedTuple):
    """A compiled step, and the seconds that tracing and compiling it took."""

    compiled: Any
    seconds: float

    @property
    def gib(self) -> float:
        """All that it needs on the device: weights, the optimizer's state and activations."""
        plan = self.compiled.memory_analysis()
        return (plan.argument_size_in_bytes + plan.temp_size_in_bytes) / GIB


def measure(job: FineTuning) -> Results:
    """Returns a step's time, its memory, and the time that it took to compile."""
    gc.collect()  # The last job's modules hold their arrays in cycles.
    step = compile_step(job)
    state, fixed = map(jax.tree.leaves, _arguments(job)[1:])

    def run() -> None:
        nonlocal state
        state, loss = step.compiled(state, fixed)
        if not math.isfinite(loss):
            raise SystemExit(f"The loss is not finite, for {job}.")

    start = time.perf_counter()
    run()
    first = 1000 * (time.perf_counter() - start)
    # A step of many seconds has no warm-up to speak of.
    ms = first if first > 10_000 else milliseconds(run)
    return {"ms": ms, "gib": step.gib, "compile_s": step.seconds}


def compile_step(job: FineTuning) -> Step:
    """Compiles for flat arrays, without making them."""
    graphs = []

    def arrays() -> Any:
        graph, *rest = _arguments(job)
        graphs.append(graph)
        return rest

    (state, structure), (fixed, fixed_structure) = map(jax.tree.flatten, jax.eval_shape(arrays))

    def step(state: list[jax.Array], fixed: list[jax.Array]) -> Any:
        (trained, moments), (frozen, tokens) = map(
            jax.tree.unflatten, (structure, fixed_structure), (state, fixed)
        )

        def loss(trained: Any) -> jax.Array:
            model = nnx.merge(graphs[0], trained, frozen)
            labels = fusedjax.shift_labels(tokens)
            return fusedjax.linear_cross_entropy(model(tokens), model.head, labels)

        value, gradients = jax.value_and_grad(loss)(trained)
        updates, moments = _optimizer(job).update(gradients, moments, trained)
        return jax.tree.leaves((optax.apply_updates(trained, updates), moments)), value

    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0).lower(state, fixed).compile()
    return Step(compiled, time.perf_counter() - start)


def _optimizer(job: FineTuning) -> optax.GradientTransformation:
    if job.has_lora:
        return optax.adamw(LEARNING_RATE)
    return optim.adamw(LEARNING_RATE, moment_bits=8)


def _arguments(job: FineTuning) -> tuple[Any, Any, Any]:
    """Returns the model's graph, what a step changes, and what it only reads."""
    options: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    options |= {"remat": job.remat, "quantize": job.quantize, "rngs": nnx.Rngs(0)}
    model = models.from_config(job.settings, **options)
    if job.has_lora:
        models.add_lora(model, rank=RANK, rngs=nnx.Rngs(1))
    parts: Any = nnx.split(model, nnx.LoRAParam if job.has_lora else nnx.Param, ...)
    graph, trained, frozen = parts
    tokens = np.random.default_rng(0).integers(job.settings["vocab_size"], size=job.shape)
    return graph, (trained, _optimizer(job).init(trained)), (frozen, jnp.asarray(tokens))
