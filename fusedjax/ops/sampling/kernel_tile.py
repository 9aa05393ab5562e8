"""What both sampling kernels do to a tile of logits. It mirrors `xla.py`."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._base import hashing
from fusedjax.ops.sampling import xla
from fusedjax.ops.sampling.settings import Numbers, Settings

LOGIT_WEIGHT, NOISE_WEIGHT, SHARPNESS, LEAST_GAP, DROPPED_SHARE = map(
    tl.constexpr, range(len(Numbers._fields))
)
NO_TOKEN = tl.constexpr(2**30)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, hashing.MULTIPLIERS)
_FIRST_SHIFT, _SECOND_SHIFT, _LAST_SHIFT = map(tl.constexpr, hashing.SHIFTS)
_MOST_UNIFORM = tl.constexpr(xla.MOST_UNIFORM)


def stacked_numbers(settings: Settings) -> jax.Array:
    return jnp.stack(settings.numbers()).astype(jnp.float32)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> _FIRST_SHIFT)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> _SECOND_SHIFT)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> _LAST_SHIFT)


@triton.jit
def noisy(logits: tl.tensor, ids: tl.tensor, seeds: tl.tuple, numbers_ptr: tl.tensor) -> tl.tensor:
    """Returns the weighted sum of the logits and their Gumbel noise."""
    bits = _mix(_mix(ids.to(tl.uint32) ^ seeds[0]) + seeds[1])
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _MOST_UNIFORM)
    # Triton has no `log1p`, and near 0 the difference would round the number away.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0 + uniform * 0.25)))
    gumbel = -tl.log(tl.where(uniform < 1.0 / 32.0, series, -tl.log(1.0 - uniform)))
    weighted = logits * tl.load(numbers_ptr + LOGIT_WEIGHT)
    return weighted + gumbel * tl.load(numbers_ptr + NOISE_WEIGHT)
