"""What the kernels do to a float32 tile of logits, wherever the tile came from.

Each device function mirrors a formula in `fusedjax._core.softmax`. An argument that is `None`
is known at compile time, and its term costs nothing.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._core import softmax
from fusedjax._core.softmax import Coefficients, Needs, Partials

LOG_FLOOR = tl.constexpr(softmax.LOG_FLOOR)
LOG2_E = tl.constexpr(1.4426950408889634)
BANNED = tl.constexpr(-float("inf"))


def partial_outputs(tiles: int, rows: int, needs: Needs) -> dict[str, jax.ShapeDtypeStruct | None]:
    """Returns the outputs that `reduce_tile` and `sum_tile` write."""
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


def coefficient_inputs(coefficients: Coefficients) -> dict[str, jax.Array | None]:
    """Returns the inputs of a kernel that writes a gradient."""
    return {f"{name}_ptr": term for name, term in coefficients._asdict().items()}


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    # `tl.exp` spends three more instructions on results too small to matter here.
    return tl.exp2(x * LOG2_E)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The hardware's own tanh is good to 11 bits, which a cap of 30 turns into 0.015 of a logit.
    # Near 0 the exponential form cancels, so the Taylor series takes over.
    square = x * x
    series = -17.0 / 315.0 + square * (62.0 / 2835.0)
    series = 1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * series))
    return tl.where(square < 0.09, x * series, 1.0 - 2.0 / (exp(2.0 * x) + 1.0))


@triton.jit
def _floored(shifted: tl.tensor, IS_FINITE: tl.constexpr) -> tl.tensor:
    if not IS_FINITE:
        shifted = tl.maximum(shifted, LOG_FLOOR)
    return shifted


@triton.jit
def to_logits(raw: tl.tensor, gain_ptr: tl.tensor, cap_ptr: tl.tensor) -> tl.tensor:
    if gain_ptr is not None:
        raw *= tl.load(gain_ptr)
    if cap_ptr is not None:
        raw = tl.load(cap_ptr) * tanh(raw)
    return raw


@triton.jit
def flatten_by_cap(values: tl.tensor, logits: tl.tensor, cap_ptr: tl.tensor) -> tl.tensor:
    """Multiplies by `1 - tanh**2`, which is 0 for a column that was set to `BANNED`."""
    if cap_ptr is not None:
        squashed = logits * (1.0 / tl.load(cap_ptr))
        values *= tl.maximum(1.0 - squashed * squashed, 0.0)
    return values


@triton.jit
def sum_tile(
    logits: tl.tensor,
    in_vocab: tl.tensor,
    slots: tl.tensor,
    in_rows: tl.tensor,
    logit_sum_ptr: tl.tensor,
) -> None:
    if logit_sum_ptr is not None:
        total = tl.sum(tl.where(in_vocab[None, :], logits, 0.0), axis=1)
        tl.store(logit_sum_ptr + slots, total, mask=in_rows)


@triton.jit
def reduce_tile(
    others: tl.tensor,  # The logits, with the label's column and any padding `BANNED`.
    shift: tl.tensor,  # [rows], or None for the tile's own maximum.
    slots: tl.tensor,
    in_rows: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moment_ptr: tl.tensor,
    IS_FINITE: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the tile's partial sums, and returns the shifted logits and their exponentials."""
    maximum = tl.max(others, axis=1)
    if shift is None:
        shifted = others - tl.where(maximum == BANNED, 0.0, maximum)[:, None]
    else:
        shifted = others - shift[:, None]
    terms = exp(shifted)
    tl.store(total_ptr + slots, tl.sum(terms, axis=1), mask=in_rows)
    tl.store(maximum_ptr + slots, maximum, mask=in_rows)
    if moment_ptr is not None:
        moment = tl.sum(terms * _floored(shifted, IS_FINITE), axis=1)
        tl.store(moment_ptr + slots, moment, mask=in_rows)
    return shifted, terms


@triton.jit
def load_column(pointer: tl.tensor, rows: tl.tensor, in_rows: tl.tensor) -> tl.tensor:
    return tl.load(pointer + rows, mask=in_rows, other=0)[:, None]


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
    IS_FINITE: tl.constexpr = False,
) -> tl.tensor:
    """Returns the gradient that the rows' `Coefficients` give the columns other than the label's."""
    shifted = logits - load_column(maximum_ptr, rows, in_rows)
    factor = load_column(linear_ptr, rows, in_rows)
    if entropic_ptr is not None:
        factor = factor + load_column(entropic_ptr, rows, in_rows) * _floored(shifted, IS_FINITE)
    gradient = exp(shifted) * factor
    if constant_ptr is not None:
        gradient += load_column(constant_ptr, rows, in_rows)
    return flatten_by_cap(gradient, logits, cap_ptr)
