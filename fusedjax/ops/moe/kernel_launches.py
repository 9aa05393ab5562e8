"""Launches the experts' kernels, with tiles that suit the card and the size of a group."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton

from fusedjax._runtime import tiles
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import floats
from fusedjax.ops.matmul.tiling import Tiling
from fusedjax.ops.moe import kernel
from fusedjax.ops.moe.route import Route
from fusedjax.ops.moe.xla import Activation

# Below this many rows a tile, the time goes on reading the weights.
_FEW_ROWS = 64


class View(NamedTuple):
    """An array as `[parts, rows, columns]` if `is_stack`, or else `[rows, parts, columns]`."""

    parts: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    is_stack: bool
    is_descriptor: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self[:2][:: 1 if self.is_stack else -1], self.columns)

    @property
    def block(self) -> tuple[int, ...]:
        return (*(1, self.block_rows)[:: 1 if self.is_stack else -1], self.block_columns)


@dataclasses.dataclass(frozen=True)
class ExpertTiling(Tiling):
    """Adds the views of the operands, of the output, and of the pre-activations' two halves.

    Attributes:
        gathers: Whether an operand is gathered.
        expert_rows: In a sum over each expert's rows, the padded rows of one expert's result.
    """

    left: Any = None
    right: Any = None
    output: Any = None
    halves: Any = None
    activation: str = ""
    gathers: bool = True
    gathers_left: bool = True
    expert_rows: int = 0

    @property
    def group_rows(self) -> int:
        """The tiles in use must come first. An expert's matrix stays in the cache anyway."""
        return 1

    @property
    def is_flattened(self) -> bool:
        return self.is_persistent and not self.gathers

    @property
    def is_paired(self) -> bool:
        return bool(self.activation) and not self.is_transposed

    def view(
        self, shape: tuple[int, ...], block: tuple[int, int], is_gathered: bool = False
    ) -> View:
        parts, rows, columns = (1, *shape)[-3:]
        # A descriptor's rows must start on multiples of 16 bytes.
        is_descriptor = self.has_descriptors and columns % 8 == 0 and not is_gathered
        return View(parts, rows, columns, *block, True, is_descriptor)


