"""A ratio that belongs to whole sequences, in rows that pack several."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np


def _arithmetic(function: Callable[[Any, Any], Any], *, is_reflected: bool = False) -> Any:
    def method(self: "SequenceRatio", other: Any) -> Any:
        is_ratio = isinstance(other, SequenceRatio)
        operands = (self.values, other.values if is_ratio else other)
        result = function(*(operands[::-1] if is_reflected else operands))
        # An operand with a number for each token makes the result one for each token too.
        is_mask = getattr(other, "dtype", None) == np.bool_
        keeps_type = is_ratio or is_mask or np.shape(other)[-1:] in ((), (1,))
        return SequenceRatio(result) if keeps_type else result

    return method


def _forwarded(name: str, *, keeps_type: bool = False) -> Any:
    def method(self: "SequenceRatio", *args: Any, **kwargs: Any) -> Any:
        args = tuple(each.values if isinstance(each, SequenceRatio) else each for each in args)
        result = getattr(self.values, name)(*args, **kwargs)
        return SequenceRatio(result) if keeps_type and result.ndim else result

    return method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SequenceRatio:
    """One `sampler_ratio` for each packed sequence, repeated over its tokens.

    VESPO multiplies the ratios of a sequence's tokens together, but takes this one once. The
    numbers cannot show which is meant, so the type does.

    It is a pytree that reads as its array. Indexing, `reshape`, `astype`, `clip`, `jax.tree.map`,
    and arithmetic with a number or a boolean mask on its right keep the type. A NumPy or
    `jax.numpy` function returns a plain array, so apply one with `jax.tree.map`.

    Attributes:
        values: `[B, T]`.
    """

    values: Any

    __array_priority__ = 100  # NumPy's operators then defer to ours, which also work when traced.

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "values":  # Unpickling asks before `values` is set.
            raise AttributeError(name)
        return getattr(self.values, name)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.values)

    def copy(self) -> Self:
        """Returns a copy."""
        return type(self)(self.values.copy())

    __getitem__ = _forwarded("__getitem__", keeps_type=True)
    reshape = _forwarded("reshape", keeps_type=True)
    astype = _forwarded("astype", keeps_type=True)
    clip = _forwarded("clip", keeps_type=True)
    block_until_ready = _forwarded("block_until_ready", keeps_type=True)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __pow__, __truediv__ = _arithmetic(operator.pow), _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, is_reflected=True)

    __neg__, __abs__ = _forwarded("__neg__"), _forwarded("__abs__")
    __eq__, __ne__ = _forwarded("__eq__"), _forwarded("__ne__")
    __lt__, __le__ = _forwarded("__lt__"), _forwarded("__le__")
    __gt__, __ge__ = _forwarded("__gt__"), _forwarded("__ge__")
