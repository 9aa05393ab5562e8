"""A gated MLP."""

from typing import Any

from torch import Tensor

from torch_ref.float8 import float8_dot_general
from torch_ref.gated import geglu, swiglu


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
    matmul_dtype: Any = None,
) -> Tensor:
    """Returns `(activation(x @ gate) * (x @ up)) @ down`. Any `matmul_dtype` means float8."""

    def multiply(left: Tensor, weights: Tensor) -> Tensor:
        if matmul_dtype is None:
            return left @ weights.to(left.dtype)
        return float8_dot_general(
            left, weights.to(left.dtype), (((left.ndim - 1,), (0,)), ((), ()))
        )

    activate = {"silu": swiglu, "gelu": geglu}[activation]
    return multiply(activate(multiply(x, gate), multiply(x, up)), down)
