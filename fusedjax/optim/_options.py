"""Checks of the optimizer's options. Under `optax.inject_hyperparams` each number is an array."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax.optim._moments import DTYPES

Schedule = Callable[[jax.Array], Scalar]


def scheduled(name: str, value: Any) -> Schedule:
    """Returns a number or a schedule as a schedule."""
    if callable(value):
        return value
    number = checks.scalar(name, value, 0.0)
    return lambda count: number


def decay(name: str, value: Any) -> Scalar:
    """Returns `b1` or `b2`."""
    number = checks.scalar(name, _wide(name, value))
    if not isinstance(number, jax.core.Tracer) and not 0 <= float(number) < 1:
        raise ValueError(
            f"`{name}` must be at least 0 and below 1. Received {float(number):g}. To average "
            f"over about n steps, pass `{name}=1 - 1 / n`."
        )
    return number


def epsilon(value: Any) -> Scalar:
    return checks.scalar("eps", _wide("eps", value), 0.0)


def moment_bits(value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "`moment_bits` sets the state's dtype, so `init` must know it. Received a traced "
            f"{checks.describe(value)}. Make it a static argument, which for "
            '`optax.inject_hyperparams` is `static_args="moment_bits"`.'
        )
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Integral) or value not in DTYPES:
        raise ValueError(
            f"`moment_bits` must be 8, 16 or 32. Received {checks.describe(value)}. Pass 8 for the "
            "least memory, or 32 for float32 moments."
        )
    return int(value)


def decayed(mask: Any, params: Any) -> list[Any]:
    """Returns whether each leaf of `params` takes weight decay."""
    # An Equinox module of booleans is callable too, but its leaves are not.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    fix = (
        "A function such as `lambda params: jax.tree.map(lambda p: p.ndim > 1, params)` gives one."
    )
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(True if mask is None else mask, params))
    except ValueError as error:
        raise ValueError(
            "`mask` must have the structure of the parameters, or of a prefix of them. Received "
            f"{jax.tree.structure(mask)} for {jax.tree.structure(params)}. {fix}"
        ) from error
    for flag in flags:
        if np.ndim(flag) or getattr(flag, "dtype", type(flag)) not in (bool, np.bool_):
            raise TypeError(
                "`mask` must be a tree with one boolean for each array. Received a leaf that is "
                f"{checks.describe(flag)}. {fix}"
            )
    return flags


def _wide(name: str, value: Any) -> Any:
    if getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16):
        raise TypeError(
            f"`{name}` must be a Python number or float32, since 16 bits can round 0.999 to 1 and "
            f"1e-8 to 0. Received {checks.describe(value)}. `optax.inject_hyperparams` casts "
            "to the weights' dtype, so pass it `hyperparam_dtype=jnp.float32`."
        )
    return value
