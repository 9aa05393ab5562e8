"""Turns the norms of an existing NNX model into fused ones."""

from flax import nnx

from fusedjax._base import axes as named
from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.nnx.norms import GroupNorm, LayerNorm, RMSNorm

_FUSED: dict[type, type] = {
    nnx.RMSNorm: RMSNorm,
    nnx.LayerNorm: LayerNorm,
    nnx.GroupNorm: GroupNorm,
}


def swap_layers(
    model: nnx.Module, *, axes: Axes | None = None, implementation: Implementation = None
) -> None:
    """Makes each of Flax's `RMSNorm`s, `LayerNorm`s and `GroupNorm`s in `model` ours, in place.

    Only their class changes. Modules and variables stay the same objects at the same paths, so
    what was shared stays shared, and checkpoints and an existing `nnx.Optimizer` still fit. A graph
    definition from an earlier `nnx.split` keeps the old classes. Subclasses are left alone, since
    they may compute something else.

    Args:
        model: Any NNX module, or one of those norms itself.
        axes: For the swapped norms. If given, it also goes to those already swapped.
        implementation: Likewise.

    Examples:
        >>> model = nnx.Sequential(nnx.LayerNorm(8, rngs=nnx.Rngs(0)))
        >>> swap_layers(model)
        >>> type(model.layers[0]) is LayerNorm
        True
    """
    checks.instance(
        "model", model, nnx.Module, "an `nnx.Module` (in Linen, import from `fusedjax.linen`)"
    )
    named.check(axes)
    check_name(implementation)
    for _, node in list(nnx.iter_graph(model, graph=True)):
        if type(node) in _FUSED:
            node.axes, node.implementation = axes, implementation
            # NNX's own `__setattr__` would record `__class__` as one of the module's attributes.
            object.__setattr__(node, "__class__", _FUSED[type(node)])
        elif type(node) in _FUSED.values():
            node.axes = axes or node.axes
            node.implementation = implementation or node.implementation
