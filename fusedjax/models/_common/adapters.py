"""Reads a projection's weights and adapters, whichever layer holds them, and merges the two."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from fusedjax.nnx.linear import AdaptedLinear, Adapter, FourBit
from fusedjax.ops.linear.nf4 import NF4


class Projection(NamedTuple):
    """The weights of `x @ kernel + bias`, and the variables in `kernel`, the base's first."""

    kernel: jax.Array
    bias: nnx.Param | None
    kernel_variables: list[Any]


def base_and_adapters(layer: Any) -> tuple[Any, list[nnx.LoRA | Adapter]]:
    """Returns the module inside any plain adapters, and those, the innermost first."""
    # Exact types, because a subclass may scale its adapter or do anything else.
    if type(layer) is nnx.LoRA and layer.base_module is not None:
        base, adapters = base_and_adapters(layer.base_module)
        return base, [*adapters, layer]
    has_adapter = type(layer) in (nnx.LoRALinear, AdaptedLinear) and layer.lora is not None
    return layer, [layer.lora] if has_adapter else []


def is_linear(base: Any) -> bool:
    """Returns whether the weights of `base`, and its adapter's, say all that it computes."""
    return type(base) in (nnx.Linear, AdaptedLinear) or (
        type(base) is nnx.LoRALinear and type(base.lora) is nnx.LoRA
    )


def is_float8(base: Any) -> bool:
    return type(base) is AdaptedLinear and base.matmul_dtype is not None


def factors(adapter: nnx.LoRA | Adapter) -> tuple[jax.Array, jax.Array]:
    """Returns the two matrices whose product an adapter adds."""
    if isinstance(adapter, Adapter):
        return adapter.factors()
    return adapter.lora_a[...], adapter.lora_b[...]


def merged_projection(layer: nnx.Module, name: str) -> Projection:
    """Returns the one linear map that `layer` computes. Gradients reach its adapters."""
    base, adapters = base_and_adapters(layer)
    if not is_linear(base):
        raise ValueError(
            f"`{name}` must be an `nnx.Linear`, an `nnx.LoRALinear`, or an `nnx.LoRA` with a "
            f"`base_module`. Received {type(base).__name__}, whose weights fusedjax cannot merge. "
            "Fold them into an `nnx.Linear` first."
        )
    variables = [base.kernel, *(x for each in adapters for x in (each.lora_a, each.lora_b))]
    return Projection(merged(base.kernel[...], adapters), base.bias, variables)


def merged(weights: jax.Array | NF4, adapters: list[Any]) -> jax.Array:
    """Returns a matrix or a stack plus its adapters, in float32 so that the sum is rounded once."""
    total = weights.dequantize() if isinstance(weights, NF4) else weights
    wide = jnp.promote_types(total.dtype, jnp.float32)
    for first, second in map(factors, adapters):
        total += jnp.matmul(first.astype(wide), second.astype(wide), precision="highest")
    return total


def is_quantized(model: nnx.Module) -> bool:
    return any(isinstance(each, FourBit) for _, each in nnx.iter_modules(model))
