"""A gather whose gradient adds up each row's copies in a fixed order. XLA's would use atomics."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import rows, varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.sequences import sequence_ends
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice


def take(choice: Choice | None, x: jax.Array, places: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `x`, `[rows, features]`, and its rows at `places`, with 0 where those are -1.

    Go on with the `x` that it returns, and the copies' gradients are added to its own in place.
    Integers need no `choice`.
    """
    x, places = varying.alike((x, places))
    if x.size == 0:
        return x, jnp.zeros((len(places), x.shape[1]), x.dtype)
    return (
        (x, rows.take(x, places)) if choice is None or not len(places) else _take(choice, x, places)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _take(choice: Choice, x: jax.Array, places: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x, rows.take(x, places)


def _backward(choice: Choice, places: jax.Array, cotangents: Any) -> tuple[jax.Array, None]:
    index = jnp.zeros_like(places) + jnp.arange(len(places), dtype=places.dtype)
    places = jnp.where(places < len(cotangents[0]), places, -1)
    targets, order = jax.lax.sort_key_val(places, index)
    is_first = (targets >= 0) & ((index == 0) | (targets != jnp.roll(targets, 1)))
    left = sequence_ends(targets[None] + 1)[0] + 1 - index
    return choice.run(_add_copies, *cotangents, jnp.where(is_first, targets, -1), order, left), None


_take.defvjp(lambda choice, x, places: ((x, rows.take(x, places)), places), _backward)


def _add_copies(gpu: Gpu | None, *arrays: jax.Array) -> jax.Array:
    """Adds `copies[order[i : i + left[i]]]` to `total[targets[i]]`, wherever that is not -1."""
    if gpu is None:
        return _add_by_doubling(*arrays)
    from fusedjax.ops.packing import kernel

    return kernel.add_copies(gpu, *arrays)


def _add_by_doubling(
    total: jax.Array, copies: jax.Array, targets: jax.Array, order: jax.Array, left: jax.Array
) -> jax.Array:
    def add_later(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sums, gap = carry
        return jnp.where((gap < left)[:, None], sums + jnp.roll(sums, -gap, axis=0), sums), 2 * gap

    start = copies[order].astype(wide_dtype(copies.dtype)), jnp.ones_like(left[0])
    sums, _ = jax.lax.while_loop(lambda carry: carry[1] < left.max(), add_later, start)
    # Each entry that is dropped has a place of its own, past the end.
    targets = jnp.where(targets < 0, len(total) + order, targets)
    return total.at[targets].add(sums.astype(total.dtype), mode="drop", unique_indices=True)
