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
from fusedjax.ops.gated.api import Gated, Pair
from fusedjax.ops.linear import kernel_factors, xla
from fusedjax.ops.linear.passes import MOST_RANK
from fusedjax.ops.matmul.kernel import matmul, store_by_pointer
from fusedjax.ops.matmul.tiling import Tiling

_MOST_TERMS = 5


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
    # A descriptor needs its buffer beforehand, and XLA would make those early and hold several.
    store_by_pointer(arguments[0], product, first_row, column_tile * TILING.block_columns, TILING)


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
    output_ptr: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    matmul(
        _load_term,
        ((left_0, left_1, left_2, left_3, left_4), (right_0, right_1, right_2, right_3, right_4)),
        _store_sum, (output_ptr,), TILING.tiles, TILING,
    )  # fmt: skip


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
        launch = tiling.launch(_sum_of_products_kernel, self.gpu, "left", "right")
        given = [name for name, each in inputs.items() if each is not None]
        blocks = {name: launch.descriptors.get(name.partition("_")[0]) for name in given}
        launch = dataclasses.replace(launch, descriptors=blocks if launch.descriptors else {})  # type: ignore[arg-type]
        output = jax.ShapeDtypeStruct((tiling.rows, tiling.columns), lefts[0].dtype)
        return launch(inputs, {"output_ptr": output})["output_ptr"]

    def factor_gradients(
        self, wide: jax.Array, low: jax.Array, factor: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        if low.shape[1] > MOST_RANK:
            return xla.Products().factor_gradients(wide, low, factor)
        return kernel_factors.gradients(self.gpu, wide, low, factor)

    def gated_gradients(
        self, gated: Gated, halves: Pair, d_product: jax.Array, low: jax.Array, factor: jax.Array
    ) -> tuple[Pair, jax.Array, jax.Array | None]:
        return kernel_factors.gated_gradients(self.gpu, gated, halves, d_product, low, factor)


def _sum_tiling(gpu: Gpu, lefts: Any, columns: int, is_transposed: bool) -> SumTiling:
    lengths, dtype = tuple(each.shape[1] for each in lefts), lefts[0].dtype
    shape = len(lefts[0]), sum(lengths), columns
    tiling = SumTiling.of(gpu, dtype, shape, is_transposed=is_transposed, lengths=lengths)
    changes: dict[str, Any] = {}
    if any(each % 8 for each in (*lengths, columns)):
        changes["has_descriptors"] = False
    if columns <= MOST_RANK and not gpu.interpreted:  # The time goes on reading the rows.
        changes |= {"block_rows": 64, "block_columns": max(16, triton.next_power_of_2(columns))}
        changes |= {"num_warps": 4, "is_persistent": False}
        if tiling.is_persistent and dtype != jnp.float32:
            changes |= {"block_inner": 128, "num_stages": 4}
    elif changes.get("has_descriptors", tiling.has_descriptors):
        # No tile waits in shared memory to be stored.
        changes["num_stages"] = tiling.num_stages + 1
    block = changes.get("block_inner", tiling.block_inner)
    *starts, inner = 0, *itertools.accumulate(triton.cdiv(x, block) * block for x in lengths)
    return dataclasses.replace(tiling, inner=inner, starts=tuple(starts), **changes)
