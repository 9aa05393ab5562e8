"""The gated MLP's checks and formula."""

from typing import Any, Literal

import jax

from fusedjax._core import checks
from fusedjax._core.implementation import check_name
from fusedjax.ops.gated import geglu, swiglu

Activation = Literal["silu", "gelu"]

_GATES = {"silu": swiglu, "gelu": geglu}


def check_options(mlp: Any) -> None:
    """Checks the options that are not simply handed to the projections."""
    checks.size("features", mlp.features)
    checks.size("intermediate_features", mlp.intermediate_features)
    checks.one_of("activation", mlp.activation, tuple(_GATES))
    if mlp.chunk_size is not None:
        checks.size("chunk_size", mlp.chunk_size, otherwise=", or None for no tiling")
    check_name(mlp.implementation)


def feed_forward(mlp: Any, x: jax.Array) -> jax.Array:
    """Returns the MLP of all of `x` at once."""
    gate = _GATES[mlp.activation]
    return mlp.down_proj(gate(mlp.gate_proj(x), mlp.up_proj(x), implementation=mlp.implementation))
