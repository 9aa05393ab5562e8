"""Rotary position embeddings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fusedjax._base import checks, derivatives
from fusedjax._base.axes import Axes, Dims
from fusedjax._base.dtypes import wide_dtype
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Implementation, Objection
from fusedjax.ops._layer import Layer, ShardedChoice
from fusedjax.ops.rope import xla
from fusedjax.ops.rope.rotary import Angles, Rotary
from fusedjax.parallel._activations import Roles

_DEFAULT_THETA = 10_000.0
_XLA_FUSES = Objection("XLA fuses the rotation with the slicing of the projections")


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    theta: float = _DEFAULT_THETA,
    rotary_dim: int | None = None,
    scaling: Mapping[str, Any] | None = None,
    frequencies: ArrayLike | None = None,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Turns each pair of features, `i` and `i + rotary_dim / 2`, as transformers' Llama does.

    Pair `i` turns by `position * theta ** (-2 * i / rotary_dim)` radians.

    Args:
        x: Queries or keys, `[..., length, heads, head_dim]`.
        positions: Integers or floats, `[..., length]` or `[length]`. Axes of size 1 broadcast.
            With `sections`, there is one more axis in front, with an entry for each section.
        theta: A Python number.
        rotary_dim: How many of the first features turn, by default all. The rest pass through.
        scaling: A config's `rope_scaling`, whose `rope_type` is `"linear"`, `"llama3"` or `"yarn"`.
            The last two need its `original_max_position_embeddings`.
        frequencies: Your own radians per position, `[rotary_dim / 2]`, in place of `theta` and
            `scaling`. They may be traced.
        sections: For multimodal positions, how many pairs follow each kind: a config's
            `mrope_section`. They lie in one run each, as in Qwen2-VL.
        interleave_sections: Whether the kinds take turns instead, as in Qwen3.5.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, or `"xla"`, which `None` takes: in a model it is the faster.

    Returns:
        The shape and dtype of `x`. The backward pass keeps only the positions.

    Examples:
        >>> x = jnp.array([[[1.0, 0.0]]])  # One token, with one head of one pair.
        >>> [round(each, 3) for each in rope(x, jnp.array([1])).ravel().tolist()]
        [0.54, 0.841]
    """
    x = checks.float_array("x", x)
    if x.ndim < 3:
        raise ValueError(
            f"`x` must be [..., length, heads, head_dim]. Received shape {x.shape}. For a single "
            "head, pass `x[..., None, :]`."
        )
    theta = checks.static_number("theta", theta, is_positive=True)
    if frequencies is None:
        rotary = Rotary.scaled(theta, _check_rotary_dim(rotary_dim, x), scaling)
        frequencies, amplitude = np.array(rotary.frequencies), rotary.amplitude
    else:
        if scaling is not None or theta != _DEFAULT_THETA:
            raise ValueError("`frequencies` replaces `theta` and `scaling`. Pass one or the other.")
        frequencies, amplitude = _check_frequencies(frequencies, rotary_dim, x), 1.0
    kinds = _kinds_of_pairs(sections, interleave_sections, len(frequencies))
    positions = _check_positions(positions, x, None if sections is None else len(sections))
    return _rotate(x, positions, frequencies, amplitude, kinds, axes, implementation)


def rotate(
    x: jax.Array,
    positions: jax.Array,
    rotary: Rotary,
    sections: tuple[int, ...] | None,
    axes: Axes | None,
    named: Implementation | Literal["cudnn"],
) -> jax.Array:
    """As `rope`, for a model that has checked its `[batch, length]` positions and its config.

    Multimodal positions have a last axis, with an entry for each of the interleaved `sections`.
    `named` is the attention layer's implementation, and cuDNN has no rotation of its own.
    """
    implementation = None if named == "cudnn" else named
    is_multimodal = positions.ndim != 2
    kinds = _kinds_of_pairs(sections, True, len(rotary.frequencies)) if is_multimodal else None
    positions = jnp.moveaxis(positions, 2, 0) if is_multimodal else positions[None]
    return _rotate(x, positions, rotary.frequencies, rotary.amplitude, kinds, axes, implementation)


def turns(positions: jax.Array, rotary: Rotary, dtype: np.dtype) -> jax.Array:
    """Returns the cosines and sines of `[tokens]` positions, `[tokens, 2, pairs]`, for a kernel."""
    frequencies = jnp.asarray(rotary.frequencies, wide_dtype(dtype))
    radians = Angles(positions[None], frequencies, None).radians()
    return jnp.stack([jnp.cos(radians), jnp.sin(radians)], axis=1) * rotary.amplitude


def _rotate(
    x: jax.Array,
    positions: jax.Array,
    frequencies: Any,
    amplitude: float,
    kinds: np.ndarray | None,
    axes: Axes | None,
    implementation: Implementation,
) -> jax.Array:
    roles = Roles(x.ndim - 2, heads=x.ndim - 2, whole=(x.ndim - 1,))
    choice = ShardedChoice.of(implementation, axes, x.dtype, [x], roles, _XLA_FUSES)
    if x.size == 0:
        return x
    frequencies = jnp.asarray(frequencies, wide_dtype(x.dtype))
    angles = Angles(positions, frequencies, None if kinds is None else jnp.asarray(kinds))
    return choice.run(Rope(amplitude), x, angles)


