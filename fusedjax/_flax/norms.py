"""Which calls of Flax's norms the ops can serve. An obstacle is a phrase that names an option."""

import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers
from jax.nn.initializers import Initializer

from fusedjax._base import checks


def row_obstacle(layer: Any, x: jax.Array) -> str | None:
    """Returns why an RMSNorm or a LayerNorm is not over the last axis alone."""
    for name in ("reduction_axes", "feature_axes"):
        if _axes(getattr(layer, name), x) != {x.ndim - 1}:
            return f"`{name}={getattr(layer, name)}`, which is not the last axis alone"
    return None if x.ndim else "an `x` with no axes"


def group_obstacle(layer: Any, x: jax.Array) -> str | None:
    """Returns why a GroupNorm does not have exactly one batch axis."""
    if x.ndim < 2:
        return f"an `x` of shape {x.shape}, which has no batch axis"
    axes = layer.reduction_axes
    if axes is not None and _axes(axes, x) != set(range(1, x.ndim)):
        return f"`reduction_axes={axes}`, which is not every axis after the first"
    return None


def _common_obstacle(layer: Any, x: jax.Array, parameters: Any, mask: Any) -> str | None:
    """Returns what else the ops lack. `parameters` is a pytree of the arrays made so far."""
    if mask is not None:
        return "a `mask`"
    if layer.axis_name is not None:
        return f"`axis_name={layer.axis_name!r}`"
    # Flax can broadcast or learn an array here, and the ops do neither.
    if not isinstance(layer.epsilon, numbers.Real):
        return "an `epsilon` that is not a Python number"
    dtypes = [
        ("an `x`", x.dtype),
        ("a `dtype`", layer.dtype),
        ("a `param_dtype`", layer.param_dtype),
    ]
    dtypes += [("a parameter", each.dtype) for each in jax.tree.leaves(parameters)]
    for name, dtype in dtypes:
        if dtype is not None and np.dtype(dtype) not in checks.FLOAT_DTYPES:
            return f"{name} of {np.dtype(dtype)}"
    return None


def needs_flax(layer: Any, x: jax.Array, parameters: Any, mask: Any, obstacle: str | None) -> bool:
    """Returns whether Flax's code must serve the call, which it never does for `"triton"`."""
    obstacle = obstacle or _common_obstacle(layer, x, parameters, mask)
    if obstacle is not None and getattr(layer, "offset", False):
        raise ValueError(
            f"With an `offset`, which Flax's code lacks, `RMSNorm` takes only what the fused op "
            f"can do. Received {obstacle}. Leave one of the two out."
        )
    if obstacle is not None and layer.implementation == "triton":
        raise ValueError(
            f'With implementation="triton", `{type(layer).__name__}` takes only what its kernels '
            f"can do. Received {obstacle}. Leave `implementation` out, and Flax's own code serves "
            "this call."
        )
    return obstacle is not None


def checked_offset(offset: Any, use_scale: bool) -> float:
    if (offset := checks.static_number("offset", offset)) and not use_scale:
        raise ValueError(
            f"`offset` is added to the scale, so it needs one. Received {offset} and "
            "`use_scale=False`. Leave one of the two out."
        )
    return offset


def starting_at_one(scale_init: Initializer, offset: float) -> Initializer:
    """Lowers Flax's default by the offset. Any other initializer is the caller's own choice."""
    is_default = scale_init is initializers.ones
    return initializers.constant(1 - offset) if offset and is_default else scale_init


def op_options(layer: Any, *arrays: jax.Array | None) -> dict[str, Any]:
    """The result has the layer's `dtype` or, as in Flax, what its `arrays` promote to."""
    if layer.dtype is None:
        dtype = jnp.result_type(*(each for each in arrays if each is not None))
    else:
        dtype = jax.dtypes.canonicalize_dtype(layer.dtype)
    names = "epsilon", "axes", "implementation"
    return {"dtype": dtype} | {name: getattr(layer, name) for name in names}


def _axes(axes: int | Iterable[int], x: jax.Array) -> set[int]:
    listed = axes if isinstance(axes, Iterable) else [axes]
    return {axis + x.ndim if axis < 0 else axis for axis in listed}
