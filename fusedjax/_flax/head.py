"""The language-model head's checks, and its whole logits."""

from typing import Any

import jax

from fusedjax._base import checks
from fusedjax._base.dtypes import wide_dtype
from fusedjax.ops.log_probs.transform import Transform


def check_options(scale: Any, softcap: Any) -> tuple[float, float | None]:
    """Returns both as Python numbers, which add nothing to a checkpoint."""
    if softcap is not None:
        softcap = checks.static_number("softcap", softcap, is_positive=True)
    return checks.static_number("scale", scale), softcap


def transformed(scores: jax.Array, scale: float, softcap: float | None) -> jax.Array:
    """Returns the logits, in the dtype of the projection's `scores`."""
    wide = wide_dtype(scores.dtype)
    transform = Transform.of(float(scale), softcap, 1.0, wide)
    if transform.gain is None:
        return scores
    return transform.capped(transform.scaled(scores.astype(wide))).astype(scores.dtype)


def refuse_custom(**is_custom: bool) -> None:
    """Raises if a hook changes the projection, because the losses would train another one."""
    for name in is_custom:
        if is_custom[name]:
            raise ValueError(
                "`head` describes a plain `hidden @ kernel + bias`, which the fused losses compute "
                f"themselves. Received a layer with a custom `{name}`. Leave that out, or pass the "
                "layer's whole logits to `fusedjax.cross_entropy`."
            )
