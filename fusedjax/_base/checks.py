"""Argument checks. Each error gives the rule, what came, and the fix."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._base import masks

Scalar = float | jax.Array

FLOAT_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def describe(value: Any) -> str:
    """Returns a short account of `value` for an error message."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype} array of shape {tuple(value.shape)}"
    return repr(value) if isinstance(value, str | numbers.Number | None) else type(value).__name__


def as_array(name: str, value: Any) -> jax.Array:
    """Returns `value` as a JAX array, unwrapping a Flax variable."""
    if hasattr(type(value), "__jax_array__") and not isinstance(value, jax.Array):
        value = value.__jax_array__()
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        is_nested = isinstance(value, list | tuple) and any(type(x) is list for x in value)
        fix = " Pad its rows to one length, and mask the padding." if is_nested else ""
        raise TypeError(f"`{name}` must be an array. Received {describe(value)}.{fix}") from error


def float_array(name: str, value: Any) -> jax.Array:
    """Returns `value` as an array of one of the four supported floating dtypes."""
    array = as_array(name, value)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"`{name}` must be float16, bfloat16, float32 or float64. "
            f"Received {describe(array)}. Cast it with `.astype(jnp.float32)`."
        )
    return array


def feature_array(name: str, value: Any) -> jax.Array:
    """Returns `value` as floats whose last axis is the features."""
    array = float_array(name, value)
    if array.ndim == 0:
        raise ValueError(
            f"`{name}` must be [..., features]. Received a single number. Give it an axis."
        )
    return array


def float_array_like(name: str, value: Any, other: str, like: jax.Array) -> jax.Array:
    """Returns `value` as floats that pair up with those of the argument `other`."""
    array = float_array(name, value)
    if array.shape != like.shape:
        raise ValueError(
            f"`{name}` must have the shape of `{other}`, {like.shape}. Received shape "
            f"{array.shape}. Nothing is broadcast: use `jnp.broadcast_to` if you mean that."
        )
    return array


def float_dtype(name: str, value: Any) -> np.dtype:
    """Returns one of the four supported floating dtypes, narrowed if 64 bits are off."""
    try:
        dtype = jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"`{name}` must be float16, bfloat16, float32 or float64. Received {value!r}."
        )
    return dtype


def integer_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, np.ndarray | np.generic) and value.dtype in (np.int64, np.uint64):
        # JAX narrows these to 32 bits, which would wrap a huge id round to a valid one.
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        value = np.clip(value, limits.min, limits.max)
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"`{name}` must hold integer ids. Received {describe(array)}. Cast ids with "
            "`.astype(jnp.int32)`, or turn one-hot rows into ids with `.argmax(-1)`."
        )
    return array


def token_ids(ids: jax.Array) -> jax.Array:
    """Returns integers as int32. A huge id stays huge, and does not wrap round to a valid one."""
    own, limits = jnp.iinfo(ids.dtype), jnp.iinfo(jnp.int32)
    return jnp.clip(ids, max(own.min, limits.min), min(own.max, limits.max)).astype(jnp.int32)


def segment_array(value: Any) -> jax.Array:
    """Returns `segment_ids` as integers. An attention mask of any dtype is one sequence a row."""
    array = as_array("segment_ids", value)
    if array.dtype == bool:
        return array.astype(jnp.int32)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return masks.as_segment_ids(array)
    return integer_array("segment_ids", value)


