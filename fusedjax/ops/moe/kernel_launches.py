"""Launches the experts' kernels, with tiles that suit the card and the size of a group."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton

from fusedjax._base.rows import take
from fusedjax._runtime import tiles
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.launch import Launch
from fusedjax.ops._kernel_tile import floats
from fusedjax.ops.linear import kernel_few_rows, nf4
from fusedjax.ops.linear.few_rows import RANK_STEP, Parts, SideBySide
from fusedjax.ops.linear.nf4 import NF4, Weights
from fusedjax.ops.matmul.tiling import Tiling
from fusedjax.ops.moe import kernel
from fusedjax.ops.moe.float8 import Scales
from fusedjax.ops.moe.route import Route
from fusedjax.ops.moe.xla import Activation, Term, gated

# Below this many rows a tile, the time goes on reading the weights.
_FEW_ROWS = 64
# In float8, a block's sum needs registers beside the tile's, and is inexact if it has more terms.
_FLOAT8_COLUMNS, _FLOAT8_INNER = 128, 128
# The stages that Hopper's narrower float8 tiles leave room for, in a kernel without a gate
_FLOAT8_MORE_STAGES = 2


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
        low: The view of an adapter's low-rank values, if there is one.
        factor: That of the factor that they meet.
        gathered: Which operand is gathered: "left", "right" or neither.
        expert_rows: In a sum over each expert's rows, the padded rows of one expert's result.
        is_float8: Whether the operands are float8. Both then have the summed axis last.
    """

    left: Any = None
    right: Any = None
    output: Any = None
    halves: Any = None
    low: Any = None
    factor: Any = None
    activation: str = ""
    gathered: str = "left"
    expert_rows: int = 0
    is_float8: bool = False

    @property
    def group_rows(self) -> int:
        """The tiles in use must come first. An expert's matrix stays in the cache anyway."""
        return 1

    @property
    def is_flattened(self) -> bool:
        return self.is_persistent and not (self.gathered or self.low or self.expert_rows)

    @property
    def is_paired(self) -> bool:
        return bool(self.activation) and not self.is_transposed

    def view(
        self, shape: tuple[int, ...], block: tuple[int, ...], is_by_pointer: bool = False
    ) -> View:
        parts, rows, columns = (1, *shape)[-3:]
        # A descriptor's rows must start on multiples of 16 bytes.
        is_descriptor = self.has_descriptors and columns % 8 == 0 and not is_by_pointer
        return View(parts, rows, columns, block[0], block[1], True, is_descriptor)

    def operand(
        self, shape: tuple[int, ...], block: tuple[int, ...], is_by_pointer: bool = False
    ) -> View:
        return self.view(shape, block, is_by_pointer or (self.is_float8 and shape[-1] % 16 > 0))


