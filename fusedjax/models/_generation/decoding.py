"""A round of decoding steps, each of which feeds one token to every running row and draws one."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.rows import put
from fusedjax.losses._sharding import HeadCall
from fusedjax.losses.head import Head
from fusedjax.losses.linear_sample import sample, seeds_of
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import Inputs, SequenceLayout
from fusedjax.models._common.paged import Paged
from fusedjax.models._generation import storage as stored
from fusedjax.models._generation.prefill import Texts
from fusedjax.models._generation.schedule import Schedule
from fusedjax.ops.decoding.pages import Tables
from fusedjax.ops.sampling.settings import Settings


class Rules(NamedTuple):
    """How rows draw and end. None of these arrays compiles the program again."""

    key: jax.Array
    settings: Settings
    end_ids: jax.Array
    pad_id: jax.Array


class Sampled(NamedTuple):
    """The completions so far, `[rows, steps]`, and how many tokens each has.

    Attributes:
        expert_ids: Any record of those of each step's fed token, `[rows, steps, layers, k]`.
    """

    tokens: jax.Array
    log_probs: jax.Array
    counts: jax.Array
    expert_ids: jax.Array | None

    @classmethod
    def empty(cls, rows: int, steps: int, dtype: Any, expert_ids: jax.Array | None) -> Self:
        tokens, counts = jnp.full((rows, steps), -1, jnp.int32), jnp.zeros(rows, jnp.int32)
        return cls(tokens, jnp.zeros((rows, steps), dtype), counts, expert_ids)


class _Slots(NamedTuple):
    """What a step changes. `history` has the tokens that a penalty applies to."""

    layers: tuple[Any, ...]
    latest: jax.Array
    ages: jax.Array
    is_running: jax.Array
    history: jax.Array | None


def decode_round(
    model: Decoder,
    head: Head,
    texts: Texts,
    rules: Rules,
    schedule: Schedule,
    layers: tuple[Any, ...],
    sampled: Sampled,
) -> tuple[Schedule, tuple[Any, ...], Sampled]:
    """Returns the last three after a round. A row that ends idles until the round does."""
    plan = schedule.plan
    rows, ages = jax.vmap(Schedule.rows)(schedule).ravel(), schedule.ages.ravel()
    prompts = rows // plan.group
    last_tokens, last_positions = texts.last(prompts)
    tables = _tables(schedule, texts)
    turns = ages[None] + jnp.arange(plan.round, dtype=jnp.int32)[:, None]
    every_row = jnp.broadcast_to(rows, turns.shape)
    # A row that had to give its pages back is fed what it drew, until it is where it was.
    drawn_before = sampled.tokens.at[every_row, turns].get(mode="fill", fill_value=-1)

    def step(slots: _Slots, given: tuple[jax.Array, jax.Array]) -> tuple[_Slots, Any]:
        (seeds, known), (layers, latest, ages, is_running, history) = given, slots
        held = jnp.where(is_running, ages, -1)
        earlier = jnp.where(is_running, texts.lengths[prompts] + ages, -1)
        layout = SequenceLayout((last_positions + ages)[:, None], slots=earlier[:, None])
        using = stored.using(plan, tables=[each._replace(ages=held) for each in tables])
        x = model._embed(Inputs(latest[:, None], None, None, None))
        x, layers, routings = model._through_layers(
            x, layout, stored.with_pages(layers, layers, using)
        )
        call = HeadCall(model.norm(x)[:, 0], head, implementation=model.implementation)
        tokens, log_probs = sample(call, seeds, history, rules.settings)
        tokens = jnp.where(known < 0, tokens, known)
        if history is not None:
            history = jax.vmap(put)(history, plan.length + ages, tokens)
        has_ended = (tokens[:, None] == rules.end_ids[None]).any(1) | (ages + 1 >= plan.steps)
        layers = stored.with_pages(layers, layers, Paged.at_rest)
        after = _Slots(layers, tokens, ages + is_running, is_running & ~has_ended, history)
        ids = None
        if sampled.expert_ids is not None:
            ids = jnp.stack([each.expert_ids[:, 0] for each in routings], axis=1)
        return after, (tokens, log_probs, ids, is_running & (known < 0))

    history = None
    if rules.settings.penalty is not None:
        own = jnp.where(jnp.arange(plan.steps)[None] < ages[:, None], sampled.tokens[rows], -1)
        history = jnp.concatenate([texts.tokens[prompts], own], axis=1)
    latest = jnp.where(ages == 0, last_tokens, sampled.tokens[rows, ages - 1])
    # An idle slot computes too, on a token that gives no NaN.
    start = _Slots(layers, jnp.where(rows < 0, 0, latest), ages, rows >= 0, history)
    seeds = _seeds(rules.key, every_row, turns)
    end, (tokens, log_probs, ids, is_new) = jax.lax.scan(step, start, (seeds, drawn_before))

    at = jnp.where(is_new, every_row, len(sampled.counts)), turns
    sampled = Sampled(
        sampled.tokens.at[at].set(tokens, mode="drop"),
        sampled.log_probs.at[at].set(log_probs, mode="drop"),
        put(sampled.counts, rows, jnp.maximum(sampled.counts[rows], end.ages)),
        None if sampled.expert_ids is None else sampled.expert_ids.at[at].set(ids, mode="drop"),
    )
    outcome = (stored.by_shard(plan, each) for each in (end.ages, end.is_running))
    return jax.vmap(Schedule.after_round)(schedule, *outcome), end.layers, sampled


def _tables(schedule: Schedule, texts: Texts) -> list[Tables]:
    """Returns each window's, with one shard after another."""
    lengths = texts.lengths[schedule.prompts]
    members = jax.vmap(Schedule.slots_of_entries)(schedule)
    tables = [
        Tables(prompt_pages, lengths, members, own_pages, schedule.ages)
        for prompt_pages, own_pages in zip(schedule.prompt_pages, schedule.own_pages, strict=True)
    ]
    return jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), tables)


def _seeds(key: jax.Array, rows: jax.Array, turns: jax.Array) -> jax.Array:
    """Returns the seeds of these rows' draws, which depend on nothing else that runs."""
    # Under `vmap`, other kinds of key than Threefry's give numbers that depend on the whole batch.
    key = jax.random.wrap_key_data(seeds_of(key, ()), impl="threefry2x32")

    def of_draw(row: jax.Array, turn: jax.Array) -> jax.Array:
        return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, row), turn))

    return jax.vmap(jax.vmap(of_draw))(rows, turns)
