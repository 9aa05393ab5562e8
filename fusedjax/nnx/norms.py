"""Flax NNX's norms, through the fused ops, and the swap of a model's own for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.typing import ArrayLike

from fusedjax._base import axes as named
from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._flax import norms
from fusedjax._flax.activations import check_input
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.ops.group_norm.api import group_norm
from fusedjax.ops.row_norm.api import add_rms_norm, layer_norm, rms_norm

Parameters = list[jax.Array | None]


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with the same arguments and parameters, through `fusedjax.rms_norm`.

    Args:
        num_features: The size of the input's last axis.
        offset: The layer multiplies by `offset + scale`. Gemma's is 1. Unless you give a
            `scale_init`, that sum starts at 1.
        axes: How the input is split over a mesh, if its type does not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run. An option
            that the op lacks, such as a `mask`, takes Flax's code, or raises with `"triton"`.
        **options: Those of Flax's layer, `rngs` among them.

    Examples:
        >>> norm = RMSNorm(2, rngs=nnx.Rngs(0))
        >>> [round(each, 3) for each in norm(jnp.array([1.0, 7.0])).tolist()]
        [0.2, 1.4]
    """

    def __init__(
        self,
        num_features: int,
        *,
        offset: float = 0.0,
        axes: Axes | None = None,
        implementation: Implementation = None,
        **options: Any,
    ) -> None:
        check_name(implementation)
        self.offset = norms.checked_offset(offset, options.get("use_scale", True))
        scale_init = norms.starting_at_one(options.pop("scale_init", nnx.initializers.ones), offset)
        super().__init__(num_features, scale_init=scale_init, **options)
        self.axes, self.implementation = named.check(axes), implementation

    def __call__(self, x: ArrayLike, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[..., num_features]`."""
        x, parameters = checks.as_array("x", x), _values(self.scale)
        if _needs_flax(self, x, parameters, mask, norms.row_obstacle(self, x)):
            return super().__call__(x, mask=mask)
        return _through(rms_norm, self, x, parameters, offset=self.offset)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm` through `fusedjax.layer_norm`. It is as `RMSNorm`, less `offset`."""

    def __init__(
        self,
        num_features: int,
        *,
        axes: Axes | None = None,
        implementation: Implementation = None,
        **options: Any,
    ) -> None:
        check_name(implementation)
        super().__init__(num_features, **options)
        self.axes, self.implementation = named.check(axes), implementation

    def __call__(self, x: ArrayLike, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[..., num_features]`."""
        x, parameters = checks.as_array("x", x), _values(self.scale, self.bias)
        if _needs_flax(self, x, parameters, mask, norms.row_obstacle(self, x)):
            return super().__call__(x, mask=mask)
        return _through(layer_norm, self, x, parameters)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm` through `fusedjax.group_norm`. The options are as for `RMSNorm`."""

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        axes: Axes | None = None,
        implementation: Implementation = None,
        **options: Any,
    ) -> None:
        check_name(implementation)
        super().__init__(num_features, num_groups, group_size, **options)
        self.axes, self.implementation = named.check(axes), implementation

    def __call__(self, x: ArrayLike, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[batch, ..., num_features]`."""
        x = check_input(x, self.num_groups * self.group_size)
        parameters = _values(self.scale, self.bias)
        if _needs_flax(self, x, parameters, mask, norms.group_obstacle(self, x)):
            return super().__call__(x, mask=mask)
        return _through(group_norm, self, x, parameters, num_groups=self.num_groups)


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
            if type(node) is nnx.RMSNorm:
                node.offset = 0.0  # type: ignore[attr-defined]
            # NNX's own `__setattr__` would record `__class__` as one of the module's attributes.
            object.__setattr__(node, "__class__", _FUSED[type(node)])
        elif type(node) in _FUSED.values():
            node.axes = axes or node.axes
            node.implementation = implementation or node.implementation


def add_and_normalize(norm: Any, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `norm(x + residual)` and the sum, in one op if `norm` is our plain `RMSNorm`."""
    if type(norm) is RMSNorm and x.dtype == residual.dtype == norm.dtype:
        parameters = _values(norm.scale)
        if not _needs_flax(norm, x, parameters, None, norms.row_obstacle(norm, x)):
            return _through(add_rms_norm, norm, x, [residual, *parameters], offset=norm.offset)
    total = x + residual
    return norm(total), total


def _values(*variables: nnx.Param | None) -> Parameters:
    return [None if each is None else each[...] for each in variables]


def _needs_flax(
    layer: Any, x: jax.Array, parameters: Parameters, mask: Any, obstacle: str | None
) -> bool:
    if layer.promote_dtype is not promote_dtype:
        obstacle = "a custom `promote_dtype`"
    return norms.needs_flax(layer, x, parameters, mask, obstacle)


def _through(
    op: Callable[..., Any], layer: Any, x: jax.Array, parameters: Parameters, **options: Any
) -> Any:
    options |= norms.op_options(layer, x, *parameters)
    dtype = options["dtype"]

    # Unlike Linen, NNX casts to `dtype` before the statistics. The op widens without a copy.
    def rounded(array: jax.Array) -> jax.Array:
        return array if jnp.promote_types(array.dtype, dtype) == dtype else array.astype(dtype)

    return op(*jax.tree.map(rounded, [x, *parameters]), **options)
