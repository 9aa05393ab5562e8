"""The failures that the demo reports without a traceback."""

from collections.abc import Callable
from typing import TypeVar

import jax

Result = TypeVar("Result")
TOO_LARGE = "A step does not fit in the device's memory. Pass a smaller --batch-size."


class DemoError(Exception):
    """Something that the user can put right. The message says what, and how."""


def if_it_fits(job: Callable[[], Result]) -> Result | None:
    """Returns the job's result, or `None` if the device ran out of memory."""
    try:
        return job()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either for this.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
