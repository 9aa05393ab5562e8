"""Sampling beside the time of its bytes, and a whole GRPO iteration."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fusedjax
from benchmarks.jobs.problems import KL_WEIGHT, RANK, Iteration, milliseconds
from benchmarks.results.markdown import Results
from fusedjax import models, objectives
from fusedjax.models._generation.capacity import ROUND

_END = 0
_COPIED_BYTES = 2**32
_DTYPES: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


def bandwidth() -> float:
    """Returns the bytes that a plain copy reads and writes in a millisecond."""
    array, copy = jnp.zeros(_COPIED_BYTES // 4), jax.jit(jnp.negative, donate_argnums=0)

    def run(times: int = 20) -> None:
        nonlocal array
        for _ in range(times):
            array = copy(array)
        array.block_until_ready()

    return 20 * 2 * _COPIED_BYTES / milliseconds(run)


def step(job: Iteration, options: dict[str, Any], has_lora: bool = False) -> Results:
    """Returns the time of a call and of its average step, and the least bytes of that step."""
    model = make_model(job)
    least = _least_bytes(model, job)
    if has_lora:
        models.add_lora(model, rank=RANK, rngs=nnx.Rngs(0))
    whole, seconds = _first_call(functools.partial(sample, model, job, [_END], **options))
    # With nothing else to draw, each row ends at once. What is left is the prompts and one round.
    others = np.arange(1, model.config.vocab_size)
    start = milliseconds(functools.partial(sample, model, job, others, **options))
    each = (whole - start) / (job.completion - ROUND)
    return {"ms": whole, "step_ms": each, "bytes": least, "first_call_s": seconds}


def queue(job: Iteration, slots: int, most: int) -> Results:
    """Returns the tokens a second of rows of one length, and of geometric ones with that mean."""
    model = make_model(job)
    # At this temperature, the end is one of `completion` equally likely tokens.
    others = np.arange(job.completion, model.config.vocab_size)
    runs = {"equal": (job, [_END]), "spread": (job._replace(completion=most), others)}
    rates = {}
    for name, (each, unwanted) in runs.items():
        run = functools.partial(sample, model, each, max_running=slots, temperature=1e9)
        run(np.arange(1, model.config.vocab_size))  # Each row ends at once, so this only compiles.
        start = time.perf_counter()
        rates[name] = int(run(unwanted)[1].sum()) / (time.perf_counter() - start)
    return rates


def whole(job: Iteration, groups: int = 2) -> Results:
    """Returns the times of sampling and of the gradients, which take `groups` at a time."""
    model = make_model(job)
    tokens, mask, log_probs = map(np.asarray, sample(model, job, [_END]))
    rows, length = groups * job.group, job.prompt + job.group * job.completion
    total = jax.tree.map(jnp.zeros_like, model)

    def loss(model: Any, packing: Any, rollout: Any) -> tuple[jax.Array, jax.Array]:
        labels = fusedjax.shift_labels(packing.unpack(packing.tokens), where=rollout.mask)
        hidden, objective = model(packing), objectives.grpo(beta=KL_WEIGHT)
        arguments = hidden, model.head, labels, rollout.shift(), objective
        return fusedjax.linear_policy_loss(*arguments, denominator=len(tokens))[0], hidden

    @functools.partial(jax.jit, donate_argnums=0)
    def add(total: Any, *arguments: Any) -> tuple[Any, jax.Array]:
        gradients, hidden = jax.grad(loss, has_aux=True)(*arguments)
        return jax.tree.map(jnp.add, total, gradients), hidden

    def gradients() -> jax.Array:
        nonlocal total
        for part in (slice(at, at + rows) for at in reversed(range(0, len(tokens), rows))):
            packing = fusedjax.pack(tokens[part], length=length, rows=groups)
            rollout = fusedjax.Rollout(mask[part], np.ones(rows), ref_log_probs=log_probs[part])
            total, hidden = add(total, model, packing, rollout)
        return hidden.block_until_ready()

    labels = fusedjax.shift_labels(tokens[:rows], where=mask[:rows])
    again = jnp.roll(fusedjax.linear_log_probs(gradients(), model.head, labels), 1, axis=1)
    gaps = np.abs(again - log_probs[:rows])[mask[:rows]]
    return {
        "sampling_ms": milliseconds(functools.partial(sample, model, job, [_END])),
        "gradients_ms": milliseconds(gradients),
        "mean_gap": float(gaps.mean()),
        "most_gap": float(gaps.max()),
    }


def make_model(job: Iteration) -> Any:
    options: dict[str, Any] = {"quantize": job.quantize, "matmul_dtype": job.matmul_dtype}
    return models.from_config(job.settings, **_DTYPES, **options, rngs=nnx.Rngs(0))


def sample(model: Any, job: Iteration, unwanted: Any, **options: Any) -> Any:
    results = models.generate(
        model,
        job.tokens(),
        jax.random.key(0),
        max_new_tokens=job.completion,
        group_size=job.group,
        eos_token_id=_END,
        suppress_tokens=unwanted,
        **options,
    )
    return jax.block_until_ready(results)


def _first_call(run: Callable[[], Any]) -> tuple[float, float]:
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    return milliseconds(run), seconds


def _least_bytes(model: Any, job: Iteration) -> float:
    """A step reads the weights, each prompt once and each row's own tokens, and rewrites states."""

    def size(tree: Any) -> int:
        return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(tree))

    one, two = (
        size(jax.eval_shape(functools.partial(model.init_cache, 1, n)).layers) for n in (1, 2)
    )
    rows, token = job.prompts * job.group, two - one
    weights = size(model) - (0 if model.lm_head is None else size(model.embed_tokens))
    if job.matmul_dtype is not None:
        weights -= size(model.layers) // 2
    tokens = job.prompts * job.prompt + rows * job.completion / 2
    return weights + token * tokens + 2 * rows * (one - token)
