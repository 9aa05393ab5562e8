"""Helpers for `custom_vjp` rules that are told which inputs are being differentiated."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fusedjax._core import varying
from fusedjax._core.softmax import Statistics

Tree = TypeVar("Tree")


def unwrap(primals: Tree) -> tuple[Tree, Any]:
    """Splits a forward rule's argument into its arrays, and whether each wants a gradient."""
    return (
        jax.tree.map(lambda primal: primal.value, primals),
        jax.tree.map(lambda primal: primal.perturbed, primals),
    )


@jax.tree_util.register_static
class Static:
    """Carries a pytree of Python values from a forward rule to its backward rule."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        leaves, structure = jax.tree.flatten(tree)
        self._key = (tuple(leaves), structure)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def select(tree: Tree, wanted: Any) -> Tree:
    """Replaces the leaves that want no gradient with `None`."""
    return jax.tree.map(lambda leaf, is_wanted: leaf if is_wanted else None, tree, wanted)


def merge(selected: Tree, tree: Tree, wanted: Any) -> Tree:
    """Undoes `select`, taking the missing leaves from `tree`."""
    return jax.tree.map(
        lambda is_wanted, old, new: new if is_wanted else old, wanted, tree, selected
    )


def instantiate(cotangent: Any) -> jax.Array:
    """Turns a symbolic zero into an array."""
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    aval: Any = cotangent.aval
    axes = aval.manual_axis_type.varying
    return varying.along(axes, jnp.zeros(cotangent.shape, cotangent.dtype))


def statistics_cotangents(cotangents: Statistics) -> Statistics:
    """Drops the optional statistics that nothing differentiated, such as a logged entropy."""
    optional = (None if isinstance(each, SymbolicZero) else each for each in cotangents[2:])
    return Statistics(instantiate(cotangents[0]), instantiate(cotangents[1]), *optional)
