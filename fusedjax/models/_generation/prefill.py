"""Runs a piece of the prompts through the training kernels, and stores what the layers keep."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import Inputs, SequenceLayout
from fusedjax.models._common.paged import Paged
from fusedjax.models._common.sharding import keep_split
from fusedjax.models._generation import storage as stored
from fusedjax.models._generation.capacity import Capacity
from fusedjax.models._generation.prompts import Prompts
from fusedjax.models._generation.schedule import Piece, Schedule
from fusedjax.models._generation.storage import Storage


class Texts(NamedTuple):
    """The prompts without their padding. A prompt's last token is left to its rows' first step.

    Attributes:
        tokens: Each prompt from the start of its row, and then -1, `[prompts, length]`.
        columns: Where each of those tokens lay in the caller's row.
        positions: Theirs, with a last axis of 3 if there are images.
        lengths: How many come before the last, `[prompts]`.
    """

    tokens: jax.Array
    columns: jax.Array
    positions: jax.Array
    lengths: jax.Array
    given: Prompts
    vision: Any

    @classmethod
    def of(cls, prompts: Prompts, vision: Any) -> Self:
        # A refused row is NaN in the end. Until then it must not spoil those that share its piece.
        tokens = jnp.where(prompts.is_refused[:, None], 0, prompts.tokens)
        columns = jnp.argsort(~prompts.is_real, axis=1, stable=True)
        counts = jnp.maximum(prompts.is_real.sum(1, dtype=jnp.int32), 1)
        positions = jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
        tokens = jnp.where(positions < counts[:, None], jnp.take_along_axis(tokens, columns, 1), -1)
        if vision is not None:
            positions = vision.positions(tokens.shape[1], prompts.is_real, None)
            positions = jnp.take_along_axis(positions, columns[..., None], axis=1)
        return cls(tokens, columns, positions, counts - 1, prompts, vision)

    def last(self, prompts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns these prompts' last tokens, and their positions, which are those of text."""
        at = prompts, self.lengths[prompts]
        return self.tokens[at], jnp.atleast_3d(self.positions)[at][:, 0]


def prefill(
    model: Decoder, texts: Texts, schedule: Schedule, piece: Piece, storage: Storage, record: Any
) -> tuple[Storage, Any]:
    """Stores a piece of each shard's prompts, which `schedule` has already given their pages.

    Any `record`, `[prompts, length, layers, k]`, gets the tokens' experts where they lay.
    """
    plan = schedule.plan
    located = jax.vmap(functools.partial(_locate, plan))(piece, schedule.prompt_pages)
    which, prompts, slots, *places = (
        keep_split(model.axes, jax.lax.collapse(each, 0, 2), "batch") for each in located
    )
    segment_ids = jnp.where(slots < 0, 0, 1 + which if plan.packs else 1)
    if texts.vision is None:
        x = model._embed(Inputs(texts.tokens[prompts, slots], segment_ids, None, None))
    else:
        x = _with_images(model, texts, prompts[:, 0], segment_ids)
    layout = SequenceLayout(texts.positions[prompts, slots], segment_ids, slots=slots)
    fresh = stored.fresh_states(model, plan, plan.piece_shape[0])
    states = stored.with_pages(fresh, storage.layers, stored.using(plan, places=places))
    _, states, routings = model._through_layers(x, layout, states)
    if record is not None:
        at = jnp.where(slots < 0, len(record), prompts), texts.columns[prompts, slots]
        record = record.at[at].set(jnp.stack([x.expert_ids for x in routings], 2), mode="drop")

    def keep(entries: jax.Array, rows: jax.Array) -> jax.Array:
        return stored.put_by_shard(plan, entries, piece.entries, rows)

    storage = Storage(
        stored.with_pages(storage.layers, states, Paged.at_rest),
        jax.tree.map(keep, storage.prompts, stored.unpaged(states)),
    )
    return storage, record


def _locate(plan: Capacity, piece: Piece, tables: tuple[jax.Array, ...]) -> list[jax.Array]:
    """Returns each token's item of the piece, its prompt, and its index there and in each pool."""
    rows, length = plan.piece_shape
    flat = jnp.arange(rows * length, dtype=jnp.int32).reshape(rows, length)
    which = jnp.searchsorted(piece.starts, flat, side="right", method="scan_unrolled") - 1
    prompts, entries, starts, lengths = (each[which] for each in piece)
    index = jnp.where((prompts >= 0) & (flat - starts < lengths), flat - starts, -1)
    found = [which, prompts, index]
    for table in tables:
        page, columns = index // plan.page, table.shape[1]
        # Under a window, only the last pages are kept.
        is_kept = (index >= 0) & (page + columns > (lengths - 1) // plan.page)
        place = table[entries, page % columns] * plan.page + index % plan.page
        found.append(jnp.where(is_kept, place, -1))
    return found


def _with_images(
    model: Decoder, texts: Texts, prompts: jax.Array, segment_ids: jax.Array
) -> jax.Array:
    """Embeds the prompts where they lay, which is where `vision` has their placeholders."""
    is_earlier = texts.given.is_earlier().astype(jnp.int32)
    given = Inputs(texts.given.tokens, is_earlier, None, None, texts.vision)
    x = model._embed(jax.tree.map(lambda each: each[prompts], given).as_rows(model.axes))
    x = jnp.take_along_axis(x, texts.columns[prompts][..., None], axis=1)
    return jnp.where(segment_ids[..., None] == 0, 0, x)
