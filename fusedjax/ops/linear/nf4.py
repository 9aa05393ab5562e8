"""Weights in 4-bit NormalFloat, with the values that bitsandbytes gives them."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base import checks

BLOCK, CODES_A_WORD = 64, 4
WORDS = BLOCK // CODES_A_WORD
# From the QLoRA paper: quantiles of a normal distribution, with an exact 0
LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_MIDPOINTS = ((LEVELS[1:].astype(np.float64) + LEVELS[:-1]) / 2).astype(np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NF4:
    """A matrix, or a stack of them, in 4.5 bits a weight. `quantize_nf4` makes one.

    Each run of 64 weights down a column is a block, and a weight is one of 16 levels times its
    block's scale. Both arrays can be split over a mesh as the matrix would be, between blocks.

    Attributes:
        codes: uint16, `[..., in_features / 4, out_features]`. From its lowest bits up, word `j`
            of a block holds the levels of weights `j`, `j + 16`, `j + 32` and `j + 48`.
        scales: Each block's largest magnitude, float32, `[..., in_features / 64, out_features]`.
    """

    codes: jax.Array
    scales: jax.Array

    @classmethod
    def of_levels(cls, levels: Any, scales: Any) -> Self:
        """Packs each weight's level, `[..., in_features, out_features]`, in NumPy or JAX."""
        *leading, rows, columns = levels.shape
        parts = levels.reshape(*leading, rows // BLOCK, CODES_A_WORD, WORDS, columns)
        first, *rest = (parts[..., at, :, :].astype(np.uint16) << 4 * at for at in range(4))
        return cls(sum(rest, first).reshape(*leading, rows // CODES_A_WORD, columns), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        *leading, words, columns = self.codes.shape
        return *leading, CODES_A_WORD * words, columns

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Returns the weights, rounded to `dtype` from float32."""
        return _dequantize(self, checks.float_dtype("dtype", dtype))


Weights = jax.Array | NF4


def quantize_nf4(kernel: ArrayLike) -> NF4:
    """Rounds weights to 4 bits, for `nf4_matmul`, `lora_matmul` and `mixture_of_experts`.

    Args:
        kernel: `[..., in_features, out_features]`, with `in_features` a multiple of 64.

    Examples:
        >>> weights = quantize_nf4(jnp.linspace(-2, 2, 64)[:, None])
        >>> [round(each, 2) for each in weights.dequantize()[::21, 0].tolist()]
        [-2.0, -0.57, 0.68, 2.0]
    """
    kernel = checks.float_array("kernel", kernel)
    if kernel.ndim < 2 or kernel.shape[-2] % BLOCK:
        raise ValueError(
            f"`kernel` must be [..., in_features, out_features], with `in_features` a multiple of "
            f"{BLOCK}. Received shape {kernel.shape}. Pad it with zeros, or keep it in 16 bits."
        )
    return _quantize(kernel)


def checked(name: str, value: Any) -> Weights:
    """Returns an array of floats or an `NF4`, which raises if it is differentiated."""
    if not isinstance(value, NF4):
        return checks.float_array(name, value)
    codes = checks.as_array(f"{name}.codes", value.codes)
    scales = checks.float_array(f"{name}.scales", value.scales)
    fits = scales.ndim >= 2 and codes.dtype == jnp.uint16
    if not fits or codes.shape != (*scales.shape[:-2], WORDS * scales.shape[-2], scales.shape[-1]):
        raise ValueError(
            f"`{name}` must have uint16 codes, and a scale for each {WORDS} of them. Received "
            f"{codes.dtype} codes {codes.shape} and scales {scales.shape}. Use `quantize_nf4`."
        )
    return NF4(codes, frozen(scales).astype(jnp.float32))


def cast(weights: Weights, dtype: DTypeLike) -> Weights:
    """Returns floats in `dtype`, and 4-bit weights as they are."""
    return weights if isinstance(weights, NF4) else weights.astype(dtype)


def operands(activations: jax.Array, weights: Weights) -> tuple[jax.Array, jax.Array]:
    """Returns both in the activations' dtype. 4-bit weights are unpacked only when those exist.

    XLA could otherwise unpack every layer at the start, or keep the result for the backward pass.
    Multiply the activations that are returned, since XLA may drop an unread one from the barrier.
    """
    if not isinstance(weights, NF4):
        return activations, weights.astype(activations.dtype)
    activations, packed = jax.lax.optimization_barrier((activations, weights))
    return activations, packed.dequantize(activations.dtype)


@jax.custom_jvp
def frozen(scales: jax.Array) -> jax.Array:
    return scales


@frozen.defjvp
def _refuse(*unused: Any) -> Any:
    raise TypeError(
        "4-bit weights cannot be trained. Received a gradient's request for them. Train adapters "
        "on them: `models.add_lora`, and `nnx.DiffState(0, nnx.LoRAParam)` in `nnx.grad`."
    )


@jax.jit
def _quantize(kernel: jax.Array) -> NF4:
    *leading, rows, columns = kernel.shape
    blocks = kernel.astype(jnp.float32).reshape(*leading, rows // BLOCK, BLOCK, columns)
    scales = jnp.abs(blocks).max(-2, keepdims=True)
    scaled = (blocks * _reciprocal(jnp.where(scales == 0, 1, scales))).reshape(kernel.shape)
    levels = sum((scaled > each).astype(jnp.uint8) for each in _MIDPOINTS)
    return NF4.of_levels(levels, scales[..., 0, :])


def _reciprocal(x: jax.Array) -> jax.Array:
    """Returns the float32 nearest to `1 / x`. A GPU's quotient can be two steps from it."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    mantissa = bits & 0x7FFFFF | 0x800000
    quotient = (2.0**47 / mantissa.astype(jnp.float32)).astype(jnp.int32)
    # The remainder is small, and 2**47 wraps to 0, so 32 bits give it exactly.
    quotient += (mantissa - 2 * quotient * mantissa) // (2 * mantissa)
    power = jax.lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)
    return quotient.astype(jnp.float32) * 2.0**-24 / power


@jax.jit(static_argnums=1)
def _dequantize(weights: NF4, dtype: np.dtype) -> jax.Array:
    *leading, blocks, columns = weights.scales.shape
    words = weights.codes.reshape(*leading, blocks, 1, WORDS, columns)
    shifts = np.arange(0, 16, 4, dtype=np.uint16).reshape(*[1] * len(leading), 1, -1, 1, 1)
    codes = (words >> shifts & 15).astype(jnp.int32)
    sharding = jax.typeof(codes).sharding
    split = sharding if any(sharding.spec) else None
    levels = (
        jnp.asarray(LEVELS)
        .at[codes]
        .get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=split)
    )
    return (levels * weights.scales[..., None, None, :]).astype(dtype).reshape(weights.shape)
