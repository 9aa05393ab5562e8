"""What a `cases.py` lists: `CASES`, which are run, and `HARD_SIZES`, which are only compiled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Shape = tuple[int, ...]

# The compute capabilities that every kernel is compiled for
CARDS = (75, 80, 89, 90, 100)
# Sizes for `CASES`, which leave a partial block on most axes
TOKENS = (2, 75)
ROWS, PER_HEAD = (*TOKENS, 72), (*TOKENS, 2, 128)
SEGMENT_IDS = np.repeat([[1, 2, 0], [1, 1, 2]], [30, 40, 5], axis=1)


class Case(NamedTuple):
    """A sample call.

    Attributes:
        name: The op's, and then a comma and a few words if it has several cases.
        inputs: The shape of each array that gets a gradient, and its dtype if that is fixed.
            The arrays are filled with normal noise.
        call: Takes `lib`, and every array by name. `lib` is fusedjax with an `implementation`
            filled in, or the reference, and `lib.xp` is `jax.numpy` or `torch`. By default, the
            op gets the inputs by position and the constants by name.
        constants: The arrays, or pytrees of them, that get no gradient.
        parity_dtypes: Those in which it meets the usual tolerances against the reference.
        has_gradients: Whether the op has a backward pass.
    """

    name: str
    inputs: Mapping[str, Shape | jax.ShapeDtypeStruct]
    call: Callable[..., Any] | None = None
    constants: Mapping[str, Any] = {}
    parity_dtypes: tuple[str, ...] = ("float32", "float16", "bfloat16")
    has_gradients: bool = True

    def run(self, lib: Any, **arrays: Any) -> Any:
        """Makes the call."""
        if self.call is not None:
            return self.call(lib, **arrays)
        by_position = [arrays.pop(name) for name in self.inputs]
        return getattr(lib, self.name.partition(",")[0])(*by_position, **arrays)

    def shapes(self, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the inputs' shapes and dtypes."""
        return {
            name: jax.ShapeDtypeStruct(each, dtype) if isinstance(each, tuple) else each
            for name, each in self.inputs.items()
        }

    def sample(self, dtype: Any) -> dict[str, np.ndarray]:
        """Returns the inputs, the same each time."""
        rng = np.random.default_rng(0)
        return {
            name: rng.standard_normal(each.shape, np.float32).astype(each.dtype)
            for name, each in self.shapes(dtype).items()
        }


class HardSize(NamedTuple):
    """Calls at a size that strains a card. Between them, they launch every kernel of their folder.

    Attributes:
        builds_on: Other ops, all of whose kernels they launch too.
        pipelined: The kernels that must load their tiles ahead of time.
    """

    cards: Sequence[int]
    dtype: str
    cases: Sequence[Case]
    builds_on: tuple[str, ...] = ()
    pipelined: tuple[str, ...] = ()


def float32(*shape: int) -> jax.ShapeDtypeStruct:
    """Describes an input that is float32 whatever the activations are."""
    return jax.ShapeDtypeStruct(shape, np.float32)
