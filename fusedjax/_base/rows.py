"""Moves rows between buffers, where a negative place is none. No sum here uses atomics."""

import jax
import jax.numpy as jnp

from fusedjax._base.dtypes import wide_dtype


def take(array: jax.Array, rows: jax.Array, fill: int = 0) -> jax.Array:
    """Returns those rows, and `fill` for a negative one."""
    return array.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def put(array: jax.Array, places: jax.Array, values: jax.typing.ArrayLike) -> jax.Array:
    """Sets entries of the first axis, and skips the places that are negative."""
    return array.at[places].set(values, mode="drop", wrap_negative_indices=False)


def add_up(array: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns the sum of each token's rows, which `slots` lists as `[tokens, copies]`."""
    # A gather for each copy fuses into one kernel, where one gather and a sum may not.
    copies = [take(array, each).astype(wide_dtype(array.dtype)) for each in slots.T]
    return sum(copies[1:], copies[0]).astype(array.dtype)


@jax.custom_vjp
def spread(x: jax.Array, tokens: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns a row for each of `tokens`. `slots` says where each token's copies lie among them."""
    return take(x, tokens)


@jax.custom_vjp
def collect(rows: jax.Array, tokens: jax.Array, slots: jax.Array) -> jax.Array:
    """The transpose of `spread`."""
    return add_up(rows, slots)


# JAX's own transpose of a gather would add with atomics.
spread.defvjp(
    lambda x, *places: (spread(x, *places), places),
    lambda places, cotangent: (collect(cotangent, *places), None, None),
)
collect.defvjp(
    lambda rows, *places: (collect(rows, *places), places),
    lambda places, cotangent: (spread(cotangent, *places), None, None),
)


def by_key(keys: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sorts items by their keys. One whose key is not from 0 to `count - 1` comes last.

    Returns:
        The items in that order, where each key's first lies in it (and then where the last key's
        end), and how many items with its key come before each item.
    """
    items = jnp.zeros_like(keys) + jnp.arange(len(keys), dtype=jnp.int32)
    ordered, order = jax.lax.sort_key_val(jnp.where(keys < 0, count, keys.clip(max=count)), items)
    edges = jnp.arange(count + 1, dtype=jnp.int32)
    firsts = jnp.searchsorted(ordered, edges, method="scan_unrolled").astype(jnp.int32)
    ranks = jnp.zeros_like(items).at[order].set(items - firsts[ordered], unique_indices=True)
    return order, firsts, ranks
