"""The compiled loop of `generate`: store prompts, fill the slots, decode a round, and again."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._generation import progress, weights
from fusedjax.models._generation.capacity import Capacity
from fusedjax.models._generation.decoding import Rules, Sampled, decode_round
from fusedjax.models._generation.prefill import Texts, prefill
from fusedjax.models._generation.prompts import Prompts
from fusedjax.models._generation.schedule import Piece, Schedule
from fusedjax.models._generation.storage import Storage


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Program:
    """What the loop is compiled for."""

    plan: Capacity
    shows_progress: bool
    returns_routing: bool


class _State(NamedTuple):
    """`schedule` has a first axis of shards, and any `record` the prompts' experts."""

    schedule: Schedule
    storage: Storage
    sampled: Sampled
    record: jax.Array | None


@jax.jit
def sample_all(
    model: Decoder, prompts: Prompts, vision: Any, rules: Rules, program: Program
) -> tuple[jax.Array, ...]:
    """Returns the results of `generate`, for `[prompts, length]`."""
    plan, count = program.plan, len(prompts.tokens)
    model, vision, rules = jax.lax.stop_gradient((model, vision, rules))
    # Under a caller's `jit` the mask may be a constant, which XLA would fold for minutes.
    prompts = jax.lax.optimization_barrier(prompts)
    head, texts = weights.head_for_sampling(model), Texts.of(prompts, vision)
    model = weights.for_sampling(model, plan.merges)

    def next_piece(schedule: Schedule) -> Piece:
        return jax.vmap(Schedule.next_piece, (0, None))(schedule, texts.lengths)

    def store_piece(carry: tuple[_State, Piece]) -> tuple[_State, Piece]:
        state, piece = carry
        schedule = jax.vmap(Schedule.with_piece)(state.schedule, piece)
        storage, record = prefill(model, texts, schedule, piece, state.storage, state.record)
        return _State(schedule, storage, state.sampled, record), next_piece(schedule)

    def no_experts(*shape: int) -> jax.Array | None:
        per_token = len(model.config.expert_layers), model.config.num_experts_per_tok
        return jnp.full((*shape, *per_token), -1, jnp.int32) if program.returns_routing else None

    def run_round(state: _State) -> _State:
        (schedule, storage, sampled, record), _ = jax.lax.while_loop(
            lambda carry: (carry[1].prompts >= 0).any(),
            store_piece,
            (state, next_piece(state.schedule)),
        )
        schedule = jax.vmap(Schedule.for_round)(schedule)
        is_new = (schedule.members >= 0) & (schedule.ages == 0)
        storage = storage.forked(plan, schedule.members // plan.group, is_new)
        schedule, layers, sampled = decode_round(
            weights.for_steps(model), head, texts, rules, schedule, storage.layers, sampled
        )
        if program.shows_progress:
            progress.report(sampled, rules.end_ids)
        return _State(schedule, storage._replace(layers=layers), sampled, record)

    firsts = jnp.arange(plan.shards, dtype=jnp.int32) * plan.prompts
    shape = count * plan.group, plan.steps
    start = _State(
        jax.vmap(functools.partial(Schedule.empty, plan, total=count))(firsts),
        Storage.empty(model, plan),
        Sampled.empty(*shape, wide_dtype(model.dtype), no_experts(*shape)),
        no_experts(count, plan.length),
    )
    end = jax.lax.while_loop(
        lambda state: jax.vmap(Schedule.has_work)(state.schedule).any(),
        run_round,
        varying.along(varying.axes_of((model, prompts, rules)), start),
    )
    rows = jax.tree.map(lambda each: each.repeat(plan.group, axis=0), prompts)
    results = rows.completed(*end.sampled[:3], pad_id=rules.pad_id)
    if end.record is None:
        return results
    return *results, rows.routed(end.record.repeat(plan.group, axis=0), end.sampled.expert_ids)
