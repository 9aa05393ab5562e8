"""Types of arrays inside `shard_map`. Outside it, these functions change nothing."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")
AxisNames = frozenset[Any]


def axes_of(tree: Any) -> AxisNames:
    """Returns the mesh axes along which any array in `tree` differs between shards."""
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def has_automatic_split(mesh: jax.sharding.AbstractMesh) -> bool:
    """Returns whether the mesh has several devices along an axis that no `shard_map` is over."""
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def in_order(axes: AxisNames) -> tuple[Any, ...]:
    """Sorts axis names, since a set's order differs between processes."""
    return tuple(sorted(axes, key=str))


def along(axes: AxisNames, tree: Tree) -> Tree:
    """Types every array in `tree` as differing along `axes`."""

    def cast(leaf: jax.Array) -> jax.Array:
        missing = in_order(axes - axes_of(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def alike(tree: Tree) -> Tree:
    """Types every array in `tree` as differing wherever one of them does.

    Call this on the way into a `custom_vjp`. JAX then sums a replicated input's gradient over
    the shards once, outside the chunk loop. Inside, shards that skip different chunks would hang.
    """
    return along(axes_of(tree), tree)
