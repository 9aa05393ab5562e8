"""Keeps a layer's input in host memory between the two passes.

`jax.checkpoint` has a policy for this, but XLA then puts each copy to the host off until the
backward pass, and saves nothing. Here barriers tie the copies to their own layer.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fusedjax._base import derivatives


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def offloaded(function: Callable[..., Any], x: jax.Array, rest: Any) -> Any:
    """Returns `function(x, rest)`, which the backward pass computes again."""
    return function(x, rest)


def _forward(function: Callable[..., Any], *primals: Any) -> tuple[Any, Any]:
    (x, rest), wanted = derivatives.unwrap(primals)
    on_host = jax.device_put(x, jax.memory.Space.Host)
    output, on_host = jax.lax.optimization_barrier((function(x, rest), on_host))
    return output, (on_host, rest, derivatives.pack_flags(wanted))


def _backward(function: Callable[..., Any], residuals: Any, cotangents: Any) -> Any:
    on_host, rest, flags = residuals
    leaves, structure = jax.tree.flatten(jax.tree.map(derivatives.instantiate, cotangents))
    # The first is that of the hidden states, which the layer above has to finish.
    on_host, leaves[0] = jax.lax.optimization_barrier((on_host, leaves[0]))
    arguments = jax.device_put(on_host, jax.memory.Space.Device), rest
    wanted = derivatives.unpack_flags(flags)

    def of_wanted(selected: Any) -> Any:
        return function(*derivatives.merge(selected, arguments, wanted))

    _, pull_back = jax.vjp(of_wanted, derivatives.select(arguments, wanted))
    return pull_back(jax.tree.unflatten(structure, leaves))[0]


offloaded.defvjp(_forward, _backward, symbolic_zeros=True)
