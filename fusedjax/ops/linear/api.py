"""Projections with LoRA adapters, and from 4-bit weights."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks, tokens
from fusedjax._base.axes import Axes, among, flat
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.implementation import Choice, Implementation, Objection, choose, would_gather
from fusedjax.ops.gated.api import Gated, Pair
from fusedjax.ops.linear import float8, gated_passes, nf4, passes
from fusedjax.ops.linear.few_rows import RANK_STEP
from fusedjax.ops.linear.nf4 import NF4
from fusedjax.parallel._activations import ActivationSplit, Roles
from fusedjax.parallel._placement import Placement, typed_dims


def nf4_matmul(
    x: ArrayLike, kernel: NF4, *, axes: Axes | None = None, implementation: Implementation = None
) -> jax.Array:
    """Returns `x @ kernel.dequantize()`, and keeps only the 4 bits for the backward pass.

    Args:
        x: `[..., in_features]`.
        kernel: From `quantize_nf4`, `[in_features, out_features]`. It gets no gradient.
        axes: How the tokens are split over a mesh, if the arrays' types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the fastest that can run.

    Returns:
        `[..., out_features]`, in the dtype of `x`.

    Examples:
        >>> nf4_matmul(jnp.ones((1, 64)), nf4.quantize_nf4(jnp.full((64, 2), 0.5))).tolist()
        [[32.0, 32.0]]
    """
    checks.instance("kernel", kernel, NF4, "quantize_nf4(kernel)")
    return lora_matmul(x, kernel, None, None, axes=axes, implementation=implementation)


@overload
def lora_matmul(
    x: ArrayLike, kernel: ArrayLike | NF4, lora_a: Any, lora_b: Any, **options: Any
) -> jax.Array: ...


@overload
def lora_matmul(
    x: ArrayLike, kernel: list[Any] | tuple[Any, ...], lora_a: Any, lora_b: Any, **options: Any
) -> list[jax.Array]: ...


def lora_matmul(  # type: ignore[misc]
    x: ArrayLike,
    kernel: Any,
    lora_a: Any,
    lora_b: Any,
    *,
    scale: Any = 1.0,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    matmul_dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> Any:
    """Returns `x @ kernel + scale * dropout(x) @ lora_a @ lora_b`.

    For projections that share `x`, pass lists of weights and factors, and perhaps of scales. The
    result is then a list, and their adapters read `x` once, through one dropout mask.

    Args:
        x: `[..., in_features]`.
        kernel: The weights, `[in_features, out_features]`, as an array or an `NF4`.
        lora_a: `[in_features, rank]`, or `None` for a projection with no adapter.
        lora_b: `[rank, out_features]`, or likewise `None`.
        scale: Usually `alpha / rank`.
        dropout: The share of the adapters' inputs to drop.
        key: The random key for that.
        matmul_dtype: `jnp.float8_e4m3fn` to multiply by the weights as `float8_dot_general` does.
            The adapters' products stay in the dtype of `x`.
        axes: How the tokens are split over a mesh, if the arrays' types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the fastest that can run.

    Returns:
        `[..., out_features]`, in the dtype of `x`.

    Examples:
        >>> x, kernel = jnp.ones((1, 2)), jnp.eye(2)
        >>> lora_matmul(x, kernel, jnp.ones((2, 1)), jnp.array([[0.0, 1.0]]), scale=2.0).tolist()
        [[1.0, 5.0]]
    """
    x, is_list = checks.feature_array("x", x), isinstance(kernel, list | tuple)
    given = _lists(kernel, lora_a, lora_b, scale) if is_list else [(kernel, lora_a, lora_b, scale)]
    kernels, firsts, seconds = zip(*(_checked(x, *each) for each in given), strict=True)
    if any(each.dtype == jnp.float64 for each in jax.tree.leaves((kernels, firsts, seconds))):
        x = x.astype(jnp.float64)
    is_float8 = float8.checked_dtype(matmul_dtype) is not None
    call = ProjectionCall(axes, implementation, x, (kernels, firsts, seconds))
    present = [each for each in firsts if each is not None]
    dropped = _dropped(x, checked_rate(dropout), key) if present else None

    def local(rows: Any, weights: Any) -> list[jax.Array]:
        kernels, firsts, seconds = weights
        if not rows[0].size or not all(each.shape[1] for each in kernels):
            return [jnp.matmul(*nf4.operands(rows[0], each)) for each in kernels]
        lora_a = jnp.concatenate(firsts, axis=1) if firsts else None
        arrays = passes.Arrays(rows[0], rows[1], kernels, lora_a, seconds)
        return (_in_float8 if is_float8 else passes.apply)(call.choice, arrays)

    outputs = call.run(local, (x, dropped), (kernels, present, seconds))
    return outputs if is_list else outputs[0]


def gated_lora_matmul(
    gated: Gated,
    halves: Pair,
    weights: tuple[Any, jax.Array, jax.Array],
    axes: Axes | None,
    implementation: Implementation,
) -> jax.Array | None:
    """Returns `lora_matmul` of a gated product that is not kept, or `None` if no kernel can."""
    gate, up = halves
    kernel, *factors = weights = _checked(gate, *weights, 1.0)
    is_wide = any(each.dtype == jnp.float64 for each in jax.tree.leaves(weights))
    is_empty = not gate.size * kernel.shape[1]
    if is_wide or is_empty or gate.dtype != up.dtype or len(factors[1]) > passes.MOST_RANK:
        return None
    call = ProjectionCall(axes, implementation, gate, weights)
    if call.choice.gpu is None:
        return None

    def local(halves: Any, weights: Any) -> list[jax.Array]:
        return [gated_passes.apply(call.choice, gated, gated_passes.Arrays(*halves, *weights))]

    return call.run(local, halves, weights)[0]


def checked_rate(dropout: Any) -> float:
    if not 0 <= (rate := checks.static_number("dropout", dropout)) < 1:
        raise ValueError(f"`dropout` must be at least 0 and below 1. Received {dropout}. Try 0.05.")
    return rate


class ProjectionCall:
    """Which implementation a projection takes, and how its tokens lie on a mesh.

    Each device takes its own tokens, and gathers the weights. Weights that `heads` splits stay
    where they are, through XLA.
    """

    def __init__(
        self,
        axes: Axes | None,
        implementation: Implementation,
        x: jax.Array,
        weights: Any,
        *own: Objection,
    ) -> None:
        split = ActivationSplit.of(axes, [x], Roles(x.ndim - 1))
        self.placement = placement = Placement.of(axes, [x, weights])
        self.dims = (*split.dims[:-1], ())
        self.typed = [typed_dims(each) for each in jax.tree.leaves((x, weights))]
        others = placement.role("heads") + flat(self.typed[0][-1:])
        others += tuple(name for each in self.typed[1:] for name in flat(each))
        self.is_split = placement.devices(tuple(set(others) - set(flat(self.dims)))) > 1
        self.needs_compiler = self.is_split or placement.is_blind
        objections = [*[would_gather()] * self.needs_compiler, *own]
        if placement.out_of_reach(self.dims, *self.typed):
            reason = "the `shard_map` around the call leaves out axes that split its arrays"
            objections.append(Objection(reason, NotImplementedError))
        self.choice = choose(implementation, x.dtype, *objections)

    def run(self, function: Callable[..., list[jax.Array]], per_token: Any, weights: Any) -> Any:
        """Returns `function(per_token, weights)`, which a kernel runs on `[tokens, features]`."""
        placement, dims = self.placement, self.dims

        def local(per_token: Any, weights: Any) -> list[jax.Array]:
            if self.choice.gpu is None:  # XLA would have to move the tokens to flatten them.
                return function(per_token, weights)
            shape = jax.tree.leaves(per_token)[0].shape[:-1]
            rows = jax.tree.map(lambda each: tokens.as_rows(each, len(shape)), per_token)
            return [each.reshape(*shape, each.shape[-1]) for each in function(rows, weights)]

        if not placement.opens(dims, *self.typed):
            return local(per_token, weights)
        if self.choice.gpu is None and self.needs_compiler:
            outputs = placement.through_compiler(local, dims, self._in_place(per_token), weights)
            return self._in_place(outputs)
        return placement.map(local, [per_token, weights], [dims, ()], placement.spec(dims))

    def _in_place(self, per_token: Any) -> Any:
        """Keeps XLA from moving the tokens to split weights, and not the weights to the tokens."""
        mesh = self.placement.mesh
        if not among(flat(self.dims), mesh.auto_axes):
            return per_token
        spec = jax.P(*self.placement.spec(self.dims[:-1], mesh.auto_axes), jax.P.UNCONSTRAINED)
        return jax.lax.with_sharding_constraint(per_token, jax.NamedSharding(mesh, spec))


def _in_float8(choice: Choice, arrays: passes.Arrays) -> list[jax.Array]:
    x, _, kernels, lora_a, lora_b = arrays
    outputs = [float8.apply(choice, x, each) for each in kernels]
    lows = arrays.split(None if lora_a is None else arrays.adapters_input @ lora_a.astype(x.dtype))
    return [
        y if second is None else y + low @ second.astype(x.dtype)
        for y, low, second in zip(outputs, lows, lora_b, strict=True)
    ]


def _lists(kernels: Sequence[Any], lora_a: Any, lora_b: Any, scale: Any) -> list[tuple[Any, ...]]:
    scales = scale if isinstance(scale, list | tuple) else [scale] * len(kernels)
    lists = kernels, lora_a, lora_b, scales
    if not kernels or not all(
        isinstance(x, list | tuple) and len(x) == len(kernels) for x in lists
    ):
        sizes = [len(x) if isinstance(x, list | tuple) else type(x).__name__ for x in lists]
        raise ValueError(
            "With a list of weights, which must not be empty, `lora_a`, `lora_b` and any list of "
            f"scales must be as long. Received {sizes}. Put `None` for a missing adapter."
        )
    return [*zip(*lists, strict=True)]


def _checked(x: jax.Array, kernel: Any, lora_a: Any, lora_b: Any, scale: Any) -> tuple[Any, ...]:
    kernel = nf4.checked("kernel", kernel)
    if len(kernel.shape) != 2 or kernel.shape[0] != x.shape[-1]:
        raise ValueError(
            "`kernel` must be [in_features, out_features], with `in_features` the last axis of "
            f"`x`. Received kernel {kernel.shape} and x {x.shape}. PyTorch's weights need `.T`."
        )
    return kernel, *checked_factors(kernel.shape, lora_a, lora_b, scale)


def checked_factors(shape: tuple[int, ...], lora_a: Any, lora_b: Any, scale: Any) -> Any:
    """Returns the factors for weights of this shape, scaled, and with their rank padded."""
    if lora_a is None and lora_b is None:
        return None, None
    first, second = checks.float_array("lora_a", lora_a), checks.float_array("lora_b", lora_b)
    rank = first.shape[-1] if first.ndim else 0
    if not rank or (first.shape, second.shape) != (
        (*shape[:-1], rank),
        (*shape[:-2], rank, shape[-1]),
    ):
        raise ValueError(
            f"For weights of shape {shape}, `lora_a` must be [..., in_features, rank] and `lora_b` "
            f"[..., rank, out_features], with a rank of 1 or more. Received {first.shape} and "
            f"{second.shape}. PEFT's factors need `.T`."
        )
    second = second.astype(wide_dtype(second.dtype)) * checks.scalar("scale", scale)
    stack, spare = [(0, 0)] * (len(shape) - 2), (0, -rank % RANK_STEP)
    return jnp.pad(first, [*stack, (0, 0), spare]), jnp.pad(second, [*stack, spare, (0, 0)])


def _dropped(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array | None:
    if not rate:
        return None
    if key is None:
        raise ValueError(
            f"`dropout` needs a `key`. Received dropout={rate} and none. Pass a new "
            "`jax.random.key` at each step, or leave `dropout` out."
        )
    sharding = jax.typeof(x).sharding
    split = sharding if sharding.mesh.explicit_axes else None
    is_kept = jax.random.bernoulli(key, 1 - rate, x.shape, out_sharding=split)
    return jnp.where(is_kept, x.astype(wide_dtype(x.dtype)) / (1 - rate), 0).astype(x.dtype)
