"""Sequence parallelism that trades a split sequence for split heads, and back."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks, varying

_TOKENS, _HEADS = 1, 2


def ulysses(fn: Callable[..., Any], *, axis_name: str | tuple[str, ...]) -> Callable[..., Any]:
    """Returns `fn` for sequences that are split over devices. It must treat heads independently.

    Each device runs `fn` on whole sequences and a share of the heads. The arguments, by position or
    by name, are told apart by their shapes:

    - `[batch, length, heads, ...]`, such as queries, keys and values, have their heads shared out.
      The most heads must be a multiple of the devices, and of each smaller number of heads. Fewer
      heads serve neighbouring ones, as in grouped-query attention, and are repeated if need be.
    - `[batch, length]`, such as `segment_ids` and positions, reach `fn` whole.
    - Single numbers, and whatever is no array, reach it as they are.

    Args:
        fn: Returns `[batch, length, heads, ...]`, or a pytree of those, with a device's share of
            the most heads.
        axis_name: The mesh axis or axes that split the length. Call the result on each device's
            tokens, inside a `shard_map` over the whole mesh.
    """
    checks.function("fn", fn, "query, key, value, ...")
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not (names and all(isinstance(each, str) for each in names)):
        raise TypeError(
            f"`axis_name` must name a mesh axis, or be a tuple of names. Received {axis_name!r}."
        )

    @functools.wraps(fn)
    def split_sequences(*args: Any, **kwargs: Any) -> Any:
        devices, given = _count_devices(names), (args, kwargs)
        shapes = [each.shape for each in jax.tree.leaves(given) if _has_axes(each)]
        heads = _check_shapes(shapes, names, devices)
        args, kwargs = jax.tree.map(
            lambda each: _join_tokens(each, names, devices) if _has_axes(each) else each, given
        )
        shape = (shapes[0][0], shapes[0][_TOKENS] * devices, heads // devices)
        return jax.tree.map(lambda out: _join_heads(out, names, shape), fn(*args, **kwargs))

    return split_sequences


def with_dividing_heads(arrays: Sequence[jax.Array], devices: int) -> Sequence[jax.Array]:
    """Adds heads of zeros, until the most heads that an array has are a multiple of `devices`."""
    heads = max(each.shape[_HEADS] for each in arrays)
    if heads % devices == 0:
        return arrays

    def padded(array: jax.Array) -> jax.Array:
        # The new heads belong to no group, so the groups are undone.
        array = repeat_heads(array, heads, _HEADS)
        return jnp.pad(array, [(0, -heads % devices * (at == _HEADS)) for at in range(array.ndim)])

    return [*map(padded, arrays)]


def repeat_heads(array: jax.Array, heads: int, axis: int) -> jax.Array:
    """Repeats each head next to itself, until there are that many."""
    copies, axis = heads // array.shape[axis], axis % array.ndim
    if copies == 1:
        return array
    return jax.lax.collapse(jnp.stack(copies * [array], axis + 1), axis, axis + 2)


def own_heads(array: jax.Array, names: tuple[str, ...], axis: int) -> jax.Array:
    """Returns this device's share of an array that has heads and no length, padded with zeros."""
    devices, heads = jax.lax.axis_size(names), array.shape[axis]
    array = jnp.pad(array, [(0, -heads % devices * (at == axis)) for at in range(array.ndim)])
    share = array.shape[axis] // devices
    return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index(names) * share, share, axis)


def _has_axes(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and value.ndim > 0


def _count_devices(names: tuple[str, ...]) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    if not set(names) <= set(mesh.manual_axes):
        raise ValueError(
            f"`axis_name` must be among the axes of a `shard_map` around the call. Received {names}"
            f", and those are {mesh.manual_axes}. Call this inside `jax.shard_map`."
        )
    if varying.has_automatic_split(mesh):
        raise ValueError(
            f"The `shard_map` must be over the whole mesh, {mesh.axis_names}, or XLA would gather "
            f"along the other axes. Received one over {mesh.manual_axes}. Leave `axis_names` out."
        )
    return math.prod(mesh.shape[name] for name in names)


def _check_shapes(shapes: list[tuple[int, ...]], names: tuple[str, ...], devices: int) -> int:
    """Returns the most heads that an array has."""
    heads = [shape[_HEADS] for shape in shapes if len(shape) > _HEADS]
    if not heads or len({shape[:_HEADS] for shape in shapes}) > 1:
        raise ValueError(
            "The arrays must be [batch, length, heads, ...] or [batch, length], with one batch and "
            f"length, and at least one must have heads. Received shapes {shapes}. Let `fn` close "
            "over any other array."
        )
    if not all(heads) or any(max(heads) % each for each in (devices, *heads)):
        raise ValueError(
            f"The most heads must be a multiple of the {devices} devices along {names}, and of "
            f"each other number of heads. Received {heads} heads. Split the length fewer ways."
        )
    return max(heads)


def _join_tokens(array: jax.Array, names: tuple[str, ...], devices: int) -> jax.Array:
    array = varying.along(frozenset(names), array)
    if array.ndim == _HEADS:
        return jax.lax.all_gather(array, names, axis=_TOKENS, tiled=True)
    # Each device must get the key heads of its own queries, so neighbours may need the same one.
    array = repeat_heads(array, math.lcm(devices, array.shape[_HEADS]), _HEADS)
    return jax.lax.all_to_all(array, names, _HEADS, _TOKENS, tiled=True)


def _join_heads(output: Any, names: tuple[str, ...], shape: tuple[int, ...]) -> jax.Array:
    if getattr(output, "shape", ())[: len(shape)] != shape:
        raise ValueError(
            f"`fn` must return arrays that are [batch, length, heads, ...], here starting {shape}. "
            f"It returned {checks.describe(output)}. Reshape or reduce outside it."
        )
    output = varying.along(frozenset(names), output)
    return jax.lax.all_to_all(output, names, _TOKENS, _HEADS, tiled=True)
