"""Recomputes a layer in the backward pass."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def rematerialised(layer: nnx.Module) -> Callable[..., Any]:
    """Returns `layer` as a function that keeps only its inputs for the backward pass.

    `nnx.remat` writes every parameter back, and so fails on a frozen model that a jitted function
    closes over. This writes back only the other state, such as a dropout's random stream.
    """

    def call(*inputs: Any) -> Any:
        graph = nnx.graphdef(layer)
        parameters, others = nnx.state(layer, nnx.Param, ...)

        @jax.checkpoint
        def run(parameters: Any, others: Any, *inputs: Any) -> tuple[Any, Any]:
            copy: Any = nnx.merge(graph, parameters, others, copy=True)
            return copy(*inputs), nnx.state(copy, nnx.Not(nnx.Param))

        output, others = run(parameters, others, *inputs)
        nnx.update(layer, others)
        return output

    return call
