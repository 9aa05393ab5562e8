"""The two matmuls of a gated MLP whose epilogues hold the activation and its gradient."""

import dataclasses
from typing import Any

import jax
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.gated.api import Gated, Pair
from fusedjax.ops.gated.kernel import product_and_gradients
from fusedjax.ops.matmul.kernel import load_block, load_matrices, matmul, store_by_pointer
from fusedjax.ops.matmul.tiling import Tiling


@dataclasses.dataclass(frozen=True)
class GatedTiling(Tiling):
    """The forward pass has two right operands, and the backward pass one that is transposed."""

    is_gelu: bool = False

    @property
    def is_paired(self) -> bool:
        return not self.is_transposed

    @property
    def is_flattened(self) -> bool:
        """The assembler would make each of a pair's products wait for the other."""
        return self.is_persistent and not self.is_paired


@triton.jit
def _load_pair(
    operands: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    first_inner: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    x, gate = load_matrices(operands, first_row, first_column, first_inner, TILING)
    up = load_block(
        operands[2], first_inner, first_column, TILING.inner, TILING.columns,
        TILING.block_inner, TILING.block_columns, TILING.has_descriptors,
    )  # fmt: skip
    return x, (gate, up)


@triton.jit
def _store_each(
    outputs: tl.tuple,
    blocks: tl.tuple,
    first_row: tl.tensor,
    first_column: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    for at in tl.static_range(len(blocks)):
        if outputs[at] is not None:
            store_by_pointer(outputs[at], blocks[at], first_row, first_column, TILING)


@triton.jit
def _activate(
    halves: tl.tuple,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    outputs: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    # They are rounded first, so that the backward pass finds the same product from what is kept.
    dtype: tl.constexpr = outputs[0].dtype.element_ty
    gate, up = halves[0].to(dtype), halves[1].to(dtype)
    product = product_and_gradients(gate, up, None, dtype, TILING.is_gelu)[0]
    _store_each(outputs, (product, gate, up), first_row, column_tile * TILING.block_columns, TILING)


@triton.jit
def _mlp_up_kernel(
    x: tl.tensor,
    gate_weights: tl.tensor,
    up_weights: tl.tensor,
    product_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    matmul(
        _load_pair, (x, gate_weights, up_weights),
        _activate, (product_ptr, gate_ptr, up_ptr), TILING.tiles, TILING,
    )  # fmt: skip


@triton.jit
def _pull_back_strip(
    d_product: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    """Halves the tile until a strip of it fits in the registers beside its pre-activations."""
    width: tl.constexpr = d_product.shape[1]
    if width > 64:
        left, right = d_product.reshape(TILING.block_rows, 2, width // 2).permute(0, 2, 1).split()
        _pull_back_strip(left, first_row, first_column, arguments, TILING)
        _pull_back_strip(right, first_row, first_column + width // 2, arguments, TILING)
    else:
        gate = load_block(
            arguments[0], first_row, first_column, TILING.rows, TILING.columns,
            TILING.block_rows, width, False,
        )  # fmt: skip
        up = load_block(
            arguments[1], first_row, first_column, TILING.rows, TILING.columns,
            TILING.block_rows, width, False,
        )  # fmt: skip
        blocks = product_and_gradients(gate, up, d_product, gate.dtype, TILING.is_gelu)
        _store_each(arguments[2], blocks, first_row, first_column, TILING)


@triton.jit
def _pull_back(
    d_product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    narrow = d_product.to(arguments[0].dtype.element_ty)
    _pull_back_strip(narrow, first_row, column_tile * TILING.block_columns, arguments, TILING)


@triton.jit
def _mlp_pull_back_kernel(
    dy: tl.tensor,
    down_weights: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    product_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_up_ptr: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    matmul(
        load_matrices, (dy, down_weights),
        _pull_back, (gate_ptr, up_ptr, (product_ptr, d_gate_ptr, d_up_ptr)), TILING.tiles, TILING,
    )  # fmt: skip


def activate(gpu: Gpu, gated: Gated, x: jax.Array, weights: Pair, keeps_halves: bool) -> Any:
    """Returns the gated product of `x`'s two projections, and then those if they are kept."""
    tiling = _tiling(gpu, gated, x, weights[0].shape[1], is_transposed=False)
    tiling = dataclasses.replace(tiling, block_columns=tiling.block_columns // 2)
    launch = tiling.launch(_mlp_up_kernel, gpu, "x", "gate_weights")
    if blocks := launch.descriptors:
        blocks = {**blocks, "up_weights": blocks["gate_weights"]}
    wide = jax.ShapeDtypeStruct((tiling.rows, tiling.columns), x.dtype)
    found = dataclasses.replace(launch, descriptors=blocks)(
        {"x": x, "gate_weights": weights[0], "up_weights": weights[1]},
        {"product_ptr": wide}
        | dict.fromkeys(("gate_ptr", "up_ptr"), wide if keeps_halves else None),
    )
    return found["product_ptr"], (found.get("gate_ptr"), found.get("up_ptr"))


def pull_back(
    gpu: Gpu, gated: Gated, dy: jax.Array, down: jax.Array, halves: Pair, needs_product: bool
) -> Any:
    """Returns the gated product if it is needed, and the gradients of its halves."""
    tiling = _tiling(gpu, gated, dy, len(down), is_transposed=True)
    wide = jax.ShapeDtypeStruct((tiling.rows, tiling.columns), dy.dtype)
    found = tiling.launch(_mlp_pull_back_kernel, gpu, "dy", "down_weights")(
        {"dy": dy, "down_weights": down, "gate_ptr": halves[0], "up_ptr": halves[1]},
        {"product_ptr": wide if needs_product else None, "d_gate_ptr": wide, "d_up_ptr": wide},
    )
    return found.get("product_ptr"), (found["d_gate_ptr"], found["d_up_ptr"])


def _tiling(gpu: Gpu, gated: Gated, left: jax.Array, width: int, is_transposed: bool) -> Tiling:
    shape = len(left), left.shape[1], width
    tiling = GatedTiling.of(
        gpu, left.dtype, shape, is_transposed=is_transposed, is_gelu=gated.is_gelu
    )
    if width % 8 or not tiling.has_descriptors:
        return dataclasses.replace(tiling, has_descriptors=False)
    # No tile waits in shared memory to be stored.
    return dataclasses.replace(tiling, num_stages=tiling.num_stages + 1)
