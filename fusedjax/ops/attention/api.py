"""Softmax attention: cuDNN's, our kernels or blockwise XLA, in that order."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, varying
from fusedjax._base.axes import Axes, Names
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.tokens import as_rows
from fusedjax._runtime import hardware
from fusedjax._runtime import implementation as choosing
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Candidate, Choice, Implementation, Objection
from fusedjax.ops._layer import Layer, apply
from fusedjax.ops.attention import cudnn
from fusedjax.ops.attention.ranges import Layout, Options
from fusedjax.ops.attention.xla import blockwise_attention
from fusedjax.ops.packing.api import Packing, checked_trees
from fusedjax.parallel._rows import RowSplit, whole_rows
from fusedjax.parallel._ulysses import own_heads, repeat_heads, ulysses, with_dividing_heads

AttentionImplementation = Implementation | Literal["cudnn"]


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    causal: bool = True,
    scale: float | None = None,
    segment_ids: ArrayLike | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    packing: Packing | None = None,
    axes: Axes | None = None,
    implementation: AttentionImplementation = None,
) -> jax.Array:
    """Attends from each token to the tokens of its own sequence, without holding all the scores.

    Args:
        query: `[..., length, heads, head_dim]`.
        key: `[..., length, key_heads, head_dim]`. Neighbouring query heads share a key head.
        value: Like `key`.
        causal: Whether a token sees only itself and those before it.
        scale: Multiplies each score. A positive Python number, by default `head_dim ** -0.5`.
        segment_ids: `[..., length]`. A run of one id is a sequence. 0 is padding, which gives 0
            and is never read.
        window: A token sees only those fewer than this many tokens away.
        softcap: Turns each scaled score into `softcap * tanh(score / softcap)`.
        sinks: `[heads]`. One more score for each head, unscaled and uncapped, whose value is 0.
        packing: From `pack`, in place of `segment_ids`. A token's sequence is then its path from
            the root of its tree, and the window counts along that path.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"cudnn"`, `"triton"`, `"xla"`, or `None` for the fastest that can run.

    Returns:
        The output, shaped like `query` and in the widest dtype of it, `key` and `value`.

    Examples:
        >>> zeros, value = jnp.zeros((3, 1, 1)), jnp.array([0.0, 2.0, 4.0]).reshape(3, 1, 1)
        >>> attention(zeros, zeros, value, window=2).ravel().tolist()
        [0.0, 1.0, 3.0]
    """
    query, key, value, sinks = _check_arrays(query, key, value, sinks)
    tokens, head_dim = query.shape[:-2], query.shape[-1]
    checks.flag("causal", causal)
    trees = checked_trees(packing, tokens, segment_ids=segment_ids)
    if trees is not None and not causal:
        raise ValueError(
            "With a packing, attention must be causal, since a shared prefix cannot see each of "
            "its branches. Received causal=False. Use `segment_ids` instead."
        )
    layout = checks.segment_ids(segment_ids, tokens) if trees is None else trees
    split = RowSplit.of("`attention`", axes, implementation, [query], len(tokens))
    window = checks.positive_size("window", window)
    options = Options(
        head_dim**-0.5 if scale is None else checks.static_number("scale", scale, is_positive=True),
        causal,
        window if window and window < split.whole_length(tokens[-1]) else None,
        None if softcap is None else checks.static_number("softcap", softcap, is_positive=True),
    )
    has_extras = layout is not None or sinks is not None
    choice = _choose(implementation, query, options, has_extras, split)
    if query.size == 0:
        return query
    # Each device must have the key heads of its own queries.
    key_heads = math.lcm(key.shape[-2], split.placement.devices(split.heads))
    key, value = (repeat_heads(each, key_heads, -2) for each in (key, value))
    per_token = (*split.tokens, split.heads)
    arguments = [(query, per_token), (key, per_token), (value, per_token), (sinks, (split.heads,))]
    local = functools.partial(_run_rows, Attention(options), choice)
    return split.run(local, [(layout, split.batch), *arguments], [per_token])[0]


def _choose(
    implementation: Any, query: jax.Array, options: Options, has_extras: bool, split: RowSplit
) -> Choice:
    def kernels() -> Candidate:
        return choosing.triton(query.dtype, *_objections(query, split), matmul=True)

    def to_cudnn() -> Iterator[Objection]:
        yield from cudnn.objections(query, options, has_extras)
        # Where the kernels cannot run, cuDNN is still far ahead of XLA.
        if next(iter(kernels().objections), None) is None:
            yield from cudnn.slower_than_kernels(query, options)

    return choosing.choose_among(
        implementation, Candidate("cudnn", to_cudnn()), kernels(), choosing.XLA
    )


def _objections(query: jax.Array, split: RowSplit) -> Iterator[Objection]:
    gpu, is_16_bit = hardware.find_gpu(), query.dtype.itemsize == 2
    has_room = hardware.interpreter_requested() or not gpu or (is_16_bit and gpu.capability >= 80)
    if query.shape[-1] > (512 if has_room else 256):
        reason = "the kernels fit a `head_dim` of at most 512, or 256 in float32 or before Ampere"
        yield Objection(reason, ValueError, query.shape[-1])
    if split.placement.is_blind:
        yield choosing.would_gather()


@dataclasses.dataclass(frozen=True)
class Attention(Layer):
    """Its arrays are the queries, keys, values and any sinks. Its constants are a `Layout`."""

    options: Options

    def through_xla(self, arrays: Any, layout: Layout) -> jax.Array:
        return blockwise_attention(arrays, layout, self.options)

    def formula(self, arrays: Any, layout: Layout) -> jax.Array:
        # A second derivative takes this in forward mode, which only a forward rule's trace allows.
        return jax.vjp(lambda each: self.through_xla(each, layout), arrays)[0]

    def keep(self, arrays: Any, outputs: Any) -> Any:
        return arrays, outputs

    def backward_through_xla(self, kept: Any, layout: Layout, cotangent: Any) -> Any:
        return jax.vjp(lambda each: self.through_xla(each, layout), kept[0])[1](cotangent)[0]

    def forward(self, gpu: Gpu, arrays: Any, layout: Layout) -> tuple[jax.Array, jax.Array]:
        from fusedjax.ops.attention import kernel_launches

        return kernel_launches.forward(gpu, arrays, layout, self.options)

    def backward(self, gpu: Gpu, kept: Any, layout: Layout, statistics: Any, cotangent: Any) -> Any:
        from fusedjax.ops.attention import kernel_launches

        arrays, output = kept
        return kernel_launches.backward(
            gpu, arrays, output, statistics, cotangent, layout, self.options
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_rows(
    layer: Attention, choice: Choice, sequence: Names, layout: Layout, *arrays: Any
) -> tuple[jax.Array]:
    """Takes a device's part of the rows, which `sequence` splits."""
    shape, sinks = arrays[0].shape, arrays[3]
    rows = [as_rows(each, len(shape) - 3) for each in arrays[:3]]
    layout = whole_rows(layout, sequence, shape[-3])
    if sequence and sinks is not None:
        sinks = own_heads(sinks, sequence, axis=0)

    def attend(*whole: jax.Array) -> jax.Array:
        if choice.name == "cudnn":
            return cudnn.attention(*varying.alike(whole), options=layer.options)
        return apply(layer, choice, *varying.alike(((*whole, sinks), layout)))

    if not sequence:
        return (attend(*rows).reshape(shape),)
    padded = with_dividing_heads(rows, jax.lax.axis_size(sequence))
    return (ulysses(attend, axis_name=sequence)(*padded)[:, :, : shape[-2]].reshape(shape),)


def _check_arrays(query: Any, key: Any, value: Any, sinks: Any) -> tuple[Any, ...]:
    """Returns the first three in one dtype, and the sinks in that of the statistics."""
    query, key = checks.float_array("query", query), checks.float_array("key", key)
    if query.ndim < 3 or not query.shape[-1]:
        raise ValueError(
            f"`query` must be [..., length, heads, head_dim], with at least one feature. Received "
            f"shape {query.shape}. For one head, pass `query[..., None, :]`."
        )
    *tokens, heads, head_dim = query.shape
    key_heads = key.shape[-2] if key.ndim == query.ndim else 0
    if key.shape != (*tokens, key_heads, head_dim) or math.gcd(heads, key_heads) != key_heads:
        raise ValueError(
            f"`key` must be [..., length, key_heads, head_dim], like `query`, {query.shape}, but "
            f"for heads that divide its {heads}. Received shape {key.shape}. Put the length "
            "before the heads. Queries and keys must be the same tokens."
        )
    value = checks.float_array_like("value", value, "key", key)
    dtype = jnp.result_type(query, key, value)
    if sinks is not None:
        sinks = checks.float_array("sinks", sinks).astype(wide_dtype(dtype))
        if sinks.shape != (heads,):
            raise ValueError(
                f"`sinks` must be [heads], which is {(heads,)} here. Received shape "
                f"{sinks.shape}. Give one score for each query head."
            )
    return *(each.astype(dtype) for each in (query, key, value)), sinks
