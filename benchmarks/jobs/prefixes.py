"""A model's gradients from packings, beside those from the same rows unshared."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fusedjax
from benchmarks.harness.measure import GIB, UNTUNED, Contender, race
from benchmarks.jobs.problems import QWEN3, QWEN3_5, grouped_tokens, milliseconds
from benchmarks.results.markdown import Results
from fusedjax import models, objectives

# Two bfloat16 networks round differently at every layer.
_MOST_GRADIENT_GAP = 0.1


class Job(NamedTuple):
    """Rows that one call takes packed, and that `calls` take unshared.

    Attributes:
        rows: The prompts, the rows of each, and the tokens of a prompt and of a completion.
        packed: The `rows` and `length` of the packing.
        is_padded: Whether the rows end at random, and are half padding on average.
        has_ids: Whether the unshared rows come with `segment_ids`.
    """

    settings: dict[str, Any]
    task: str
    rows: tuple[int, int, int, int]
    packed: tuple[int, int]
    calls: int = 1
    is_padded: bool = False
    has_ids: bool = False


JOBS = {
    "GRPO": Job(QWEN3, "GRPO", (2, 8, 1024, 512), (2, 5120), calls=2),
    "GRPO, Qwen3.5": Job(QWEN3_5, "GRPO", (2, 8, 1024, 512), (2, 5120), calls=2),
    "GRPO, Qwen3.5, twice the rows": Job(QWEN3_5, "GRPO", (4, 8, 1024, 512), (4, 5120), calls=2),
    "DPO": Job(QWEN3, "DPO", (2, 2, 3072, 512), (2, 4096)),
    "SFT, half padding": Job(QWEN3, "SFT", (8, 1, 0, 4096), (1, 16_384), 2, True, True),
    "SFT, half padding, no ids": Job(QWEN3, "SFT", (8, 1, 0, 4096), (1, 16_384), 2, True),
    "SFT, no padding": Job(QWEN3, "SFT", (4, 1, 0, 4096), (4, 4096)),
}


def measure() -> Results:
    """Returns each job's figures, and the time that `pack` takes."""
    return {"timed": {name: race(contenders(job)) for name, job in JOBS.items()}, "pack": packing()}


def packing() -> list[list[float]]:
    """Returns the rows and milliseconds of a GRPO iteration's batch, and of ten times as many."""
    batches = (grouped_tokens(prompts, 8, 1024, 512, QWEN3["vocab_size"]) for prompts in (16, 160))
    return [
        [len(each), milliseconds(functools.partial(fusedjax.pack, each, length=10_240))]
        for each in batches
    ]


def contenders(job: Job, before_running: Callable[[], Any] = lambda: None) -> list[Contender]:
    """Returns both ways to add the rows' gradients to a total, having compared them."""
    tokens, segment_ids, labels = _batch(job)
    make = functools.partial(models.from_config, job.settings, param_dtype=jnp.bfloat16)
    shapes, structure = jax.tree.flatten(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))

    def add_gradients(total: Any, weights: Any, inputs: Any, labels: jax.Array) -> Any:
        def loss(weights: list[jax.Array]) -> jax.Array:
            model = jax.tree.unflatten(structure, weights)
            return _loss(job, model(**inputs), model.head, labels)

        return jax.tree.map(jnp.add, total, jax.grad(loss)(weights))

    def unshared() -> list[tuple[Any, ...]]:
        # Without ids, unshared rows take cuDNN. With them, they skip their padding's attention.
        inputs = {"tokens": tokens} | ({"segment_ids": segment_ids} if job.has_ids else {})
        split = functools.partial(np.split, indices_or_sections=job.calls)
        return [
            jax.tree.map(lambda x, at=at: split(x)[at], (inputs, labels)) for at in range(job.calls)
        ]

    def packed() -> list[tuple[Any, ...]]:
        rows, length = job.packed
        packing = fusedjax.pack(tokens, length=length, rows=rows, segment_ids=segment_ids)
        return [({"tokens": packing}, labels)]

    step = jax.jit(add_gradients, donate_argnums=0, compiler_options=UNTUNED)
    compiled = {way: step.lower(shapes, shapes, *way()[0]).compile() for way in (unshared, packed)}
    before_running()
    weights = jax.tree.leaves(make(rngs=nnx.Rngs(0)))
    totals = {way: jax.tree.map(jnp.zeros_like, weights) for way in compiled}

    def run(way: Callable[[], list[tuple[Any, ...]]]) -> list[jax.Array]:
        for batch in way():
            totals[way] = compiled[way](totals[way], weights, *batch)
        return jax.block_until_ready(totals[way])

    if not (gap := float(_gap(run(packed), run(unshared)))) <= _MOST_GRADIENT_GAP:
        raise SystemExit(f"The results disagree: for {job}, the gradients are {gap:.1e} apart.")
    found = []
    for way, each in compiled.items():
        analysis: Any = each.memory_analysis()
        figures = {"gib": analysis.temp_size_in_bytes / GIB, "rows": len(way()[0][1]), "gap": gap}
        found.append(Contender(way.__name__, functools.partial(run, way), figures))
    return found


def _batch(job: Job) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the tokens, their segment ids and their labels."""
    tokens = grouped_tokens(*job.rows, job.settings["vocab_size"])
    (rows, length), prompt = tokens.shape, job.rows[2]
    sizes = np.full(rows, length)
    if job.is_padded:
        half = np.random.default_rng(0).integers(1, length, rows // 2)
        sizes = np.stack([half, length - half], axis=1).ravel()
    index = np.arange(length)
    labels = np.where(
        (index + 1 >= prompt) & (index + 1 < sizes[:, None]), np.roll(tokens, -1, 1), -100
    )
    return tokens, (index < sizes[:, None]).astype(np.int32), labels.astype(np.int32)


def _loss(job: Job, hidden: jax.Array, head: fusedjax.Head, labels: jax.Array) -> jax.Array:
    """Each adds up over micro-batches."""
    count = job.rows[0] * job.rows[1]
    if job.task == "SFT":
        return fusedjax.linear_cross_entropy(hidden, head, labels, denominator=count * job.rows[3])
    if job.task == "GRPO":
        rollout = fusedjax.Rollout(labels >= 0, 1 + jnp.cos(labels[:, -2]) / 2)
        objective: Any = objectives.grpo()
        return fusedjax.linear_policy_loss(
            hidden, head, labels, rollout, objective, denominator=count
        )[0]
    hidden, labels = (each.reshape(-1, 2, *each.shape[1:]) for each in (hidden, labels))
    # So small a `beta` keeps the sums' rounding from changing the weight of a pair.
    objective, reference = objectives.dpo(beta=1e-3), jnp.zeros(labels.shape[:2])
    return fusedjax.linear_preference_loss(
        hidden, head, labels, objective, ref_log_probs=reference
    )[0]


@jax.jit
def _gap(actual: list[jax.Array], expected: list[jax.Array]) -> jax.Array:
    def norm(arrays: Any) -> jax.Array:
        return jnp.sqrt(sum(jnp.square(each.astype(jnp.float32)).sum() for each in arrays))

    return norm(map(jnp.subtract, actual, expected)) / norm(expected)
