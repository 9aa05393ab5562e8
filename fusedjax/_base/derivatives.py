"""Helpers for `custom_vjp` rules that are told which inputs are being differentiated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from fusedjax._base import varying
from fusedjax._base.varying import Tree


def unwrap(primals: Tree) -> tuple[Tree, Any]:
    """Splits a forward rule's argument into its arrays, and whether each wants a gradient."""
    return (
        jax.tree.map(lambda primal: primal.value, primals),
        jax.tree.map(lambda primal: primal.perturbed, primals),
    )


def pack_flags(flags: Tree) -> Tree:
    """Turns a pytree of Python booleans into residuals: empty arrays whose shapes tell them.

    Residuals must have one structure whichever inputs are differentiated. JAX traces a cached
    forward rule once for each such pattern, but remembers only the last trace's structure, so a
    flag or a `None` kept there would reach the backward rule of another call.
    """
    return jax.tree.map(lambda flag: jnp.zeros((0, int(flag))), flags)


def unpack_flags(packed: Tree) -> Tree:
    return jax.tree.map(lambda array: array.shape[-1] == 1, packed)


def pack_selected(selected: Tree, wanted: Any) -> Tree:
    """Fills the gaps that `select` leaves with empty arrays, for the same reason."""
    return merge(selected, pack_flags(wanted), wanted)


def select(tree: Tree, wanted: Any) -> Tree:
    """Replaces the leaves that want no gradient with `None`."""
    return jax.tree.map(lambda leaf, is_wanted: leaf if is_wanted else None, tree, wanted)


def merge(selected: Tree, tree: Tree, wanted: Any) -> Tree:
    """Undoes `select`, taking the missing leaves from `tree`."""
    return jax.tree.map(
        lambda is_wanted, old, new: new if is_wanted else old, wanted, tree, selected
    )


def instantiate(cotangent: Any) -> Any:
    """Turns a symbolic zero into an array."""
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    if cotangent.dtype == jax.dtypes.float0:  # That of an integer, such as an expert's id
        return np.zeros(cotangent.shape, cotangent.dtype)
    aval: Any = cotangent.aval
    axes = aval.manual_axis_type.varying
    return varying.along(axes, jnp.zeros(cotangent.shape, cotangent.dtype))


def refuse_gradient(name: str, value: Tree) -> Tree:
    """Returns `value`, and raises if it is differentiated."""
    return _undifferentiated(name, value) if isinstance(value, jax.core.Tracer) else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _undifferentiated(name: str, value: Any) -> Any:
    return value


@_undifferentiated.defjvp
def _refuse(name: str, *unused: Any) -> Any:
    raise NotImplementedError(
        f"{name} cannot be differentiated. Pass it through `jax.lax.stop_gradient`."
    )
