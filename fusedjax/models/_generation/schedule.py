"""Which row runs in which slot, and which pages it holds. This is one shard's, between rounds.

A prompt is stored in an entry, and its group's rows then wait for slots. A row takes pages as it
grows. If they run out, the youngest rows give theirs back and wait again. The oldest can always
grow, because the prompts leave room for one whole completion, and so every call ends.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.rows import put
from fusedjax.models._generation.capacity import Capacity


class Piece(NamedTuple):
    """The prompts to store next, each `[piece_prompts]`. Past the last, the first two hold -1.

    Attributes:
        starts: Where each begins among the piece's tokens.
    """

    prompts: jax.Array
    entries: jax.Array
    starts: jax.Array
    lengths: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """In every table, -1 is nothing.

    Attributes:
        next_prompt: The first of the shard's prompts that has not been stored.
        last_prompt: The one after its last.
        prompts: Each entry's prompt.
        is_waiting: Which rows of its group have yet to end and hold no slot, `[entries, group]`.
        members: Each slot's row, as an index into that.
        ages: How many tokens each slot has fed.
        prompt_pages: For each window, the entries' tables.
        own_pages: And the slots'.
    """

    plan: Capacity = dataclasses.field(metadata={"static": True})
    next_prompt: jax.Array
    last_prompt: jax.Array
    prompts: jax.Array
    is_waiting: jax.Array
    members: jax.Array
    ages: jax.Array
    prompt_pages: tuple[jax.Array, ...]
    own_pages: tuple[jax.Array, ...]

    @classmethod
    def empty(cls, plan: Capacity, first_prompt: jax.Array, total: int) -> Self:
        prompt_columns, own_columns = zip(*map(plan.columns, plan.windows), strict=True)
        return cls(
            plan,
            next_prompt=first_prompt,
            last_prompt=jnp.minimum(first_prompt + plan.prompts, total),
            prompts=_nothing(plan.entries),
            is_waiting=jnp.zeros((plan.entries, plan.group), bool),
            members=_nothing(plan.slots),
            ages=jnp.zeros(plan.slots, jnp.int32),
            prompt_pages=tuple(_nothing(plan.entries, each) for each in prompt_columns),
            own_pages=tuple(_nothing(plan.slots, each) for each in own_columns),
        )

    def has_work(self) -> jax.Array:
        return (self.next_prompt < self.last_prompt) | (self.prompts >= 0).any()

    def rows(self) -> jax.Array:
        """Returns each slot's row of the whole call."""
        entries, within = jnp.divmod(self.members, self.plan.group)
        return jnp.where(self.members < 0, -1, self.prompts[entries] * self.plan.group + within)

    def slots_of_entries(self) -> jax.Array:
        """Returns the slot of each row, `[entries, group]`."""
        slots = put(_nothing(self.is_waiting.size), self.members, _indices(self.plan.slots))
        return slots.reshape(self.is_waiting.shape)

    def next_piece(self, lengths: jax.Array) -> Piece:
        """Returns as many of the next prompts as fit, if a slot has no row to take."""
        plan, order = self.plan, _indices(self.plan.piece_prompts)
        prompts, entries = self.next_prompt + order, _first(self.prompts < 0, len(order))
        sizes = lengths.at[prompts].get(mode="clip")
        starts = _sums(sizes) - sizes if plan.packs else order * plan.length
        free_slots, waiting = (self.members < 0).sum(), self.is_waiting.sum()
        fits = (prompts < self.last_prompt) & (entries >= 0) & (free_slots > waiting)
        fits &= starts + sizes <= plan.piece_shape[0] * plan.piece_shape[1]

        prompt_columns, own_columns = plan.columns(plan.windows[0])
        held = (self.prompt_pages[0] >= 0).sum() + _sums(self._pages(sizes, prompt_columns))
        starting = jnp.minimum(waiting + order * plan.group + 1, free_slots)
        rows = self._roomy(self.ages, self.members >= 0).sum() + starting * self._roomy(0, True)
        has_pages = fits & (held + jnp.maximum(rows, own_columns) <= plan.pages)
        # A piece costs the same however full it is, so it waits for the pages of half of itself.
        fits = has_pages & ((2 * has_pages.sum() >= fits.sum()) | (self.prompts < 0).all())
        return Piece(jnp.where(fits, prompts, -1), jnp.where(fits, entries, -1), starts, sizes)

    def with_piece(self, piece: Piece) -> Self:
        """Gives the piece's prompts their entries and pages."""
        lengths = put(jnp.zeros_like(self.prompts), piece.entries, piece.lengths)
        tables = zip(self.plan.windows, self.prompt_pages, self.own_pages, strict=True)
        return dataclasses.replace(
            self,
            next_prompt=self.next_prompt + (piece.prompts >= 0).sum(dtype=jnp.int32),
            prompts=put(self.prompts, piece.entries, piece.prompts),
            is_waiting=put(self.is_waiting, piece.entries, True),
            prompt_pages=tuple(self._grown(*each, lengths) for each in tables),
        )

    def for_round(self) -> Self:
        """Fills the free slots, oldest prompt first, and gives every row its next round's pages."""
        plan = self.plan
        room = plan.pages - (self.prompt_pages[0] >= 0).sum()
        if plan.pages < plan.most_pages(plan.windows[0]):
            self = self._without_youngest(room)
        room -= self._roomy(self.ages, self.members >= 0).sum()
        order = jnp.argsort(self.prompts).astype(jnp.int32)
        places = (order[:, None] * plan.group + _indices(plan.group)[None]).ravel()
        queue = _first(self.is_waiting.ravel()[places], plan.slots)
        slots = _first(self.members < 0, plan.slots)
        starts = (queue >= 0) & (slots >= 0) & (_indices(plan.slots) < room // self._roomy(0, True))
        chosen, slots = jnp.where(starts, places[queue], -1), jnp.where(starts, slots, -1)
        members, ages = put(self.members, slots, chosen), put(self.ages, slots, 0)
        lengths = jnp.where(members >= 0, jnp.minimum(ages + plan.round, plan.steps), 0)
        tables = zip(plan.windows, self.own_pages, self.prompt_pages, strict=True)
        return dataclasses.replace(
            self,
            is_waiting=put(self.is_waiting.ravel(), chosen, False).reshape(self.is_waiting.shape),
            members=members,
            ages=ages,
            own_pages=tuple(self._grown(*each, lengths) for each in tables),
        )

    def after_round(self, ages: jax.Array, is_running: jax.Array) -> Self:
        """Frees the slots of the rows that ended, and the entries of the groups that did."""
        self = dataclasses.replace(self._keeping(is_running), ages=ages)
        is_needed = (self.is_waiting | (self.slots_of_entries() >= 0)).any(1)
        return dataclasses.replace(
            self,
            prompts=jnp.where(is_needed, self.prompts, -1),
            prompt_pages=tuple(jnp.where(is_needed[:, None], x, -1) for x in self.prompt_pages),
        )

    def _without_youngest(self, room: jax.Array) -> Self:
        is_running, columns = self.members >= 0, self.own_pages[0].shape[1]
        needs = is_running * self._pages(self.ages + self.plan.round, columns)
        order = jnp.argsort(-self.ages, stable=True)
        stays = put(is_running, order, _sums(needs[order]) <= room)
        is_waiting = put(self.is_waiting.ravel(), jnp.where(stays, -1, self.members), True)
        waiting = dataclasses.replace(self, is_waiting=is_waiting.reshape(self.is_waiting.shape))
        return waiting._keeping(stays)

    def _keeping(self, stays: jax.Array) -> Self:
        own_pages = tuple(jnp.where(stays[:, None], each, -1) for each in self.own_pages)
        members = jnp.where(stays, self.members, -1)
        return dataclasses.replace(self, members=members, own_pages=own_pages)

    def _pages(self, tokens: jax.Array | int, columns: int) -> jax.Array:
        return jnp.minimum(-(-tokens // self.plan.page), columns)

    def _roomy(self, ages: jax.Array | int, is_running: jax.Array | bool) -> jax.Array:
        """Returns a row's pages with one to spare. A row let in without that would soon leave."""
        tokens = ages + self.plan.round + self.plan.page
        return is_running * self._pages(tokens, self.own_pages[0].shape[1])

    def _grown(
        self, window: int | None, table: jax.Array, other: jax.Array, tokens: jax.Array
    ) -> jax.Array:
        """Returns `table` with pages for that many tokens a row. Free ones are in neither table."""
        taken = jnp.concatenate([table.ravel(), other.ravel()])
        is_free = put(jnp.ones(self.plan.pool_pages(window), bool), taken, False)
        columns = table.shape[1]
        wanted = (table < 0) & (_indices(columns)[None] < self._pages(tokens, columns)[:, None])
        ranks = _sums(wanted.ravel()).reshape(table.shape) - 1
        return jnp.where(wanted, _first(is_free, len(is_free))[ranks], table)


def _first(mask: jax.Array, count: int) -> jax.Array:
    """Returns the indices of the first true entries, and then -1."""
    return put(_nothing(count), jnp.where(mask, _sums(mask) - 1, -1), _indices(len(mask)))


def _nothing(*shape: int) -> jax.Array:
    return jnp.full(shape, -1, jnp.int32)


def _indices(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)


def _sums(values: jax.Array) -> jax.Array:
    return jnp.cumsum(values, dtype=jnp.int32)
