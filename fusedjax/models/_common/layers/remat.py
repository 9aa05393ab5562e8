"""Recomputes a layer in the backward pass."""

from typing import Any

import jax
from flax import nnx


def run_layer(layer: Any, *inputs: Any, remat: bool) -> Any:
    """Returns `layer(*inputs)`. With `remat`, only the inputs are kept for the backward pass.

    `nnx.remat` writes every parameter back, and so fails on a frozen model that a jitted function
    closes over. This writes back only the other state, such as a dropout's random stream.
    """
    if not remat:
        return layer(*inputs)
    graph = nnx.graphdef(layer)

    @jax.checkpoint
    def run(parameters: Any, others: Any, *inputs: Any) -> tuple[Any, Any]:
        copy: Any = nnx.merge(graph, parameters, others, copy=True)
        return copy(*inputs), nnx.state(copy, nnx.Not(nnx.Param))

    output, others = run(*nnx.state(layer, nnx.Param, ...), *inputs)
    nnx.update(layer, others)
    return output
