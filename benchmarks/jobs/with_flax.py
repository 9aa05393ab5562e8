"""Steps in Flax NNX, with fusedjax's ops or with stock ones."""

import gc
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import fusedjax
from benchmarks.harness.measure import GIB, UNTUNED
from benchmarks.jobs import stock_flax
from benchmarks.jobs.problems import KL_WEIGHT, LEARNING_RATE, Batch, Outcome, Problem, milliseconds
from fusedjax import models, objectives
from fusedjax.demo._harness.errors import if_it_fits

_DTYPES: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
# The search for the most rows goes by this factor.
_STRIDE = 1.05


def _sft(model: Any, teacher: None, batch: Batch) -> jax.Array:
    labels = fusedjax.shift_labels(batch.tokens)
    return fusedjax.linear_cross_entropy(model(batch.tokens), model.head, labels)


def _packed_sft(model: Any, teacher: None, batch: Batch) -> jax.Array:
    labels = fusedjax.shift_labels(batch.tokens, segment_ids=batch.segment_ids)
    hidden = model(batch.tokens, segment_ids=batch.segment_ids)
    return fusedjax.linear_cross_entropy(hidden, model.head, labels)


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
    "fusedjax": {
        "SFT": _sft,
        "packed SFT": _packed_sft,
        "GRPO": _grpo,
        "distillation": _distillation,
    },
    "stock": stock_flax.LOSSES,
}


def measure(problem: Problem, folder: str) -> dict[str, Outcome | None]:
    """Writes the problem's checkpoints, and times each library. `None` did not fit."""
    for seed in range(1 + (problem.task == "distillation")):
        if not problem.checkpoint(folder, seed).exists():
            models.save_pretrained(_random_model(problem, seed), problem.checkpoint(folder, seed))
    has_stock = problem.settings["model_type"] in stock_flax.MODEL_TYPES
    libraries = LIBRARIES if has_stock else ["fusedjax"]
    return {name: _try(name, problem, folder) for name in libraries}


def most_tokens(problem: Problem, folder: str, limit: int | None = None) -> dict[str, int]:
    """Returns the most tokens, in rows like the problem's, with which each library ran a step.

    It starts from what the memory plans of two sizes predict, and goes up or down from there.
    """
    limit = limit or jax.devices()[0].memory_stats()["bytes_limit"]
    few, length = problem.shape

    def with_rows(rows: int) -> Problem:
        return problem._replace(shape=(rows, length))

    def most_rows(name: str) -> int:
        def fits(rows: int) -> bool:
            return _try(name, with_rows(rows), folder, is_timed=False) is not None

        small, large = (_planned_bytes(name, with_rows(each)) for each in (few, 2 * few))
        rows = few + few * (limit - small) // (large - small)
        if fits(rows):
            while fits(more := math.ceil(rows * _STRIDE)):
                rows = more
            return rows
        while (rows := int(rows / _STRIDE)) > 0 and not fits(rows):
            pass
        return rows

    return {name: most_rows(name) * length for name in LIBRARIES}


def compile_step(library: str, problem: Problem) -> Any:
    """Returns a step on flat arrays. Taking modules apart costs the host milliseconds a step."""

    def make() -> Any:
        return _arguments(problem, lambda seed: _random_model(problem, seed))

    (state, structure), (fixed, fixed_structure) = map(jax.tree.flatten, jax.eval_shape(make))

    def step(state: list[jax.Array], fixed: list[jax.Array]) -> Any:
        model, optimizer = jax.tree.unflatten(structure, state)
        rest = jax.tree.unflatten(fixed_structure, fixed)
        loss, gradients = jax.value_and_grad(LIBRARIES[library][problem.task])(model, *rest)
        optimizer.update(model, gradients)
        return jax.tree.leaves((model, optimizer)), loss

    lowered = jax.jit(step, donate_argnums=0).lower(state, fixed)
    return lowered.compile(None if problem.is_tuned else UNTUNED)


def _random_model(problem: Problem, seed: int) -> Any:
    return models.from_config(problem.settings, **_DTYPES, remat=problem.remat, rngs=nnx.Rngs(seed))


def _arguments(problem: Problem, model_of_seed: Callable[[int], Any]) -> tuple[Any, Any]:
    """Returns what a step changes, and what it only reads."""
    model, teacher = model_of_seed(0), model_of_seed(1) if problem.task == "distillation" else None
    optimizer: Any = nnx.Optimizer(model, optax.adamw(LEARNING_RATE), wrt=nnx.Param)
    return (model, optimizer), (teacher, jax.device_put(problem.batch()))


def _planned_bytes(library: str, problem: Problem) -> int:
    plan = compile_step(library, problem).memory_analysis()
    return plan.argument_size_in_bytes + plan.temp_size_in_bytes


def _try(library: str, problem: Problem, folder: str, is_timed: bool = True) -> Outcome | None:
    gc.collect()  # The last step's modules hold their arrays in cycles.

    def run() -> Outcome:
        step = _Step(compile_step(library, problem), problem, folder)
        loss, gradient = step(), step.mean_gradient()
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            raise SystemExit(f"The step of {library} is not finite, for {problem}.")
        figures = {"gib": step.compiled.memory_analysis().temp_size_in_bytes / GIB}
        return Outcome(figures | ({"ms": milliseconds(step)} if is_timed else {}), loss, gradient)

    return if_it_fits(run)


class _Step:
    """A compiled step, with the arrays of the problem's checkpoints."""

    def __init__(self, compiled: Any, problem: Problem, folder: str) -> None:
        changed, fixed = _arguments(
            problem,
            lambda seed: models.from_pretrained(problem.checkpoint(folder, seed), **_DTYPES),
        )
        self.state, self.structure = jax.tree.flatten(changed)
        self.compiled, self.fixed = compiled, jax.tree.leaves(fixed)

    def __call__(self) -> float:
        self.state, loss = self.compiled(self.state, self.fixed)
        return float(loss)

    def mean_gradient(self) -> np.ndarray:
        _, optimizer = jax.tree.unflatten(self.structure, self.state)
        layer = optimizer.opt_state[0].mu["layers"][0]
        last = (
            layer["self_attn"]["o_proj"] if "experts" in layer["mlp"] else layer["mlp"]["down_proj"]
        )
        return np.asarray(last["kernel"][...], np.float32)
