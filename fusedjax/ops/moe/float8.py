"""The experts' products with float8 operands, on top of either implementation's own."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.rows import take
from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.linear import float8, nf4
from fusedjax.ops.linear.float8 import Layouts, Rounded
from fusedjax.ops.moe.xla import Activation

# A float8 matmul sums at least this many terms at a time, and a weight's gradient sums rows.
LEAST_HEIGHT = 32
_FIRST_WITH_FLOAT8 = 89


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoundedStack:
    """Experts' weights that were rounded beforehand. They serve only a forward pass."""

    columns: Rounded

    @classmethod
    def of(cls, stack: jax.Array) -> Self:
        return cls(Rounded.of(stack.mT))

    @property
    def shape(self) -> tuple[int, ...]:
        experts, columns, rows = self.columns.values.shape
        return experts, rows, columns


class Scales(NamedTuple):
    """Those of a result's rows and columns, which turn sums of float8 products into `dtype`."""

    rows: jax.Array
    columns: jax.Array
    dtype: Any


@dataclasses.dataclass(frozen=True)
class Products:
    """As `xla.Products`. An operand with a row a row may also be what `rounded` returned.

    Without float8 matmuls, `plain` multiplies the rounded values in `dtype`.
    """

    gpu: Gpu | None
    plain: Any
    dtype: Any

    def rounded(self, array: jax.Array, *, gathers: bool = False, **wanted: bool) -> Layouts:
        """Returns layouts of the route's rows. Padding is never read, and so reaches no scale."""
        route = self.plain.route
        own = jnp.where(route.choices < 0, -1, jnp.arange(len(route.choices), dtype=jnp.int32))
        return float8.rounded(self.gpu, array, picks=route.tokens if gathers else own, **wanted)

    def by_expert(
        self, left: Any, weights: Any, term: Any = None, *, gathers: bool, **options: bool
    ) -> jax.Array:
        products, *operands = self._operands(left, weights, gathers, **options)
        return products.by_expert(*operands, term, gathers=gathers, **options)

    def up(self, activation: Activation, x: Any, gate_up: Any, *rest: Any, keeps: bool) -> Any:
        products, *operands = self._operands(x, gate_up, True)
        return products.up(activation, *operands, *rest, keeps=keeps)

    def through_gate(
        self, activation: Activation, cotangent: Any, down: Any, *rest: Any, remakes: bool
    ) -> Any:
        products, *operands = self._operands(cotangent, down, True, is_transposed=True)
        return products.through_gate(activation, *operands, *rest, remakes=remakes)

    def outer(self, left: Any, right: Any, *, gathered: str | None) -> jax.Array:
        """Each feature has one scale, over the rows of all the experts."""

        def by_feature(each: Any, side: str) -> Rounded:
            if not isinstance(each, Layouts):
                each = self.rounded(each, gathers=gathered == side, columns=True)
            return each.columns

        left, right = by_feature(left, "left"), by_feature(right, "right")
        if not self._multiplies_float8:
            return self.plain.outer(self._widened(left).T, self._widened(right).T, gathered=None)
        return self._scaled(left.scales, right.scales).outer(
            left.values, right.values, gathered=None
        )

    def _operands(
        self, left: Any, weights: Any, gathers: bool, is_transposed: bool = False
    ) -> tuple[Any, jax.Array, jax.Array]:
        """Returns the products that take both operands as they are rounded, and those operands."""
        if isinstance(weights, RoundedStack):
            right = weights.columns
        else:
            if isinstance(weights, nf4.NF4):
                left, weights = jax.lax.optimization_barrier((left, weights))  # As `nf4.operands`
                weights = weights.dequantize(self.dtype)
            right = float8.rounded_stack(self.gpu, weights, by_rows=is_transposed)
        if not isinstance(left, Layouts):  # Padding has scales of its own, which nothing reads.
            left = float8.rounded(self.gpu, left, rows=True)
        if not self._multiplies_float8:
            weights = self._widened(right)
            return self.plain, self._widened(left.rows), weights if is_transposed else weights.mT
        values, scales = left.rows
        scales = take(scales, self.plain.route.tokens) if gathers else scales
        return self._scaled(scales, right.scales), values, right.values

    @property
    def _multiplies_float8(self) -> bool:
        return self.gpu is not None and self.gpu.capability >= _FIRST_WITH_FLOAT8

    def _scaled(self, rows: jax.Array, columns: jax.Array) -> Any:
        return dataclasses.replace(self.plain, scales=Scales(rows, columns, self.dtype))

    def _widened(self, operand: Rounded) -> jax.Array:
        # The dtype's largest values have been rounded up, to just past its end.
        most = float(jnp.finfo(self.dtype).max)
        values = operand.values.astype(jnp.float32) * operand.scales[..., None]
        return values.clip(-most, most).astype(self.dtype)
