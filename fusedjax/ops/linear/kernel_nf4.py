"""Multiplies by a block of 4-bit weights, which are unpacked in registers."""

import functools

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from fusedjax.ops.linear import nf4
from fusedjax.ops.matmul.kernel import load_block

_LEVELS = tl.constexpr(tuple(nf4.LEVELS.tolist()))


@functools.cache
def lookup_program(dtype: np.dtype) -> str:
    """Returns PTX that turns two words into their eight levels, in a dtype of 16 bits.

    `prmt` picks four bytes out of eight, by four codes at once. The levels' low bytes and their
    high bytes are each two such tables, and the codes' top bits then pick between the two.
    """
    planes = nf4.LEVELS.astype(jnp.dtype(dtype)).view(np.uint8).reshape(-1, 2).T
    lines = [
        ".reg .b32 codes, within, table, first, second, low, high;",
        # A byte of each word, so that each result pairs a level of one with the other's
        "prmt.b32 codes, $4, $4, 0x3120;",
        "and.b32 within, codes, 0x77777777;",
        "shr.b32 table, codes, 1;",
        "lop3.b32 table, table, 0x44444444, 0x32103210, 0xEA;",
    ]
    for place in (0, 2):
        for name, plane in zip(("low", "high"), planes, strict=True):
            tables = [hex(each) for each in plane.copy().view(np.uint32).tolist()]
            lines += [
                f"prmt.b32 first, {tables[0]}, {tables[1]}, within;",
                f"prmt.b32 second, {tables[2]}, {tables[3]}, within;",
                f"prmt.b32 {name}, first, second, table;",
            ]
        lines += [
            f"prmt.b32 ${place}, low, high, 0x6240;",
            f"prmt.b32 ${place + 1}, low, high, 0x7351;",
            "shr.b32 within, within, 16;",
            "shr.b32 table, table, 16;",
        ]
    return "{" + " ".join(lines) + "}"


@triton.jit
def _select_level(codes: tl.tensor) -> tl.tensor:
    level = tl.zeros(codes.shape, tl.float32)
    for code in tl.static_range(16):
        level = tl.where(codes & 15 == code, _LEVELS[code], level)
    return level


@triton.jit
def add_block(
    total: tl.tensor,
    source: tl.tuple,  # The rows, the codes and the scales
    corner: tl.tuple,  # The first row and column, and the first inner index of each operand
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Returns `total` plus the product over one block of 64."""
    x_ptr, codes_ptr, scales_ptr = source
    first_row, first_column, first_inner, first_weight = corner
    BLOCK: tl.constexpr = SIZES.block_inner
    WORDS: tl.constexpr = BLOCK // 4
    dtype = x_ptr.dtype.element_ty
    words = load_block(
        codes_ptr, first_weight // 4, first_column, SIZES.stacked // 4, SIZES.columns,
        WORDS, SIZES.block_columns, False,
    )  # fmt: skip
    scales = load_block(
        scales_ptr, first_weight // BLOCK, first_column, SIZES.stacked // BLOCK, SIZES.columns,
        1, SIZES.block_columns, False,
    )  # fmt: skip
    if SIZES.lookup != "":
        levels = tl.inline_asm_elementwise(
            SIZES.lookup, "=r,=r,=r,=r,r", [words], (dtype, dtype, dtype, dtype), True, 2
        )
    product = tl.zeros(total.shape, tl.float32)
    for place in tl.static_range(4):
        left = load_block(
            x_ptr, first_row, first_inner + WORDS * place, SIZES.rows, SIZES.inner,
            SIZES.block_rows, WORDS, False,
        )  # fmt: skip
        if SIZES.lookup != "":
            right = levels[place]
        else:
            right = _select_level(words.to(tl.int32) >> 4 * place).to(dtype)
        product = tl.dot(left, right, product, input_precision=SIZES.precision)
    return total + product * scales