@dataclasses.dataclass(frozen=True)
class Rope(Layer):
    """A rotation, times `amplitude`. Its gradient is the rotation by the opposite angles."""

    amplitude: float

    def formula(self, x: jax.Array, angles: Angles) -> jax.Array:
        return xla.rotate(x, angles, self.amplitude)

    def keep(self, x: jax.Array, outputs: jax.Array) -> None:
        return None

    def constant_dims(self, angles: Angles, dims: Dims) -> list[Dims]:
        sizes = zip(angles.positions.shape, ((), *dims), strict=False)
        positions = tuple(names if size > 1 else () for size, names in sizes)
        return [positions, *super().constant_dims(angles[1:], dims)]

    def forward(self, gpu: Gpu, x: jax.Array, angles: Angles) -> tuple[jax.Array, None]:
        from fusedjax.ops.rope import kernel as kernels

        return kernels.rotate(gpu, x, angles, self.amplitude, is_inverse=False), None

    def backward(
        self, gpu: Gpu, kept: None, angles: Angles, statistics: None, cotangent: jax.Array
    ) -> jax.Array:
        from fusedjax.ops.rope import kernel as kernels

        return kernels.rotate(gpu, cotangent, angles, self.amplitude, is_inverse=True)

    def backward_through_xla(self, kept: None, angles: Angles, cotangent: jax.Array) -> jax.Array:
        return self.formula(cotangent, angles._replace(frequencies=-angles.frequencies))


def _check_rotary_dim(rotary_dim: Any, x: jax.Array) -> int:
    size = checks.positive_size("rotary_dim", rotary_dim) or x.shape[-1]
    if size % 2 or size > x.shape[-1]:
        raise ValueError(
            "`rotary_dim`, which is by default the last axis of `x`, must be even and no larger "
            f"than that axis. Received {size}, and `x` {x.shape}."
        )
    return size


def _check_frequencies(frequencies: Any, rotary_dim: Any, x: jax.Array) -> jax.Array:
    array = checks.float_array("frequencies", frequencies)
    most = x.shape[-1] // 2
    lengths = range(1, most + 1) if rotary_dim is None else [_check_rotary_dim(rotary_dim, x) // 2]
    if array.ndim != 1 or len(array) not in lengths:
        raise ValueError(
            "`frequencies` must have one entry for each pair of features that turns, so "
            f"`rotary_dim / 2` and at most {most}. Received shape {array.shape}, `rotary_dim` "
            f"{rotary_dim} and `x` {x.shape}."
        )
    return derivatives.refuse_gradient("`frequencies`", array)


def _kinds_of_pairs(sections: Any, interleave: bool, pairs: int) -> np.ndarray | None:
    """Returns which kind of position each pair follows."""
    checks.flag("interleave_sections", interleave)
    if sections is None:
        if interleave:
            raise ValueError("`interleave_sections` needs `sections`. Pass both, or neither.")
        return None
    checks.instance("sections", sections, (list, tuple), "a list or tuple of Python ints")
    sizes = np.array([checks.size("sections", each, least=0) for each in sections], np.int32)
    if sizes.sum() != pairs or not len(sizes):
        raise ValueError(
            f"`sections` must add up to the {pairs} pairs of features that turn, which is "
            f"`rotary_dim / 2`. Received {sections}."
        )
    if not interleave:
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    turn, kind = np.divmod(np.arange(pairs, dtype=np.int32), len(sizes))
    # Once a kind has had its share, the first takes its turns.
    return np.where(turn < sizes[kind], kind, 0)


def _check_positions(positions: Any, x: jax.Array, kinds: int | None) -> jax.Array:
    """Returns `[kinds, ..., length]`, with an axis for each of the token axes of `x`."""
    given = checks.as_array("positions", positions)
    if not jnp.isdtype(given.dtype, ("integral", "real floating")):
        raise TypeError(
            f"`positions` must be integers or floats. Received {checks.describe(given)}."
        )
    array, tokens = given[None] if kinds is None else given, x.shape[:-2]
    if array.ndim == 2:
        array = jnp.expand_dims(array, range(1, len(tokens)))
    shape = (kinds or 1, *tokens)
    # The length must match: one position for a whole row is nearly always a mistake.
    if not (
        array.ndim == len(shape)
        and (array.shape[0], array.shape[-1]) == (shape[0], shape[-1])
        and all(size in (1, full) for size, full in zip(array.shape, shape, strict=True))
    ):
        front = () if kinds is None else (kinds,)
        raise ValueError(
            f"`positions` must have shape {(*front, *tokens)} or {(*front, tokens[-1])}, since `x` "
            f"is [..., length, heads, head_dim], {x.shape}. Received shape {given.shape}. "
            "Multimodal positions need `sections`, and have one more axis in front."
        )
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return derivatives.refuse_gradient("`positions`", array) if is_float else array