def tile_height(gpu: Gpu, dtype: Any, choices: int, experts: int) -> int:
    """Returns the rows of a route's tile: the card's own, unless an even group is smaller."""
    most = 32 if gpu.interpreted else tiles.tile_for(gpu, dtype, (4096, 4096, 4096)).rows
    return min(most, max(16, triton.next_power_of_2(3 * choices // experts // 2)))


@dataclasses.dataclass(frozen=True)
class Products:
    """As `xla.Products`."""

    gpu: Gpu
    route: Route

    def by_expert(
        self, left: jax.Array, weights: jax.Array, *, gathers: bool, is_transposed: bool = False
    ) -> jax.Array:
        tiling = self._rows_tiling(left, weights, is_transposed, gathers=gathers)
        results = self._launch_rows(kernel._experts_product_kernel, tiling, left, weights, {}, {})
        return results["output"][0]

    def up(
        self,
        activation: Activation,
        x: jax.Array,
        gate_up: jax.Array,
        bias: jax.Array | None,
        scales: jax.Array,
        *,
        keeps: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        tiling = self._rows_tiling(x, gate_up, False, activation=activation)
        inputs = {"bias_ptr": bias, "scales_ptr": scales}
        before = jax.ShapeDtypeStruct(tiling.halves.shape, x.dtype) if keeps else None
        results = self._launch_rows(
            kernel._experts_up_kernel, tiling, x, gate_up, inputs, {"before": before}
        )
        return results["output"][0], jax.lax.collapse(results["before"], 1) if keeps else None

    def through_gate(
        self,
        activation: Activation,
        cotangent: jax.Array,
        down: jax.Array,
        before: jax.Array,
        scales: jax.Array,
        *,
        remakes: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        tiling = self._rows_tiling(cotangent, down, True, activation=activation)
        outputs: dict[str, Any] = {"before": before.reshape(tiling.halves.shape)}
        outputs["d_scales_ptr"] = floats(tiling.rows, tiling.column_tiles)
        results = self._launch_rows(
            *(kernel._experts_gate_gradient_kernel, tiling, cotangent, down),
            {"scales_ptr": scales},
            outputs | ({} if remakes else {"output": None}),
        )
        after = results["output"][0] if remakes else None
        return results["before"].reshape(before.shape), results["d_scales_ptr"].sum(1), after

    def outer(self, left: jax.Array, right: jax.Array, *, gathers_left: bool) -> jax.Array:
        route, shape = self.route, (len(self.route.bounds), left.shape[1], right.shape[1])
        tiling = ExpertTiling.of(self.gpu, left.dtype, (shape[1], len(route.choices), shape[2]))
        rows, columns = tiling.block_rows, tiling.block_columns
        inner, padded = min(tiling.block_inner, route.height), tiling.row_tiles * rows
        tiling = dataclasses.replace(
            tiling,
            rows=shape[0] * padded,
            block_inner=inner,
            # The tokens are themselves loaded, which takes half of the stages.
            num_stages=2 * tiling.num_stages - 1,
            left=tiling.view(left.shape, (inner, rows), gathers_left),
            right=tiling.view(right.shape, (inner, columns), not gathers_left),
            output=tiling.view(shape, (rows, columns)),
            gathers_left=gathers_left,
            expert_rows=padded,
        )
        views = {"left": tiling.left, "right": tiling.right, "output": tiling.output}
        inputs = {"left": left[None], "right": right[None], "tokens_ptr": route.tokens}
        return self._launch(kernel._experts_outer_kernel, tiling, views)(
            inputs | {"bounds_ptr": route.bounds},
            {"output": jax.ShapeDtypeStruct(shape, left.dtype)},
        )["output"]

    def _rows_tiling(
        self, left: jax.Array, weights: jax.Array, is_transposed: bool, **constants: Any
    ) -> ExpertTiling:
        rows, height = len(self.route.choices), self.route.height
        inner, columns = weights.shape[1:][:: -1 if is_transposed else 1]
        has_gate = "activation" in constants
        columns //= 2 if has_gate and not is_transposed else 1
        tiling = ExpertTiling.of(
            self.gpu, left.dtype, (rows, inner, columns), is_transposed=is_transposed, **constants
        )
        # A gate's epilogue holds two tiles.
        tile: dict[str, Any] = {"block_columns": tiling.block_columns // (1 + has_gate)}
        has_tensor_cores = left.dtype != jnp.float32 and self.gpu.capability >= 80
        if height < _FEW_ROWS and has_tensor_cores and not self.gpu.interpreted:
            tile = {"block_columns": 64 // (1 + has_gate), "block_inner": 128, "num_warps": 4}
            tile |= {"num_stages": 4, "is_persistent": False, "has_descriptors": False}
        elif columns % 8:  # An up projection's blocks must start on multiples of 16 bytes too.
            tile["has_descriptors"] = False
        tiling = dataclasses.replace(tiling, block_rows=height, **tile)
        block = tiling.block_inner, tiling.block_columns
        width = tiling.block_columns // (2 if has_gate and is_transposed else 1)
        output = tiling.view((rows, columns), (height, width))
        return dataclasses.replace(
            tiling,
            left=tiling.view(left.shape, (height, tiling.block_inner), tiling.gathers),
            right=tiling.view(weights.shape, (block[1], block[0]) if is_transposed else block),
            output=output,
            halves=output._replace(parts=2, is_stack=False),
        )

    def _launch_rows(
        self,
        function: Any,
        tiling: ExpertTiling,
        left: jax.Array,
        weights: jax.Array,
        inputs: dict[str, Any],
        outputs: dict[str, Any],
    ) -> dict[str, jax.Array]:
        route = self.route
        outputs = {"output": jax.ShapeDtypeStruct(tiling.output.shape, left.dtype)} | outputs
        views = {"output": tiling.output, "before": tiling.halves}
        views = {name: each for name, each in views.items() if outputs.get(name) is not None}
        launch = self._launch(
            function, tiling, views | {"left": tiling.left, "weights": tiling.right}
        )
        shared: dict[str, Any] = {
            "left": left[None],
            "weights": weights,
            "experts_ptr": route.experts,
        }
        shared |= {"tokens_ptr": route.tokens if tiling.gathers else None, "used_ptr": route.used}
        return launch(shared | inputs, outputs)

    def _launch(self, function: Any, tiling: ExpertTiling, views: dict[str, View]) -> Launch:
        blocks = {name: each.block for name, each in views.items() if each.is_descriptor}
        options = blocks, tiling.num_warps, tiling.num_stages
        return Launch(function, self.gpu, tiling.programs, {"TILING": tiling}, *options)
