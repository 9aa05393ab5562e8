"""Visits the same chunks again and again, each with arrays of its own that last between visits."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Carry = TypeVar("Carry")

_MOST_UNROLLED = 8


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A loop over chunks that is unrolled when they are few.

    XLA copies a slice of a stacked array before a matmul, and again after it. Separate arrays
    are updated in place.
    """

    is_active: jax.Array  # [chunks]

    @property
    def _is_unrolled(self) -> bool:
        return self.is_active.size <= _MOST_UNROLLED

    def split(self, stacked: Any) -> Any:
        """Returns a pytree of `[chunks, ...]` arrays in the form that `run` takes."""
        if not self._is_unrolled:
            return stacked
        return [_chunk(stacked, number) for number in range(self.is_active.size)]

    def join(self, states: Any) -> Any:
        """Undoes `split`."""
        return (
            jax.tree.map(lambda *parts: jnp.stack(parts), *states) if self._is_unrolled else states
        )

    def run(
        self,
        step: Callable[[Carry, Any, Any], tuple[Carry, Any]],
        carry: Carry,
        inputs: Any,
        states: Any,
    ) -> tuple[Carry, Any]:
        """Applies `carry, state = step(carry, state, input)` to each active chunk."""

        def skip(carry: Carry, state: Any, _: Any) -> tuple[Carry, Any]:
            return carry, state

        if self._is_unrolled:
            states = list(states)
            for number, each in enumerate(inputs):
                operands = (carry, states[number], each)
                carry, states[number] = jax.lax.cond(self.is_active[number], step, skip, *operands)
            return carry, states

        def visit(carry: Carry, states: Any, number: jax.Array) -> tuple[Carry, Any]:
            carry, state = step(carry, _chunk(states, number), _chunk(inputs, number))
            return carry, jax.tree.map(lambda old, new: old.at[number].set(new), states, state)

        def visit_or_skip(both: tuple[Carry, Any], number: jax.Array) -> tuple[Any, None]:
            return jax.lax.cond(self.is_active[number], visit, skip, *both, number), None

        return jax.lax.scan(visit_or_skip, (carry, states), jnp.arange(self.is_active.size))[0]


def _chunk(stacked: Any, number: int | jax.Array) -> Any:
    return jax.tree.map(lambda array: array[number], stacked)