def tile_height(gpu: Gpu, dtype: Any, choices: int, experts: int) -> int:
    """Returns the rows of a route's tile: the card's own, unless an even group is smaller."""
    most = 32 if gpu.interpreted else tiles.tile_for(gpu, dtype, (4096, 4096, 4096)).rows
    return min(most, max(16, triton.next_power_of_2(3 * choices // experts // 2)))


def _narrowed(block: int, columns: int) -> int:
    """An adapter's ranks fill only a narrow tile."""
    return min(block, max(16, triton.next_power_of_2(columns)))


@dataclasses.dataclass(frozen=True)
class Products:
    """As `xla.Products`. With `scales`, the operands are float8 and have the summed axis last."""

    gpu: Gpu
    route: Route
    scales: Scales | None = None

    def by_expert(
        self,
        left: jax.Array,
        weights: Weights,
        term: Term = None,
        *,
        gathers: bool,
        is_transposed: bool = False,
    ) -> jax.Array:
        if self._reads_four_bits(weights) and not is_transposed:
            return self._from_four_bits(left, weights, term, gathers)
        tiling = self._rows_tiling(left, weights, term, is_transposed, gathered="left" * gathers)
        operands = left, weights, term
        return self._launch_rows(kernel._experts_product_kernel, tiling, operands, {}, {})[
            "output"
        ][0]

    def up(
        self,
        activation: Activation,
        x: jax.Array,
        gate_up: Weights,
        bias: jax.Array | None,
        scales: jax.Array,
        term: Term,
        *,
        keeps: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        if self._reads_four_bits(gate_up):
            wide = self._from_four_bits(x, gate_up, term, True).astype(jnp.float32)
            wide += 0 if bias is None else bias[self.route.experts].repeat(self.route.height, 0)
            after = gated(activation, *jnp.split(wide, 2, 1)) * scales[:, None]
            return after.astype(x.dtype), wide.astype(x.dtype) if keeps else None
        tiling = self._rows_tiling(x, gate_up, term, False, activation=activation)
        inputs = {"bias_ptr": bias, "scales_ptr": scales}
        before = jax.ShapeDtypeStruct(tiling.halves.shape, self._dtype(x)) if keeps else None
        results = self._launch_rows(
            kernel._experts_up_kernel, tiling, (x, gate_up, term), inputs, {"before": before}
        )
        return results["output"][0], jax.lax.collapse(results["before"], 1) if keeps else None

    def through_gate(
        self,
        activation: Activation,
        cotangent: jax.Array,
        down: Weights,
        before: jax.Array,
        scales: jax.Array,
        term: Term,
        *,
        remakes: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        tiling = self._rows_tiling(cotangent, down, term, True, activation=activation)
        outputs: dict[str, Any] = {"before": before.reshape(tiling.halves.shape)}
        outputs["d_scales_ptr"] = floats(tiling.rows, tiling.column_tiles)
        results = self._launch_rows(
            *(kernel._experts_gate_gradient_kernel, tiling, (cotangent, down, term)),
            {"scales_ptr": scales},
            outputs | ({} if remakes else {"output": None}),
        )
        after = results["output"][0] if remakes else None
        return results["before"].reshape(before.shape), results["d_scales_ptr"].sum(1), after

    def outer(self, left: jax.Array, right: jax.Array, *, gathered: str | None) -> jax.Array:
        route, order = self.route, 1 if self.scales is None else -1
        shape = len(route.bounds), left.shape[::order][1], right.shape[::order][1]
        tiling = self._tiling(left, (shape[1], len(route.choices), shape[2]))
        rows, columns = tiling.block_rows, _narrowed(tiling.block_columns, shape[2])
        inner, padded = min(tiling.block_inner, route.height), tiling.row_tiles * rows
        tiling = dataclasses.replace(
            tiling,
            rows=shape[0] * padded,
            block_columns=columns,
            block_inner=inner,
            # The tokens are themselves loaded, which takes half of the stages.
            num_stages=2 * tiling.num_stages - 1 if gathered else tiling.num_stages,
            left=tiling.operand(left.shape, (inner, rows)[::order], gathered == "left"),
            right=tiling.operand(right.shape, (inner, columns)[::order], gathered == "right"),
            output=tiling.view(shape, (rows, columns)),
            gathered=gathered or "",
            expert_rows=padded,
        )
        views = {"left": tiling.left, "right": tiling.right, "output": tiling.output}
        inputs = {
            "left": left[None],
            "right": right[None],
            "tokens_ptr": route.tokens if gathered else None,
        }
        # Programs take the tiles in turn, and get like shares if the busiest experts come first.
        starts, ends = route.bounds.T
        ids = jnp.arange(len(starts), dtype=starts.dtype)
        _, *queue = jax.lax.sort((starts - ends, starts, ends, ids))
        return self._launch(kernel._experts_outer_kernel, tiling, views)(
            inputs | {"queue_ptr": jnp.stack(queue, axis=1)} | self._scale_inputs(),
            {"output": jax.ShapeDtypeStruct(shape, self._dtype(left))},
        )["output"]

    def _dtype(self, left: jax.Array) -> Any:
        """Returns that of the results."""
        return left.dtype if self.scales is None else self.scales.dtype

    def _scale_inputs(self) -> dict[str, Any]:
        rows, columns, _ = self.scales or (None, None, None)
        return {"row_scales_ptr": rows, "column_scales_ptr": columns}

    def _tiling(self, left: jax.Array, shape: tuple[int, int, int], **options: Any) -> ExpertTiling:
        tiling = ExpertTiling.of(self.gpu, self._dtype(left), shape, **options)
        if self.scales is None:
            return tiling
        inner = min(2 * tiling.block_inner, _FLOAT8_INNER)  # As many bytes as in 16 bits
        tiling = dataclasses.replace(tiling, block_inner=inner, is_float8=True)
        if tiling.activation or tiling.block_columns <= _FLOAT8_COLUMNS:
            return tiling
        stages = tiling.num_stages + _FLOAT8_MORE_STAGES
        return dataclasses.replace(tiling, block_columns=_FLOAT8_COLUMNS, num_stages=stages)

    def _reads_four_bits(self, weights: Weights) -> bool:
        """With more rows, unpacking the whole stack first is faster."""
        return isinstance(weights, NF4) and self.route.height < _FEW_ROWS

    def _from_four_bits(self, left: jax.Array, weights: Any, term: Term, gathers: bool) -> Any:
        route, arrays = self.route, SideBySide(weights)
        experts = jnp.where(jnp.arange(len(route.experts)) < route.used, route.experts, -1)
        left = take(left, route.tokens) if gathers else left
        product = kernel_few_rows.project(self.gpu, Parts.of_one(arrays), left, arrays, experts)
        return product if term is None else product + self.by_expert(*term, gathers=False)

    def _rows_tiling(
        self, left: jax.Array, weights: Weights, term: Term, is_transposed: bool, **constants: Any
    ) -> ExpertTiling:
        rows, height, dtype = len(self.route.choices), self.route.height, self._dtype(left)
        order = -1 if is_transposed or self.scales is not None else 1
        inner, columns = weights.shape[1:][::order]
        has_gate = "activation" in constants
        columns //= 2 if has_gate and not is_transposed else 1
        tiling = self._tiling(
            left, (rows, inner, columns), is_transposed=is_transposed, **constants
        )
        # A gate's epilogue holds two tiles.
        tile: dict[str, Any] = {"block_columns": tiling.block_columns // (1 + has_gate)}
        has_tensor_cores = dtype != jnp.float32 and self.gpu.capability >= 80
        if height < _FEW_ROWS and has_tensor_cores and not self.gpu.interpreted:
            tile = {"block_columns": 64 // (1 + has_gate), "block_inner": 128, "num_warps": 4}
            tile |= {"num_stages": 4, "is_persistent": False, "has_descriptors": False}
        elif columns % 8:  # An up projection's blocks must start on multiples of 16 bytes too.
            tile["has_descriptors"] = False
        if not has_gate:
            tile["block_columns"] = _narrowed(tile["block_columns"], columns)
        tiling = dataclasses.replace(tiling, block_rows=height, **tile)
        if term is not None:
            low = tiling.view(term[0].shape, (height, RANK_STEP), True)
            factor = tiling.view(term[1].shape, (RANK_STEP, tiling.block_columns), True)
            tiling = dataclasses.replace(tiling, low=low, factor=factor)
        block = tiling.block_inner, tiling.block_columns
        width = tiling.block_columns // (2 if has_gate and is_transposed else 1)
        # The gate's gradient has narrow tiles, and gains more from stages than from descriptors.
        is_deep = tiling.is_persistent and has_gate and is_transposed
        if is_deep:
            tiling = dataclasses.replace(
                tiling, num_stages=tiling.num_stages + 3 * (dtype != jnp.float32)
            )
        output = tiling.view((rows, columns), (height, width), is_deep)
        # In float8, a gate and its up projection are matrices of their own.
        is_split = tiling.is_float8 and tiling.is_paired
        stack = (2 * weights.shape[0], columns, inner) if is_split else weights.shape
        return dataclasses.replace(
            tiling,
            left=tiling.operand(left.shape, (height, tiling.block_inner), bool(tiling.gathered)),
            right=tiling.operand(stack, block[::order]),
            output=output,
            halves=output._replace(parts=2, is_stack=False),
        )

    def _launch_rows(
        self,
        function: Any,
        tiling: ExpertTiling,
        operands: tuple[jax.Array, Weights, Term],
        inputs: dict[str, Any],
        outputs: dict[str, Any],
    ) -> dict[str, jax.Array]:
        route, (left, weights, term) = self.route, operands
        outputs = {"output": jax.ShapeDtypeStruct(tiling.output.shape, self._dtype(left))} | outputs
        views = {"output": tiling.output, "before": tiling.halves}
        views = {name: each for name, each in views.items() if outputs.get(name) is not None}
        launch = self._launch(
            function, tiling, views | {"left": tiling.left, "weights": tiling.right}
        )
        left, weights = nf4.operands(left, weights)
        shared: dict[str, Any] = {
            "left": left[None],
            "weights": weights.reshape(tiling.right.shape),
            "experts_ptr": route.experts,
        }
        shared |= {"tokens_ptr": route.tokens if tiling.gathered else None, "used_ptr": route.used}
        shared |= zip(("low_ptr", "factor_ptr"), term or (None, None), strict=True)
        return launch(shared | self._scale_inputs() | inputs, outputs)

    def _launch(self, function: Any, tiling: ExpertTiling, views: dict[str, View]) -> Launch:
        blocks = {name: each.block for name, each in views.items() if each.is_descriptor}
        options = blocks, tiling.num_warps, tiling.num_stages
        return Launch(function, self.gpu, tiling.programs, {"TILING": tiling}, *options)
