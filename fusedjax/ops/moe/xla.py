"""The experts' products in plain JAX, one tile at a time, so that only chosen experts cost time."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fusedjax._base import rows, varying
from fusedjax._base.dtypes import wide_dtype
from fusedjax.ops.gated.xla import gelu
from fusedjax.ops.linear.nf4 import NF4, Weights
from fusedjax.ops.moe.route import Route

Activation = Literal["silu", "gelu", "gpt_oss"]
ACTIVATIONS = "silu", "gelu", "gpt_oss"
GPT_OSS_LIMIT, GPT_OSS_SLOPE = 7.0, 1.702
# What an adapter adds to a product: `[rows, rank]` times each expert's `[rank, columns]`
Term = tuple[jax.Array, jax.Array] | None


def tile_height(choices: int, experts: int) -> int:
    """Returns about half of an even group, so that padding adds about a quarter."""
    return min(512, max(8, 1 << (choices // experts // 4).bit_length()))


def gated(activation: Activation, gate: jax.Array, up: jax.Array) -> jax.Array:
    if activation != "gpt_oss":
        return (jax.nn.silu if activation == "silu" else gelu)(gate) * up
    # At the limit itself the gradient passes, as in PyTorch. `jnp.clip` would halve it.
    gate = jnp.where(gate > GPT_OSS_LIMIT, GPT_OSS_LIMIT, gate)
    up = jnp.where(jnp.abs(up) > GPT_OSS_LIMIT, jnp.sign(up) * GPT_OSS_LIMIT, up)
    return gate * jax.nn.sigmoid(GPT_OSS_SLOPE * gate) * (up + 1)


@dataclasses.dataclass(frozen=True)
class Products:
    """A route's matmuls. An operand that is gathered has a row a token, and any other a row a row.

    The kernels' class of this name has the same methods.
    """

    route: Route

    def by_expert(
        self,
        left: jax.Array,
        weights: Weights,
        term: Term = None,
        *,
        gathers: bool,
        is_transposed: bool = False,
    ) -> jax.Array:
        """Multiplies each row by its expert's matrix."""
        return self._by_expert(left, weights, term, gathers, is_transposed, lambda each, *_: each)

    def outer(self, left: jax.Array, right: jax.Array, *, gathered: str | None) -> jax.Array:
        """Returns `left.T @ right` over each expert's rows. One of the two is 0 on padding."""
        route, wide = self.route, wide_dtype(left.dtype)
        shape = len(route.bounds), left.shape[1], right.shape[1]

        def add_tile(tile: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
            (total, stack), expert = carry, route.experts[tile]
            first = self._tile(left, tile, gathered == "left")
            second = self._tile(right, tile, gathered == "right")
            total = jnp.where(route.bounds[expert, 0] == tile * route.height, 0, total)
            total += jnp.matmul(first.T, second, preferred_element_type=wide)
            rounded = _as_bits(total.astype(left.dtype))
            return total, jax.lax.dynamic_update_index_in_dim(stack, rounded, expert, 0)

        start = jnp.zeros(shape[1:], wide), _as_bits(jnp.zeros(shape, left.dtype))
        return _from_bits(self._loop(add_tile, start)[1])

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
        """Returns the rows' activations times their `scales`, and any pre-activations to keep."""

        def finish(before: jax.Array, tile: jax.Array, expert: jax.Array) -> Any:
            before += 0 if bias is None else bias[expert][None]
            after = gated(activation, *jnp.split(before, 2, 1)) * self._tile(scales, tile)[:, None]
            return after, before if keeps else None

        return self._by_expert(x, gate_up, term, True, False, finish)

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
        """Returns the gradients of the pre-activations and the scales, and any activations."""

        def finish(d_after: jax.Array, tile: jax.Array, _: jax.Array) -> Any:
            def after(before: jax.Array, scales: jax.Array) -> jax.Array:
                return gated(activation, *jnp.split(before, 2, 1)) * scales[:, None]

            own = self._tile(before, tile).astype(d_after.dtype), self._tile(scales, tile)
            again, pull_back = jax.vjp(after, *own)
            return *pull_back(d_after), again if remakes else None

        return self._by_expert(cotangent, down, term, True, True, finish)

    def _by_expert(
        self, left: Any, weights: Any, term: Term, gathers: bool, is_transposed: bool, finish: Any
    ) -> Any:
        """Stores what `finish` makes of each wide tile. Its matrices are rounded."""
        route, axes = self.route, (((1,), (int(is_transposed),)), ((), ()))
        weights = weights if isinstance(weights, NF4) else _as_bits(weights)
        term = jax.tree.map(_as_bits, term)

        def of_tile(tile: Any) -> Any:
            expert, wide = route.experts[tile], wide_dtype(left.dtype)
            own = jax.tree.map(lambda each: each[expert], weights)
            matrix = own.dequantize(left.dtype) if isinstance(own, NF4) else _from_bits(own)
            product = jax.lax.dot_general(self._tile(left, tile, gathers), matrix, axes, None, wide)
            if term is not None:
                low, factor = map(_from_bits, (self._tile(term[0], tile), term[1][expert]))
                product += jnp.matmul(low, factor, preferred_element_type=wide)
            results = finish(product, tile, expert)
            return jax.tree.map(lambda x: x.astype(left.dtype) if x.ndim > 1 else x, results)

        def store(tile: jax.Array, stored: Any) -> Any:
            def put(whole: jax.Array, part: jax.Array) -> jax.Array:
                return jax.lax.dynamic_update_slice_in_dim(whole, part, tile * route.height, 0)

            return jax.tree.map(put, stored, jax.tree.map(_as_bits, of_tile(tile)))

        def whole(part: Any) -> jax.Array:
            return _as_bits(jnp.zeros((len(route.choices), *part.shape[1:]), part.dtype))

        start = jax.tree.map(whole, jax.eval_shape(lambda: of_tile(0)))
        return jax.tree.map(_from_bits, self._loop(store, start))

    def _tile(self, array: jax.Array, tile: jax.Array, gathers: bool = False) -> jax.Array:
        height = self.route.height
        if gathers:
            return rows.take(
                array, self._tile(self.route.choices, tile) // self.route.slots.shape[1]
            )
        return jax.lax.dynamic_slice_in_dim(array, tile * height, height)

    def _loop(self, step: Callable[[Any, Any], Any], start: Any) -> Any:
        start = varying.along(varying.axes_of(self.route), start)
        return jax.lax.fori_loop(jnp.int32(0), self.route.used[0], step, start)


def _as_bits(array: jax.Array) -> jax.Array:
    """On a CPU, XLA would widen a whole bfloat16 array at each step, to read or write one slice."""
    return array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array


def _from_bits(array: jax.Array) -> jax.Array:
    return array.view(jnp.bfloat16) if array.dtype == jnp.uint16 else array
