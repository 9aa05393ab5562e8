"""The tiled product `rows @ weight` that the head's kernels finish in different ways."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import matmul_precision
from fusedjax._runtime.launch import Launch, interpreter_block
from fusedjax.ops.lm_head.projection import Projection

# How much of the L2 cache holds rows while the weights stream past them.
_GROUP_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sizes that a kernel is compiled for."""

    rows: int
    features: int
    columns: int
    vocab_size: int
    is_tied: bool
    fuses_shift: bool
    precision: str
    has_descriptors: bool
    is_persistent: bool
    multiprocessors: int
    block_rows: int
    block_columns: int
    block_features: int
    num_warps: int
    num_stages: int

    @classmethod
    def of(cls, gpu: Gpu, projection: Projection, rows: jax.Array) -> Self:
        """Returns the tiling for one chunk."""
        count, features = rows.shape
        return cls(
            count,
            features,
            projection.columns,
            projection.vocab.width,
            projection.vocab_axis == 0,
            # The last bit of a bare 16-bit matmul is noise. A bias or gain can make logits huge.
            rows.dtype != jnp.float32
            and projection.bias is None
            and projection.transform.gain is None,
            dot_precision(gpu, rows.dtype),
            # A descriptor's rows must start on multiples of 16 bytes.
            gpu.has_descriptors and features % 8 == 0,
            # Triton 3.7 crashes when it flattens these loops, and other cards are untried.
            gpu.has_descriptors,
            gpu.multiprocessors,
            *_tile_shape(gpu, rows.dtype, count, projection.columns),
        )

    @property
    def row_tiles(self) -> int:
        return -(-self.rows // self.block_rows)

    @property
    def column_tiles(self) -> int:
        return -(-self.columns // self.block_columns)

    @property
    def tiles(self) -> int:
        return self.row_tiles * self.column_tiles

    @property
    def group_rows(self) -> int:
        """How many row tiles share each tile of the weights before the next is loaded."""
        return min(self.row_tiles, max(8, _GROUP_BYTES // (2 * self.features * self.block_rows)))

    @property
    def programs(self) -> int:
        """A persistent program has a multiprocessor, and loads a tile as it finishes the last."""
        return min(self.tiles, self.multiprocessors) if self.is_persistent else self.tiles

    def launch(self, kernel: Any, gpu: Gpu, output: str | None, **constants: Any) -> Launch:
        """Returns the launch of a kernel that passes `output`, if any, to `store`."""
        descriptors = {}
        if self.has_descriptors:
            weight = (self.block_features, self.block_columns)
            descriptors["hidden"] = (self.block_rows, self.block_features)
            descriptors["weight"] = weight[::-1] if self.is_tied else weight
            if output:
                descriptors[output] = (self.block_rows, self.block_columns)
        return Launch(
            kernel,
            gpu,
            self.programs,
            {"TILING": self, **constants},
            descriptors,
            self.num_warps,
            self.num_stages,
        )


def dot_precision(gpu: Gpu, dtype: DTypeLike) -> str:
    """Returns the `input_precision` of a `tl.dot` in `dtype`."""
    is_exact = matmul_precision() in ("highest", "float32", "F32_F32_F32")
    return "ieee" if is_exact or dtype != jnp.float32 or gpu.capability < 80 else "tf32x3"


def _tile_shape(
    gpu: Gpu, dtype: jnp.dtype, rows: int, columns: int
) -> tuple[int, int, int, int, int]:
    """Returns rows, columns, features, warps and stages that fit the card's shared memory."""
    if gpu.interpreted:
        return interpreter_block(rows, 32), interpreter_block(columns, 128), 32, 4, 1
    if dtype == jnp.float32 or gpu.capability < 80:
        return 64, 64, 32, 4, 2
    if gpu.capability == 90:
        # Tuned on an H200. The other cards' tiles are only known to fit.
        return 128, 256, 64, 8, 3
    if gpu.capability in (80, 100):
        return 128, 128, 64, 8, 3
    return 128, 128, 32, 8, 3


@triton.jit
def locate(tile: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's row and column in the grid of tiles."""
    group = tile // (TILING.group_rows * TILING.column_tiles)
    within = tile % (TILING.group_rows * TILING.column_tiles)
    height = tl.minimum(TILING.row_tiles - group * TILING.group_rows, TILING.group_rows)
    # Loads are prefetched for the tile after the last too. Dividing by 0 for it would leave their
    # masks undefined.
    height = tl.maximum(height, 1)
    return group * TILING.group_rows + within % height, within // height


@triton.jit
def _load(
    matrix: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    IS_DESCRIPTOR: tl.constexpr,
) -> tl.tensor:
    """Returns a block of a matrix, with zeros past its edges."""
    if IS_DESCRIPTOR:
        block = matrix.load([first_row, first_column])
    else:
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        pointers = matrix + rows.to(tl.int64) * COLUMNS + columns
        if ROWS % BLOCK_ROWS == 0 and COLUMNS % BLOCK_COLUMNS == 0:
            block = tl.load(pointers)
        else:
            block = tl.load(pointers, mask=(rows < ROWS) & (columns < COLUMNS), other=0.0)
    return block


@triton.jit
def scores(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias_ptr: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns one tile of `hidden @ weight + bias`, in float32."""
    total = tl.full((TILING.block_rows, TILING.block_columns), 0.0, tl.float32)
    for feature in range(0, TILING.features, TILING.block_features):
        left = _load(
            hidden, first_row, feature, TILING.rows, TILING.features,
            TILING.block_rows, TILING.block_features, TILING.has_descriptors,
        )  # fmt: skip
        if TILING.is_tied:
            right = _load(
                weight, first_column, feature, TILING.columns, TILING.features,
                TILING.block_columns, TILING.block_features, TILING.has_descriptors,
            ).T  # fmt: skip
        else:
            right = _load(
                weight, feature, first_column, TILING.features, TILING.columns,
                TILING.block_features, TILING.block_columns, TILING.has_descriptors,
            )  # fmt: skip
        total = tl.dot(left, right, total, input_precision=TILING.precision)
    if bias_ptr is not None:
        columns = first_column + tl.arange(0, TILING.block_columns)
        total += tl.load(bias_ptr + columns, mask=columns < TILING.columns, other=0.0)[None, :]
    return total


@triton.jit
def store(
    output: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Writes one tile of a `[rows, columns]` matrix."""
    if TILING.has_descriptors:
        output.store([first_row, first_column], values.to(output.dtype))
    else:
        rows = first_row + tl.arange(0, TILING.block_rows)[:, None]
        columns = first_column + tl.arange(0, TILING.block_columns)[None, :]
        tl.store(
            output + rows.to(tl.int64) * TILING.columns + columns,
            values.to(output.dtype.element_ty),
            mask=(rows < TILING.rows) & (columns < TILING.columns),
        )
