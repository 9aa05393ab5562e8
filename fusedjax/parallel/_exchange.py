"""Sends each token to the devices that hold its experts, and brings the results back.

Each pair of devices has room for a little more than an even share of the choices. What does not fit
goes in further rounds, as many as the routing needs. So no token is dropped, and no routing needs
more memory than another. The backward pass computes those further rounds again.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import derivatives, rows, shard, varying
from fusedjax._base.axes import Names, among, without
from fusedjax._base.dtypes import wide_dtype

# Takes tokens `[T, H]`, their experts and weights `[T, k]`, and the experts' arrays.
Experts = Callable[[jax.Array, jax.Array, jax.Array, Any], jax.Array]

SPARE_ROOM = 1.25
_LEAST_ROOM = 16


class _Sorted(NamedTuple):
    """One device's choices, each `[T * k]`, and what `rows.by_key` makes of their devices."""

    ids: jax.Array
    devices: jax.Array
    order: jax.Array
    firsts: jax.Array
    ranks: jax.Array


def through_experts(
    experts: Experts, names: Names, x: jax.Array, ids: jax.Array, weights: jax.Array, arrays: Any
) -> jax.Array:
    """Returns what `experts` gives with all the experts, which are split along `names`.

    Along an axis that does not split the tokens, nothing is sent: the devices add up their parts.
    """
    exchanged = among(names, varying.axes_of((x, ids, weights)))
    summed = without(names, exchanged)
    (x, weights, arrays), ids = varying.alike(((x, weights, arrays), ids))
    if not names:
        return experts(x, ids, weights, arrays)
    owners, own_ids = jnp.divmod(ids, len(jax.tree.leaves(arrays)[0]))
    is_sent, devices, stride = (ids >= 0) & (owners < jax.lax.axis_size(names)), 0 * ids, 1
    for name in reversed(names):
        owners, index = jnp.divmod(owners, jax.lax.axis_size(name))
        if name in exchanged:
            devices, stride = devices + stride * index, stride * jax.lax.axis_size(name)
        else:
            is_sent &= index == jax.lax.axis_index(name)
    own_ids = jnp.where(is_sent, own_ids, -1)
    if stride == 1:
        return shard.psum(experts(x, own_ids, weights, arrays), summed)
    devices = jnp.where(is_sent, devices, -1).ravel()
    choices = _Sorted(own_ids.ravel(), devices, *rows.by_key(devices, stride))
    one_round, given = functools.partial(_one_round, experts, exchanged), (x, weights, arrays)
    output = one_round(0, given, choices)
    if room(ids.size, stride) < ids.size:
        needed = -(-jnp.diff(choices.firsts).max() // room(ids.size, stride))
        # Devices that took different numbers of turns would wait for each other for ever.
        rounds = jax.lax.pmax(needed, varying.in_order(varying.axes_of(needed)))
        output += _further_rounds(one_round, jax.typeof(output), rounds, given, choices)
    return shard.psum(output, summed)


def room(choices: int, devices: int) -> int:
    """Returns how many of its choices a device can send to one other in a round."""
    return min(choices, max(math.ceil(SPARE_ROOM * choices / devices), _LEAST_ROOM))


def _one_round(
    experts: Experts, names: Names, turn: Any, given: Any, choices: _Sorted
) -> jax.Array:
    x, weights, arrays = given
    size = room(weights.size, jax.lax.axis_size(names))
    places = choices.firsts[:-1, None] + turn * size + jnp.arange(size, dtype=jnp.int32)[None]
    sent = rows.take(choices.order, jnp.where(places < choices.firsts[1:, None], places, -1), -1)
    sent, ranks = sent.ravel(), choices.ranks - turn * size
    is_due = (choices.devices >= 0) & (ranks >= 0) & (ranks < size)
    slots = jnp.where(is_due, choices.devices * size + ranks, -1)
    tokens = sent // weights.shape[1], slots.reshape(weights.shape)

    def swap(array: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(array, names, 0, 0, tiled=True)

    received = (
        rows.spread(x, *tokens),
        rows.take(choices.ids[:, None], sent, -1),
        rows.spread(weights.reshape(-1, 1), sent, slots[:, None]),
    )
    own, ids, own_weights = map(swap, received)
    return rows.collect(swap(experts(own, ids, own_weights, arrays)), *tokens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _further_rounds(one_round: Any, like: Any, rounds: jax.Array, given: Any, choices: Any) -> Any:
    return _sum_from_one(lambda turn: one_round(turn, given, choices), rounds, like, choices)


def _further_forward(one_round: Any, like: Any, *primals: Any) -> tuple[jax.Array, Any]:
    arguments, (_, wanted, _) = derivatives.unwrap(primals)
    return _further_rounds(one_round, like, *arguments), (
        *arguments,
        derivatives.pack_flags(wanted),
    )


def _further_gradients(one_round: Any, _: Any, kept: Any, cotangent: Any) -> Any:
    rounds, given, choices, flags = kept
    wanted, cotangent = derivatives.unpack_flags(flags), derivatives.instantiate(cotangent)
    selected = derivatives.select(given, wanted)

    def of_round(turn: jax.Array) -> Any:
        def run(selected: Any) -> jax.Array:
            return one_round(turn, derivatives.merge(selected, given, wanted), choices)

        return jax.vjp(run, selected)[1](cotangent)[0]

    return None, _sum_from_one(of_round, rounds, selected, choices), None


_further_rounds.defvjp(_further_forward, _further_gradients, symbolic_zeros=True)


def _sum_from_one(term: Callable[[Any], Any], rounds: jax.Array, like: Any, choices: Any) -> Any:
    """Adds in float32, whose arrays are made only if there is a second round."""

    def zeros(widen: Callable[[Any], Any]) -> Any:
        empty = jax.tree.map(lambda each: jnp.zeros(each.shape, widen(each.dtype)), like)
        return varying.along(varying.axes_of(choices), empty)

    def add_all() -> Any:
        total = jax.lax.fori_loop(
            1, rounds, lambda turn, sums: jax.tree.map(jnp.add, sums, term(turn)), zeros(wide_dtype)
        )
        return jax.tree.map(lambda each, wanted: each.astype(wanted.dtype), total, like)

    return jax.lax.cond(rounds > 1, add_all, lambda: zeros(jnp.dtype))
