"""What the kernels do to a float32 tile of logits, wherever the tile came from.

The device functions mirror the formulas in `softmax.py`, in base 2 because that is
the exponential that the hardware has. An argument that is `None` is known at compile time, and
its term costs nothing.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax.ops._kernel_tile import LOG2_E, tanh
from fusedjax.ops.log_probs import softmax
from fusedjax.ops.log_probs.softmax import Coefficients, OptionalStatistics, Partials
from fusedjax.ops.log_probs.transform import Transform

BANNED = tl.constexpr(-math.inf)
LN_2 = tl.constexpr(math.log(2))
LOG_FLOOR = tl.constexpr(softmax.LOG_FLOOR)


def partial_outputs(
    tiles: int, rows: int, needs: OptionalStatistics
) -> dict[str, jax.ShapeDtypeStruct | None]:
    """Returns the outputs of a kernel that reduces tiles."""
    plane = jax.ShapeDtypeStruct((tiles, rows), jnp.float32)
    return {
        "maximum_ptr": plane,
        "total_ptr": plane,
        "moment_ptr": plane if needs.entropy else None,
        "logit_sum_ptr": plane if needs.mean_logit else None,
    }


def read_partials(results: dict[str, jax.Array], shift: jax.Array | None = None) -> Partials:
    """Collects those outputs, given the rows' shift if the kernel had one."""
    maximum = results["maximum_ptr"]
    shift = jnp.where(maximum == -jnp.inf, 0, maximum) if shift is None else shift[None]
    optional = results.get("moment_ptr"), results.get("logit_sum_ptr")
    return Partials(maximum, shift, results["total_ptr"], *optional)


def as_inputs(fields: Coefficients | Transform) -> dict[str, jax.Array | None]:
    """Names each field as the kernels' parameter for it is named."""
    return {f"{name}_ptr": term for name, term in fields._asdict().items()}


@triton.jit
def to_logits(raw: tl.tensor, gain_ptr: tl.tensor, cap_ptr: tl.tensor) -> tl.tensor:
    # An fma is rounded here. A plain product would fuse with a later `- maximum`, which at a
    # temperature of 1e-8 would leave the largest logit hundreds away from 0.
    if gain_ptr is not None:
        raw = tl.fma(raw, tl.load(gain_ptr), 0.0)
    if cap_ptr is not None:
        raw = tl.fma(tanh(raw), tl.load(cap_ptr), 0.0)
    return raw


@triton.jit
def flatten_by_cap(values: tl.tensor, logits: tl.tensor, cap_ptr: tl.tensor) -> tl.tensor:
    """Multiplies by `1 - tanh**2`, which is 0 for a logit that was set to `BANNED`."""
    if cap_ptr is not None:
        squashed = logits * (1.0 / tl.load(cap_ptr))
        values *= tl.maximum(1.0 - squashed * squashed, 0.0)
    return values


@triton.jit
def to_exponents(logits: tl.tensor, shift: tl.tensor, IS_FUSED: tl.constexpr) -> tl.tensor:
    """Returns `logits - shift` in base 2, for a shift of each row.

    Fused, this takes one instruction and not two, but errs by the shift's last bit.
    """
    if IS_FUSED:
        exponents = tl.fma(logits, LOG2_E, shift[:, None] * -LOG2_E)
    else:
        exponents = (logits - shift[:, None]) * LOG2_E
    return exponents


@triton.jit
def store_maximum(maximum: tl.tensor, pointers: tl.tensor, in_rows: tl.tensor) -> tl.tensor:
    """Stores each row's maximum, and returns it as a finite shift."""
    tl.store(pointers, maximum, mask=in_rows)
    return tl.where(maximum == BANNED, 0.0, maximum)


@triton.jit
def store_logit_sum(
    logits: tl.tensor,
    in_vocab: tl.tensor,
    logit_sum_ptr: tl.tensor,
    slots: tl.tensor,
    in_rows: tl.tensor,
) -> None:
    if logit_sum_ptr is not None:
        total = tl.sum(tl.where(in_vocab[None, :], logits, 0.0), axis=1)
        tl.store(logit_sum_ptr + slots, total, mask=in_rows)


@triton.jit
def store_sums(
    exponents: tl.tensor,  # `BANNED` at the label and in any padding.
    total_ptr: tl.tensor,
    moment_ptr: tl.tensor,
    slots: tl.tensor,
    in_rows: tl.tensor,
    MAY_BE_BANNED: tl.constexpr,
) -> tl.tensor:
    """Stores the tile's partial sums, and returns its exponentials."""
    terms = tl.exp2(exponents)
    tl.store(total_ptr + slots, tl.sum(terms, axis=1), mask=in_rows)
    if moment_ptr is not None:
        if MAY_BE_BANNED:
            exponents = tl.maximum(exponents, LOG_FLOOR)
        tl.store(moment_ptr + slots, tl.sum(terms * exponents, axis=1) * LN_2, mask=in_rows)
    return terms


@triton.jit
def load_rows(pointer: tl.tensor, rows: tl.tensor, in_rows: tl.tensor) -> tl.tensor:
    return tl.load(pointer + rows, mask=in_rows, other=0)


@triton.jit
def gradient_tile(
    logits: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    cap_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    linear_ptr: tl.tensor,
    entropic_ptr: tl.tensor,
    constant_ptr: tl.tensor,
    IS_FUSED: tl.constexpr,
    MAY_BE_BANNED: tl.constexpr,
) -> tl.tensor:
    """Returns what the rows' `Coefficients` give the columns other than the label's."""
    exponents = to_exponents(logits, load_rows(maximum_ptr, rows, in_rows), IS_FUSED)
    factor = load_rows(linear_ptr, rows, in_rows)[:, None]
    if entropic_ptr is not None:
        if MAY_BE_BANNED:
            exponents = tl.maximum(exponents, LOG_FLOOR)
        factor = factor + (load_rows(entropic_ptr, rows, in_rows) * LN_2)[:, None] * exponents
    gradient = tl.exp2(exponents) * factor
    if constant_ptr is not None:
        gradient += load_rows(constant_ptr, rows, in_rows)[:, None]
    return flatten_by_cap(gradient, logits, cap_ptr)
