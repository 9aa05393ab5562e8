"""How a `[rows, inner] @ [inner, columns]` product is cut into tiles, and launched."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._runtime import tiles
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import matmul_precision
from fusedjax._runtime.launch import Launch

# How much of the L2 cache holds rows while the right operand streams past them.
_GROUP_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sizes that a kernel is compiled for. A caller's subclass adds its own constants."""

    rows: int
    inner: int
    columns: int
    is_transposed: bool  # Whether the right operand is stored as `[columns, inner]`
    precision: str
    has_descriptors: bool
    is_persistent: bool
    multiprocessors: int
    block_rows: int
    block_columns: int
    block_inner: int
    num_warps: int
    num_stages: int

    @classmethod
    def of(
        cls,
        gpu: Gpu,
        dtype: DTypeLike,
        shape: tuple[int, int, int],
        *,
        is_transposed: bool = False,
        **constants: Any,
    ) -> Self:
        """Returns the tiling of `(rows, inner, columns)`. The `constants` are a subclass's."""
        return cls(
            *shape,
            is_transposed,
            dot_precision(gpu, dtype),
            # A descriptor's rows must start on multiples of 16 bytes. Callers align the columns.
            gpu.has_descriptors and shape[1] % 8 == 0,
            # Triton 3.7 crashes when it flattens these loops, and other cards are untried.
            gpu.has_descriptors,
            gpu.multiprocessors,
            *tiles.tile_for(gpu, dtype, shape),
            **constants,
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
        """How many row tiles share each tile of the right operand before the next is loaded."""
        return min(self.row_tiles, max(8, _GROUP_BYTES // (2 * self.inner * self.block_rows)))

    @property
    def is_flattened(self) -> bool:
        """Whether the loops over the tiles and over the inner axis are pipelined as one."""
        return self.is_persistent

    @property
    def is_paired(self) -> bool:
        """Whether each tile of rows meets two right operands, such as a gate's and its up's."""
        return False

    @property
    def programs(self) -> int:
        """A persistent program has a multiprocessor, and loads a tile as it finishes the last."""
        return min(self.tiles, self.multiprocessors) if self.is_persistent else self.tiles

    def launch(
        self, kernel: Any, gpu: Gpu, left: str, right: str, output: str | None = None
    ) -> Launch:
        """Returns a launch, given the kernel's names for what `load_matrices` and `store` take."""
        descriptors = {}
        if self.has_descriptors:
            block = (self.block_inner, self.block_columns)
            descriptors[left] = (self.block_rows, self.block_inner)
            descriptors[right] = block[::-1] if self.is_transposed else block
            if output:
                descriptors[output] = (self.block_rows, self.block_columns)
        options = descriptors, self.num_warps, self.num_stages
        return Launch(kernel, gpu, self.programs, {"TILING": self}, *options)


def dot_precision(gpu: Gpu, dtype: DTypeLike) -> str:
    """Returns the `input_precision` of a `tl.dot` in `dtype`."""
    is_exact = matmul_precision() in ("highest", "float32", "F32_F32_F32")
    return "ieee" if is_exact or dtype != jnp.float32 or gpu.capability < 80 else "tf32x3"
