"""The arguments that the ops with a state share."""

from typing import Any

import jax
from jax.typing import DTypeLike

from fusedjax._core import checks
from fusedjax._core.implementation import Choice, Implementation, choose


def choose_untried(implementation: Implementation, dtype: DTypeLike) -> Choice:
    """These kernels have not run on a GPU, so only a caller who names them gets them."""
    return choose("xla" if implementation is None else implementation, dtype)


def check_segments(segment_ids: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Returns one id for each token, if there are any."""
    if segment_ids is None:
        return None
    ids = checks.segment_array(segment_ids)
    if ids.shape != shape:
        raise ValueError(
            f"`segment_ids` must have the tokens' shape, {shape}. Received shape {ids.shape}. "
            "Give each token the id of its sequence, and padding 0."
        )
    return ids


def check_state(state: Any, form: str, shape: tuple[int, ...]) -> jax.Array | None:
    """Returns the state, if there is one. `form` names its axes."""
    if state is None:
        return None
    array = checks.float_array("state", state)
    if array.shape != shape:
        raise ValueError(
            f"`state` must be {form}, which is {shape} here. Received shape {array.shape}. Pass "
            "the second result of an earlier call, or leave it out to start from zeros."
        )
    return array
