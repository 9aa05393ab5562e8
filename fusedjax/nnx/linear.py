"""A projection in Flax NNX with a fused adapter, 4-bit weights or float8 products."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import axes as named
from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.ops.gated.api import Gated, Pair
from fusedjax.ops.linear import float8
from fusedjax.ops.linear.api import checked_rate, gated_lora_matmul, lora_matmul
from fusedjax.ops.linear.nf4 import NF4, cast, quantize_nf4


class Codes(nnx.Variable):
    """Packed 4-bit weights. They are no `nnx.Param`, so that no optimizer gives them a state."""


class FourBit(nnx.Module):
    """Stands in for the `nnx.Param` of some weights, and gives their `NF4` for `[...]`.

    The scales stay a parameter, so that asking for every parameter's gradient is an error.

    Attributes:
        dtype: What the weights would otherwise be held in.
    """

    def __init__(self, weights: NF4, dtype: DTypeLike) -> None:
        self.codes, self.scales = Codes(weights.codes), nnx.Param(weights.scales)
        self.dtype = jnp.dtype(dtype)

    def __getitem__(self, _: Any) -> NF4:
        return NF4(self.codes.get_value(), self.scales.get_value())

    @property
    def shape(self) -> tuple[int, ...]:
        return self[...].shape


class Adapter(nnx.Module):
    """Holds LoRA's two factors, in float32. It starts at 0, and is drawn as PEFT draws it.

    Args:
        shape: That of the weights, `[..., in_features, out_features]`.
        rank: The size between the factors.
        alpha: The product is multiplied by `alpha / rank`. By default `alpha` is the rank.
        rank_stabilized: Whether to multiply it by `alpha / sqrt(rank)` instead, as rsLoRA does.
        dropout: The share of the adapter's inputs to drop. `eval()` turns that off.
        rngs: For the first factor and the dropout.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        rank: int,
        *,
        alpha: float | None = None,
        rank_stabilized: bool = False,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        rank = checks.size("rank", rank)
        checks.flag("rank_stabilized", rank_stabilized)
        checks.instance("rngs", rngs, nnx.Rngs, "`nnx.Rngs(seed)`")
        self.alpha = checks.static_number("alpha", rank if alpha is None else alpha)
        self.rank_stabilized, self.dropout = rank_stabilized, checked_rate(dropout)
        self.deterministic = False
        *stack, inputs, outputs = shape
        first = jax.random.uniform(rngs.params(), (*stack, inputs, rank), jnp.float32, -1, 1)
        self.lora_a = nnx.LoRAParam(first / math.sqrt(max(inputs, 1)))
        self.lora_b = nnx.LoRAParam(jnp.zeros((*stack, rank, outputs), jnp.float32))
        self.rngs = nnx.data(rngs["dropout"].fork() if self.dropout else None)

    @property
    def rank(self) -> int:
        return self.lora_a.shape[-1]

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    @property
    def rate(self) -> float:
        """The dropout in force."""
        return 0.0 if self.deterministic else self.dropout

    def factors(self) -> tuple[jax.Array, jax.Array]:
        """Returns the two factors, with the scale in the second."""
        second = self.lora_b[...]
        return self.lora_a[...], second.astype(wide_dtype(second.dtype)) * self.scale

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` turn the dropout on and off."""
        if deterministic is not None:
            self.deterministic = deterministic


class AdaptedLinear(nnx.Module):
    """An `nnx.Linear` whose adapter runs inside its matmul, and whose weights may be in 4 bits.

    It shares the layer's parameters, under their own names.

    Args:
        linear: The `nnx.Linear` to replace.
        lora: An `Adapter` for the shape of its weights.
        quantize: `"nf4"` to round the weights to 4 bits, which cannot be trained.
        matmul_dtype: `jnp.float8_e4m3fn` to multiply by the weights in float8.
        axes: How the tokens are split over a mesh, if the arrays' types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> lora = Adapter((64, 8), rank=4, rngs=rngs)
        >>> layer = AdaptedLinear(nnx.Linear(64, 8, rngs=rngs), lora=lora, quantize="nf4")
        >>> layer(jnp.ones((3, 64))).shape
        (3, 8)
    """

    def __init__(
        self,
        linear: nnx.Linear,
        *,
        lora: Adapter | None = None,
        quantize: str | None = None,
        matmul_dtype: DTypeLike | None = None,
        axes: Axes | None = None,
        implementation: Implementation = None,
    ) -> None:
        if not is_plain(linear):
            raise TypeError(
                "`linear` must be an `nnx.Linear` itself, with its default `dot_general` and "
                f"`precision`. Received {type(linear).__name__}. Wrap others in `nnx.LoRA`. "
                "For float8, pass `matmul_dtype` instead of a `dot_general`."
            )
        checks.one_of("quantize", quantize, (None, "nf4"))
        check_name(implementation)
        if lora is not None:
            checks.instance("lora", lora, Adapter, "`Adapter(linear.kernel.shape, rank, ...)`")
        kernel: Any = linear.kernel
        self.kernel = FourBit(quantize_nf4(kernel[...]), kernel.dtype) if quantize else kernel
        self.bias, self.lora = nnx.data(linear.bias), nnx.data(lora)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.dtype, self.preferred_element_type = linear.dtype, linear.preferred_element_type
        self.matmul_dtype = float8.checked_dtype(matmul_dtype)
        self.axes, self.implementation = named.check(axes), implementation

    def __call__(self, x: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """Maps `[..., in_features]` to `[..., out_features]`."""
        (y,) = _project_together(checks.feature_array("x", x), [self])
        return y if out_sharding is None else jax.reshard(y, out_sharding)


def is_plain(layer: Any) -> bool:
    """Returns whether `layer` is an `nnx.Linear` that computes nothing but its product."""
    if type(layer) is not nnx.Linear:
        return False
    return layer.dot_general is jax.lax.dot_general and layer.precision is None


def project(x: jax.Array, *layers: Any) -> list[jax.Array]:
    """Returns each layer's output. Adapters that can share a pass over `x` do.

    A layer with a way of its own to share that pass has a method `call_with(x, layers)`.
    """
    if callable(together := getattr(layers[0], "call_with", None)):
        return together(x, layers)
    groups: dict[Any, list[int]] = {}
    for index, layer in enumerate(layers):
        key = _settings(layer) if type(layer) is AdaptedLinear else index
        groups.setdefault(key, []).append(index)
    outputs: dict[int, jax.Array] = {}
    for key, members in groups.items():
        own = [layers[index] for index in members]
        found = [own[0](x)] if isinstance(key, int) else _project_together(x, own)
        outputs |= zip(members, found, strict=True)
    return [outputs[index] for index in range(len(layers))]


def project_gated(
    layer: Any, gated: Gated, halves: Pair, out_sharding: Any = None
) -> jax.Array | None:
    """Returns `layer` of the halves' gated product, or `None` if it would need that product."""
    if type(layer) is not AdaptedLinear or layer.lora is None or layer.matmul_dtype is not None:
        return None
    _, result_dtype, _, axes, implementation, rate = _settings(layer)
    if rate or result_dtype is not None or _input_dtype(halves[0], [layer]) != halves[0].dtype:
        return None
    weights = layer.kernel[...], *layer.lora.factors()
    if (y := gated_lora_matmul(gated, halves, weights, axes, implementation)) is None:
        return None
    y = _biased(layer, y)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def bare_operands(owner: Any, x: jax.Array, *layers: Any) -> tuple[jax.Array, Any, bool] | None:
    """Returns `x` as the layers cast it, their weights, and whether they multiply in float8.

    It is `None` unless they all multiply alike, and do nothing else.
    """

    def kind(layer: Any) -> tuple[Any, ...] | None:
        is_float8 = type(layer) is AdaptedLinear and layer.matmul_dtype is not None
        if is_float8:
            shares = (layer.axes, layer.implementation) == (owner.axes, owner.implementation)
            is_bare = shares and layer.lora is None
        else:
            is_bare = is_plain(layer) and layer.promote_dtype is dtypes.promote_dtype
        if not (is_bare and isinstance(layer.kernel, nnx.Param)):
            return None
        adds_nothing = layer.bias is None and layer.preferred_element_type is None
        return (is_float8, layer.dtype, layer.kernel.dtype) if adds_nothing else None

    first, *others = map(kind, layers)
    if first is None or any(each != first for each in others):
        return None
    weights = tuple(each.kernel[...] for each in layers)
    return x.astype(_input_dtype(x, layers)), weights, first[0]


def _settings(layer: AdaptedLinear) -> tuple[Any, ...]:
    types = layer.dtype, layer.preferred_element_type, layer.matmul_dtype
    return *types, layer.axes, layer.implementation, 0.0 if layer.lora is None else layer.lora.rate


def _project_together(x: jax.Array, layers: list[AdaptedLinear]) -> list[jax.Array]:
    _, result_dtype, matmul_dtype, axes, implementation, rate = _settings(layers[0])
    x = x.astype(_input_dtype(x, layers))
    kernels = [each.kernel[...] for each in layers]
    if result_dtype is not None:  # As in `nnx.Linear`, only the result is spared the rounding.
        x, kernels = x.astype(result_dtype), [cast(each, x.dtype) for each in kernels]
    factors = [(None, None) if each.lora is None else each.lora.factors() for each in layers]
    stream: Any = layers[0].lora and layers[0].lora.rngs
    outputs = lora_matmul(
        x,
        kernels,
        *zip(*factors, strict=True),
        dropout=rate,
        key=stream() if rate else None,
        matmul_dtype=matmul_dtype,
        axes=axes,
        implementation=implementation,
    )
    return [*map(_biased, layers, outputs)]


def _input_dtype(x: jax.Array, layers: Sequence[AdaptedLinear | nnx.Linear]) -> DTypeLike:
    return layers[0].dtype or jnp.result_type(x, *(each.kernel.dtype for each in layers))


def _biased(layer: AdaptedLinear, y: jax.Array) -> jax.Array:
    if layer.bias is None:
        return y
    return y + jax.lax.broadcast_to_rank(layer.bias[...].astype(y.dtype), y.ndim)