def segment_ids(value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Returns one id for each token, if there are any."""
    if value is None:
        return None
    ids = segment_array(value)
    if ids.shape != shape:
        raise ValueError(
            f"`segment_ids` must have the tokens' shape, {shape}. Received shape {ids.shape}. "
            "Give each token the id of its sequence, and padding 0."
        )
    return ids


def state(value: Any, form: str, shape: tuple[int, ...]) -> jax.Array | None:
    """Returns the state, if there is one. `form` names its axes."""
    if value is None:
        return None
    array = float_array("state", value)
    if array.shape != shape:
        raise ValueError(
            f"`state` must be {form}, which is {shape} here. Received shape {array.shape}. Pass "
            "the second result of an earlier call, or leave it out to start from zeros."
        )
    return array


def per_token(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """Returns `value` with one entry for each token. Only axes of size 1 and scalars broadcast."""
    array = as_array(name, value)
    # With a missing axis, a per-row [B] would be read as per-position whenever B equals T.
    fits = array.ndim == len(shape) and all(
        size in (1, full) for size, full in zip(array.shape, shape, strict=True)
    )
    if array.ndim and not fits:
        raise ValueError(
            f"`{name}` must have one entry for each token, shape {shape}. Received shape "
            f"{array.shape}. To give one value for a whole row, keep its axis: `{name}[:, None]`."
        )
    return jnp.broadcast_to(array, shape)


def scalar(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> Scalar:
    """Returns a Python float or a 0-d JAX array, having checked its range if it is concrete.

    The range is finite and includes both ends; `above` excludes `low`.
    """
    if isinstance(value, bool | str | None):
        raise TypeError(f"`{name}` must be a number. Received {describe(value)}.")
    if not isinstance(value, numbers.Real | np.ndarray):
        value = as_array(name, value)
    if np.ndim(value):
        raise ValueError(f"`{name}` must be a single number. Received {describe(value)}.")
    if not isinstance(value, jax.core.Tracer):
        number = float(np.asarray(value))
        if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
            rule = "finite"
            if high < math.inf:
                rule = f"between {low:g} and {high:g}"
            elif low > -math.inf:
                rule += f" and {'above' if above else 'at least'} {low:g}"
            raise ValueError(f"`{name}` must be {rule}. Received {number:g}.")
    return value if isinstance(value, jax.Array) else float(value)


def positive(name: str, value: Any) -> Scalar:
    return scalar(name, value, 0.0, above=True)


def static_number(name: str, value: Any, *, is_positive: bool = False) -> float:
    """Returns a number that is compiled into the program."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"`{name}` is compiled in, so it must be a Python number. Received a traced "
            f"{describe(value)}. Under `jax.jit`, make it a static argument."
        )
    return float(positive(name, value) if is_positive else scalar(name, value))


def term_weight(
    name: str, value: Any, high: float = math.inf, *, is_signed: bool = False
) -> Scalar | None:
    """Returns the weight of an added term, or `None` if the term is off."""
    if value is None:
        return None
    weight = scalar(name, value, -high if is_signed else 0.0, high)
    return None if isinstance(weight, float) and weight == 0 else weight


def size(name: str, value: Any, *, least: int = 1, otherwise: str = "") -> int:
    """Returns a static size. `otherwise` tells the error what else would do."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"`{name}` sets array shapes, so it must be a Python int{otherwise}. "
            f"Received {describe(value)}. Under `jax.jit`, make it a static argument."
        )
    if int(value) < least:
        raise ValueError(f"`{name}` must be at least {least}{otherwise}. Received {value}.")
    return int(value)


def positive_size(name: str, value: Any) -> int | None:
    """Returns an optional static size."""
    return None if value is None else size(name, value, otherwise=", or None for the default")


def one_of(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {listed}. Received {describe(value)}.")


def flag(name: str, value: Any) -> None:
    """Checks a switch that changes what a function returns."""
    if not isinstance(value, bool):
        raise TypeError(
            f"`{name}` must be True or False. Received {describe(value)}. "
            "Under `jax.jit`, make it a static argument."
        )


def row_losses(name: str, losses: Any, logits: jax.Array) -> jax.Array:
    """Returns what a user's function gave for `logits`, in their dtype."""
    if getattr(losses, "shape", None) != logits.shape[:1]:
        raise ValueError(
            f"`{name}` must return one loss for each row of its logits, shape {logits.shape[:1]}. "
            f"It returned {describe(losses)}. Reduce over the vocabulary axis only."
        )
    return jnp.asarray(losses, logits.dtype)


def instance(name: str, value: Any, kind: type | tuple[type, ...], example: str) -> None:
    """Checks the type of an argument that is no array."""
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be {example}. Received {describe(value)}.")


def function(name: str, value: Any, arguments: str) -> None:
    if not callable(value):
        raise TypeError(
            f"`{name}` must be a function `{name}({arguments})`. Received {describe(value)}."
        )


def same_shape(name: str, array: jax.Array, other: str, shape: tuple[int, ...]) -> None:
    """Checks that `array` lines up with the argument `other`, entry for entry."""
    if array.shape != shape:
        raise ValueError(
            f"`{name}` must have the shape of `{other}`, {shape}. Received shape {array.shape}. "
            "Give one entry for each token."
        )


def options(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Checks the names of the keyword options that a family of functions shares."""
    if unknown := sorted(set(given) - set(known)):
        raise TypeError(
            f"`{function}` has no option {', '.join(map(repr, unknown))}. Besides its own "
            f"arguments, it takes {', '.join(known)}."
        )
