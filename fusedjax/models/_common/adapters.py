"""Folds Flax's LoRA adapters into the projections that they wrap."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx


class Projection(NamedTuple):
    """The weights of `x @ kernel + bias`, and the variables in `kernel`, the base's first."""

    kernel: jax.Array
    bias: nnx.Param | None
    kernel_variables: list[nnx.Variable]


def base_and_adapters(layer: Any) -> tuple[Any, list[nnx.LoRA]]:
    """Returns the module inside any plain adapters, and those, the innermost first."""
    # Exact types, because a subclass may scale its adapter or do anything else.
    if type(layer) is nnx.LoRA and layer.base_module is not None:
        base, adapters = base_and_adapters(layer.base_module)
        return base, [*adapters, layer]
    return layer, [layer.lora] if type(layer) is nnx.LoRALinear else []


def is_linear(base: Any) -> bool:
    """Returns whether the weights of `base`, and its adapter's, say all that it computes."""
    return type(base) is nnx.Linear or (
        type(base) is nnx.LoRALinear and type(base.lora) is nnx.LoRA
    )


def merged_projection(layer: nnx.Module, name: str) -> Projection:
    """Returns the one linear map that `layer` computes. Gradients reach its adapters."""
    base, adapters = base_and_adapters(layer)
    if not is_linear(base):
        raise ValueError(
            f"`{name}` must be an `nnx.Linear`, an `nnx.LoRALinear`, or an `nnx.LoRA` with a "
            f"`base_module`. Received {type(base).__name__}, whose weights fusedjax cannot merge. "
            "Fold them into an `nnx.Linear` first."
        )
    plain = Projection(base.kernel[...], base.bias, [base.kernel])
    return functools.reduce(_with_adapter, adapters, plain)


def _with_adapter(base: Projection, lora: nnx.LoRA) -> Projection:
    wide = jnp.promote_types(base.kernel.dtype, jnp.float32)
    down, up = lora.lora_a[...].astype(wide), lora.lora_b[...].astype(wide)
    kernel = base.kernel + jnp.matmul(down, up, precision="highest")
    variables = [*base.kernel_variables, lora.lora_a, lora.lora_b]
    # Left in float32, so that stacked adapters are rounded once, by whoever stores the sum.
    return Projection(kernel, base.bias, variables)
