"""The matmuls of projections with adapters.

An adapter's second product is one more step along the inner axis of the weights' own, so it needs
no pass over the result. The input's gradient likewise sums all the projections' in one launch.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops._kernel_tile import floats, zero_tile
from fusedjax.ops.linear import xla
from fusedjax.ops.matmul.kernel import load_block, matmul, store
from fusedjax.ops.matmul.tiling import Tiling, dot_precision

_MOST_TERMS, _MOST_RANK = 5, 64


@dataclasses.dataclass(frozen=True)
class SumTiling(Tiling):
    """The terms lie end to end along the inner axis, each padded to whole blocks."""

    starts: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()


@triton.jit
def _load_strip(
    matrix: tl.tensor,
    first: tl.tensor,
    inner: tl.tuple,  # The block's start along the inner axis, and that axis's length
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_INNER_LAST: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """As `load_block`, for an inner axis whose length is known only as the kernel runs."""
    first_inner, length = inner
    if TILING.has_descriptors:
        block = matrix.load([first, first_inner] if IS_INNER_LAST else [first_inner, first])
    elif IS_INNER_LAST:
        rows = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        columns = first_inner + tl.arange(0, TILING.block_inner)[None, :]
        block = tl.load(matrix + rows * length + columns, (rows < SIZE) & (columns < length), 0.0)
    else:
        rows = (first_inner + tl.arange(0, TILING.block_inner)).to(tl.int64)[:, None]
        columns = first + tl.arange(0, BLOCK)[None, :]
        block = tl.load(matrix + rows * SIZE + columns, (rows < length) & (columns < SIZE), 0.0)
    return block


@triton.jit
def _load_term(
    operands: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    first_inner: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    lefts, rights = operands
    left, right, start = lefts[0], rights[0], tl.full((), 0, tl.int32)
    length = start + TILING.lengths[0]
    for term in tl.static_range(1, len(TILING.starts)):
        if first_inner >= TILING.starts[term]:
            left, right = lefts[term], rights[term]
            start = tl.full((), TILING.starts[term], tl.int32)
            length = tl.full((), TILING.lengths[term], tl.int32)
    inner = first_inner - start, length
    block = _load_strip(left, first_row, inner, TILING.rows, TILING.block_rows, True, TILING)
    weights = _load_strip(
        right, first_column, inner, TILING.columns, TILING.block_columns,
        TILING.is_transposed, TILING,
    )  # fmt: skip
    if TILING.is_transposed:
        weights = weights.T
    return block, weights


@triton.jit
def _store_sum(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    store(arguments[0], product, first_row, column_tile * TILING.block_columns, TILING)


@triton.jit
def _sum_of_products_kernel(
    left_0: tl.tensor,
    left_1: tl.tensor,
    left_2: tl.tensor,
    left_3: tl.tensor,
    left_4: tl.tensor,
    right_0: tl.tensor,
    right_1: tl.tensor,
    right_2: tl.tensor,
    right_3: tl.tensor,
    right_4: tl.tensor,
    output: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    matmul(
        _load_term,
        ((left_0, left_1, left_2, left_3, left_4), (right_0, right_1, right_2, right_3, right_4)),
        _store_sum, (output,), TILING.tiles, TILING,
    )  # fmt: skip


@triton.jit
def _factor_gradient_kernel(
    wide_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    d_factor_ptr: tl.tensor,  # Each range of rows' share of `low.T @ wide`
    d_low_ptr: tl.tensor,  # Each tile of columns' share of `wide @ factor.T`
    SHARE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """The inner axis is the tokens', and the tiling's rows are the ranks."""
    RANK: tl.constexpr = TILING.rows
    part, column_tile = (
        tl.program_id(0) // TILING.column_tiles,
        tl.program_id(0) % TILING.column_tiles,
    )
    first_column, ranks = column_tile * TILING.block_columns, tl.arange(0, TILING.block_rows)
    if factor_ptr is not None:
        factor = load_block(
            factor_ptr, 0, first_column, RANK, TILING.columns,
            TILING.block_rows, TILING.block_columns, False,
        )  # fmt: skip
    total = zero_tile(TILING.block_columns, TILING.block_rows)
    for first in range(
        part * SHARE, tl.minimum(part * SHARE + SHARE, TILING.inner), TILING.block_inner
    ):
        wide = load_block(
            wide_ptr, first, first_column, TILING.inner, TILING.columns,
            TILING.block_inner, TILING.block_columns, False,
        )  # fmt: skip
        low = load_block(
            low_ptr, first, 0, TILING.inner, RANK, TILING.block_inner, TILING.block_rows, False
        )
        total = tl.dot(wide.T, low, total, input_precision=TILING.precision)
        if factor_ptr is not None:
            tokens = first + tl.arange(0, TILING.block_inner)[:, None]
            lines = column_tile.to(tl.int64) * TILING.inner + tokens
            d_low = tl.dot(wide, factor.T, input_precision=TILING.precision)
            is_inside = (tokens < TILING.inner) & (ranks[None, :] < RANK)
            tl.store(d_low_ptr + lines * RANK + ranks[None, :], d_low, mask=is_inside)
    columns = first_column + tl.arange(0, TILING.block_columns)[:, None]
    lines = (part * RANK + ranks[None, :]).to(tl.int64)
    is_inside = (columns < TILING.columns) & (ranks[None, :] < RANK)
    tl.store(d_factor_ptr + lines * TILING.columns + columns, total, mask=is_inside)


@dataclasses.dataclass(frozen=True)
class Products:
    """As `xla.Products`."""

    gpu: Gpu

    def sum(self, terms: list[tuple[jax.Array, jax.Array]], is_transposed: bool) -> jax.Array:
        if len(terms) > _MOST_TERMS:
            first, rest = terms[:_MOST_TERMS], terms[_MOST_TERMS:]
            return self.sum(first, is_transposed) + self.sum(rest, is_transposed)
        lefts, rights = zip(*terms, strict=True)
        tiling = _sum_tiling(self.gpu, lefts, rights[0].shape[not is_transposed], is_transposed)
        inputs: dict[str, Any] = {}
        for side, arrays in (("left", lefts), ("right", rights)):
            names = (f"{side}_{index}" for index in range(_MOST_TERMS))
            inputs |= itertools.zip_longest(names, arrays)
        launch = tiling.launch(_sum_of_products_kernel, self.gpu, "left", "right", "output")
        given = [name for name, each in inputs.items() if each is not None] + ["output"]
        blocks = {name: launch.descriptors.get(name.partition("_")[0]) for name in given}
        launch = dataclasses.replace(launch, descriptors=blocks if launch.descriptors else {})  # type: ignore[arg-type]
        output = jax.ShapeDtypeStruct((tiling.rows, tiling.columns), lefts[0].dtype)
        return launch(inputs, {"output": output})["output"]

    def factor_gradients(
        self, wide: jax.Array, low: jax.Array, factor: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        (tokens, columns), rank, gpu = wide.shape, low.shape[1], self.gpu
        if rank > _MOST_RANK:  # Arithmetic is then much of the time, and the shares are large.
            return xla.Products().factor_gradients(wide, low, factor)
        tiling = _factor_tiling(gpu, wide.dtype, (rank, tokens, columns))
        wanted = max(1, gpu.multiprocessors // tiling.column_tiles)
        if tiling.column_tiles * wanted < 0.9 * gpu.multiprocessors:
            wanted = max(1, 4 * gpu.multiprocessors // tiling.column_tiles)
        share = triton.cdiv(tokens, wanted * tiling.block_inner) * tiling.block_inner
        parts, constants = triton.cdiv(tokens, share), {"SHARE": share, "TILING": tiling}
        programs, options = parts * tiling.column_tiles, (tiling.num_warps, tiling.num_stages)
        d_low = floats(tiling.column_tiles, tokens, rank, if_wanted=factor is not None)
        shares = Launch(_factor_gradient_kernel, gpu, programs, constants, {}, *options)(
            {"wide_ptr": wide, "low_ptr": low, "factor_ptr": factor},
            {"d_factor_ptr": floats(parts, rank, columns), "d_low_ptr": d_low},
        )
        sums = {name: each.sum(0) for name, each in shares.items()}
        return sums["d_factor_ptr"], None if factor is None else sums["d_low_ptr"].astype(low.dtype)


def _sum_tiling(gpu: Gpu, lefts: Any, columns: int, is_transposed: bool) -> SumTiling:
    lengths, dtype = tuple(each.shape[1] for each in lefts), lefts[0].dtype
    shape = len(lefts[0]), sum(lengths), columns
    tiling = SumTiling.of(gpu, dtype, shape, is_transposed=is_transposed, lengths=lengths)
    changes: dict[str, Any] = {}
    if any(each % 8 for each in (*lengths, columns)):
        changes["has_descriptors"] = False
    if columns <= _MOST_RANK and not gpu.interpreted:  # The time goes on reading the rows.
        changes |= {"block_rows": 64, "block_columns": max(16, triton.next_power_of_2(columns))}
        changes |= {"num_warps": 4, "is_persistent": False}
        if tiling.is_persistent:
            changes |= {"block_inner": 128, "num_stages": 4}
    block = changes.get("block_inner", tiling.block_inner)
    *starts, inner = 0, *itertools.accumulate(triton.cdiv(x, block) * block for x in lengths)
    return dataclasses.replace(tiling, inner=inner, starts=tuple(starts), **changes)


def _factor_tiling(gpu: Gpu, dtype: Any, shape: tuple[int, int, int]) -> Tiling:
    tile = 256, 64, 4, 4 if gpu.capability in (80, 90, 100) else 2
    if gpu.interpreted:
        tile = interpreter_block(shape[2], 32), interpreter_block(shape[1], 32), 4, 1
    elif dtype == jnp.float32 or gpu.capability < 80:
        tile = 64, 32, 4, 1
    height, precision = max(16, triton.next_power_of_2(shape[0])), dot_precision(gpu, dtype)
    return Tiling(*shape, False, precision, False, False, gpu.multiprocessors, height, *tile)
