"""Folds Flax's LoRA adapters into the projections that they wrap."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx


class Projection(NamedTuple):
    """The weights of `x @ kernel + bias`, and the variables in `kernel`, the base's first."""

    kernel: jax.Array
    bias: nnx.Param | None
    kernel_variables: list[nnx.Variable]


def merged_projection(layer: nnx.Module, name: str) -> Projection:
    """Returns the one linear map that `layer` computes. Gradients reach its adapters."""
    # Exact types, because a subclass may scale its adapter or do anything else.
    if type(layer) is nnx.Linear:
        return Projection(layer.kernel[...], layer.bias, [layer.kernel])
    if type(layer) is nnx.LoRALinear and type(layer.lora) is nnx.LoRA:
        return _with_adapter(Projection(layer.kernel[...], layer.bias, [layer.kernel]), layer.lora)
    if type(layer) is nnx.LoRA and layer.base_module is not None:
        return _with_adapter(merged_projection(layer.base_module, name), layer)
    raise ValueError(
        f"`{name}` must be an `nnx.Linear`, an `nnx.LoRALinear`, or an `nnx.LoRA` with a "
        f"`base_module`. Received {type(layer).__name__}, whose weights fusedjax cannot merge. "
        "Fold them into an `nnx.Linear` first."
    )


def _with_adapter(base: Projection, lora: nnx.LoRA) -> Projection:
    wide = jnp.promote_types(base.kernel.dtype, jnp.float32)
    down, up = lora.lora_a[...].astype(wide), lora.lora_b[...].astype(wide)
    kernel = base.kernel + jnp.matmul(down, up, precision="highest")
    variables = [*base.kernel_variables, lora.lora_a, lora.lora_b]
    # Left in float32, so that stacked adapters are rounded once, by whoever stores the sum.
    return Projection(kernel, base.bias, variables)
