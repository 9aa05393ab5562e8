"""Recomputes layers in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
from flax import nnx

from fusedjax._base import checks
from fusedjax.models._common.layers.offload import offloaded

Remat = bool | Literal["layers", "offload"]

_POLICIES = "layers", "offload"


def check(remat: Any) -> None:
    if not (isinstance(remat, bool) or (isinstance(remat, str) and remat in _POLICIES)):
        raise (ValueError if isinstance(remat, str) else TypeError)(
            f"`remat` must be True, False or one of {', '.join(map(repr, _POLICIES))}. Received "
            f"{checks.describe(remat)}."
        )


def layer_runner(remat: Remat) -> Callable[..., Any]:
    """Returns what calls `layer(x, *others)`. With `remat`, only those are kept for the gradient.

    `nnx.remat` writes every variable back, and so fails on a frozen model that a jitted function
    closes over. This writes back only what changed, such as a dropout's random stream.
    """
    check(remat)
    if not remat:
        return lambda layer, *inputs: layer(*inputs)
    # Layers that are alike share a function, which JAX then traces and differentiates once.
    known: list[tuple[Any, Callable[..., Any]]] = []

    def run(layer: Any, x: jax.Array, *inputs: Any) -> Any:
        graph = nnx.graphdef(layer)
        function = next((each for other, each in known if other == graph), None)
        if function is None:
            function = jax.checkpoint(functools.partial(_call, graph))
            known.append((graph, function))
        if remat == "offload":
            function = functools.partial(offloaded, function)
        output, changed = function(x, (*nnx.state(layer, nnx.Param, ...), inputs))
        nnx.update(layer, changed)
        return output

    return run


def changed_state(module: nnx.Module, before: Any) -> Any:
    """Returns the variables, but for parameters, whose arrays are not among those of `before`."""
    known = {id(leaf) for leaf in jax.tree.leaves(before)}

    def has_changed(_: Any, variable: Any) -> bool:
        return any(id(leaf) not in known for leaf in jax.tree.leaves(variable))

    return nnx.state(module, nnx.All(nnx.Not(nnx.Param), has_changed))


def _call(graph: Any, x: jax.Array, rest: Any) -> tuple[Any, Any]:
    parameters, others, inputs = rest
    layer: Any = nnx.merge(graph, parameters, others, copy=True)
    return layer(x, *inputs), changed_state(layer, others)
