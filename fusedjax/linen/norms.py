"""Flax Linen's norms, through the fused ops."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from fusedjax._base import axes as named
from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._flax import norms
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.linen._stock import call_stock
from fusedjax.ops.group_norm.api import group_norm
from fusedjax.ops.row_norm.api import layer_norm, rms_norm


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm`, with the same fields and parameters, through `fusedjax.rms_norm`.

    It adds the fields `offset`, `axes` and `implementation`, as `fusedjax.nnx.RMSNorm` does.

    Examples:
        >>> import jax.numpy as jnp
        >>> y, _ = RMSNorm().init_with_output(jax.random.key(0), jnp.array([1.0, 7.0]))
        >>> [round(each, 3) for each in y.tolist()]
        [0.2, 1.4]
    """

    offset: float = dataclasses.field(default=0.0, kw_only=True)
    axes: Axes | None = dataclasses.field(default=None, kw_only=True)
    implementation: Implementation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[..., features]`."""
        x = checks.as_array("x", x)
        offset = norms.checked_offset(self.offset, self.use_scale)
        if _needs_flax(self, x, mask, norms.row_obstacle(self, x)):
            return call_stock(nn.RMSNorm, self, x, mask=mask)
        return _through(rms_norm, self, x, ["scale"], offset=offset)


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm` through `fusedjax.layer_norm`. The fields are as for `RMSNorm`."""

    axes: Axes | None = dataclasses.field(default=None, kw_only=True)
    implementation: Implementation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[..., features]`."""
        x = checks.as_array("x", x)
        if _needs_flax(self, x, mask, norms.row_obstacle(self, x)):
            return call_stock(nn.LayerNorm, self, x, mask=mask)
        return _through(layer_norm, self, x, ["scale", "bias"])


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm` through `fusedjax.group_norm`. The fields are as for `RMSNorm`."""

    axes: Axes | None = dataclasses.field(default=None, kw_only=True)
    implementation: Implementation = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[batch, ..., channels]`."""
        x = checks.as_array("x", x)
        if _needs_flax(self, x, mask, norms.group_obstacle(self, x)):
            return call_stock(nn.GroupNorm, self, x, mask=mask)
        groups = _count_groups(self.num_groups, self.group_size, x.shape[-1])
        return _through(group_norm, self, x, ["scale", "bias"], num_groups=groups)


def _count_groups(num_groups: int | None, group_size: int | None, channels: int) -> int:
    if (num_groups is None) == (group_size is None):
        raise ValueError(
            f"Exactly one of `num_groups` and `group_size` must be set. Received {num_groups} and "
            f"{group_size}. `num_groups` is 32 by default, so pass None for it with a `group_size`."
        )
    name, given = ("group_size", group_size) if num_groups is None else ("num_groups", num_groups)
    size = checks.size(name, given)
    if channels % size:
        raise ValueError(
            f"`{name}` must divide the channels, on the last axis of `x`. Received {size}, and "
            f"{channels} channels. Choose a divisor."
        )
    return channels // size if num_groups is None else size


def _needs_flax(layer: Any, x: jax.Array, mask: Any, obstacle: str | None) -> bool:
    named.check(layer.axes)
    check_name(layer.implementation)
    if not layer.force_float32_reductions:
        obstacle = "`force_float32_reductions=False`"
    # Only looked at: Flax's code could not declare a parameter that was declared here.
    given = [layer.get_variable("params", name) for name in ("scale", "bias")]
    return norms.needs_flax(layer, x, given, mask, obstacle)


def _through(
    op: Callable[..., jax.Array], layer: Any, x: jax.Array, names: list[str], **options: Any
) -> jax.Array:
    scale_init = norms.starting_at_one(layer.scale_init, options.get("offset", 0))
    # In Flax's order, which decides each parameter's random key.
    parameters = [
        layer.param(
            name,
            scale_init if name == "scale" else layer.bias_init,
            [x.shape[-1]],
            layer.param_dtype,
        )
        if getattr(layer, f"use_{name}")
        else None
        for name in names
    ]
    return op(x, *parameters, **norms.op_options(layer, x, *parameters), **options)
