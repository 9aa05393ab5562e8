"""Steps in Flax NNX, with fusedjax's ops or with stock ones."""

import functools
import gc
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import fusedjax
from benchmarks.measure import GIB
from benchmarks.steps import stock_flax
from benchmarks.steps.problems import (
    KL_WEIGHT,
    LEARNING_RATE,
    Batch,
    Outcome,
    Problem,
    milliseconds,
)
from fusedjax import models, objectives
from fusedjax.demo.errors import if_it_fits

_DTYPES: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
# The search for the most rows steps down by this much.
_BACK_OFF = 0.95


def _sft(model: Any, teacher: None, batch: Batch) -> jax.Array:
    labels = fusedjax.shift_labels(batch.tokens)
    return fusedjax.linear_cross_entropy(model(batch.tokens), model.head, labels)


def _grpo(model: Any, teacher: None, batch: Batch) -> jax.Array:
    labels, objective = fusedjax.shift_labels(batch.tokens), objectives.grpo(beta=KL_WEIGHT)
    rollout = fusedjax.Rollout(labels >= 0, batch.advantages, ref_log_probs=batch.ref_log_probs)
    hidden = model(batch.tokens)
    return fusedjax.linear_policy_loss(hidden, model.head, labels, rollout, objective)[0]


def _distillation(model: Any, teacher: Any, batch: Batch) -> jax.Array:
    target = fusedjax.Teacher(teacher(batch.tokens), teacher.head)
    hidden, labels = model(batch.tokens), fusedjax.shift_labels(batch.tokens)
    return fusedjax.linear_distillation_loss(hidden, model.head, target, labels, objectives.jsd())[
        0
    ]


LIBRARIES: dict[str, dict[str, Any]] = {
    "fusedjax": {"SFT": _sft, "GRPO": _grpo, "distillation": _distillation},
    "stock": stock_flax.LOSSES,
}


def measure(problem: Problem, folder: str) -> dict[str, Outcome | None]:
    """Writes the problem's checkpoints, and times each library. `None` did not fit."""
    for seed in range(1 + (problem.task == "distillation")):
        if not problem.checkpoint(folder, seed).exists():
            model = models.from_config(problem.settings, **_DTYPES, rngs=nnx.Rngs(seed))
            models.save_pretrained(model, problem.checkpoint(folder, seed))
            del model
    return {name: _try(name, problem, folder) for name in LIBRARIES}


def most_tokens(problem: Problem, folder: str, limit: int | None = None) -> dict[str, int]:
    """Returns the most tokens, in rows like the problem's, with which each library ran a step.

    It starts from what the memory plans of two sizes predict, and steps down.
    """
    limit = limit or jax.devices()[0].memory_stats()["bytes_limit"]
    found, (few, length) = {}, problem.shape

    def with_rows(rows: int) -> Problem:
        return problem._replace(shape=(rows, length))

    for name in LIBRARIES:
        small, large = (_planned_bytes(name, with_rows(each), folder) for each in (few, 2 * few))
        rows = few + few * (limit - small) // (large - small)
        while rows > 0 and _try(name, with_rows(rows), folder, is_timed=False) is None:
            rows = int(_BACK_OFF * rows)
        found[name] = max(rows, 0) * length
    return found


def _planned_bytes(library: str, problem: Problem, folder: str) -> int:
    plan = _Step(library, problem, folder).compiled.memory_analysis()
    return plan.argument_size_in_bytes + plan.temp_size_in_bytes


def _try(library: str, problem: Problem, folder: str, is_timed: bool = True) -> Outcome | None:
    gc.collect()  # The last step's modules hold their arrays in cycles.

    def run() -> Outcome:
        step = _Step(library, problem, folder)
        loss, gradient = step(), step.mean_gradient()
        figures = {"gib": step.compiled.memory_analysis().temp_size_in_bytes / GIB}
        figures |= {"compile_s": step.seconds} | ({"ms": milliseconds(step)} if is_timed else {})
        return Outcome(figures, loss, gradient)

    return if_it_fits(run)


class _Step:
    """A compiled step on flat arrays. Taking modules apart costs the host milliseconds a step."""

    def __init__(self, library: str, problem: Problem, folder: str) -> None:
        load: Any = functools.partial(models.from_pretrained, **_DTYPES)
        model = load(problem.checkpoint(folder), remat=problem.remat)
        teacher = load(problem.checkpoint(folder, 1)) if problem.task == "distillation" else None
        optimizer: Any = nnx.Optimizer(model, optax.adamw(LEARNING_RATE), wrt=nnx.Param)
        self.state, self.structure = jax.tree.flatten((model, optimizer))
        self.fixed, fixed_structure = jax.tree.flatten(jax.device_put((teacher, problem.batch())))

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state: list[jax.Array], fixed: list[jax.Array]) -> Any:
            model, optimizer = jax.tree.unflatten(self.structure, state)
            rest = jax.tree.unflatten(fixed_structure, fixed)
            loss, gradients = jax.value_and_grad(LIBRARIES[library][problem.task])(model, *rest)
            optimizer.update(model, gradients)
            return jax.tree.leaves((model, optimizer)), loss

        start = time.perf_counter()
        self.compiled: Any = step.lower(self.state, self.fixed).compile()
        self.seconds = time.perf_counter() - start

    def __call__(self) -> float:
        self.state, loss = self.compiled(self.state, self.fixed)
        return float(loss)

    def mean_gradient(self) -> np.ndarray:
        _, optimizer = jax.tree.unflatten(self.structure, self.state)
        mean = optimizer.opt_state[0].mu["layers"][0]["mlp"]["down_proj"]["kernel"]
        return np.asarray(mean[...], np.float32)
