"""A short depthwise convolution along each sequence."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, shard, varying
from fusedjax._base.axes import Axes, Names
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.spans import Spans
from fusedjax._base.tokens import as_rows
from fusedjax._base.trees import Trees
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, Implementation, Objection, choose, would_gather
from fusedjax.ops._layer import Layer, apply
from fusedjax.ops.causal_conv import xla
from fusedjax.ops.causal_conv.seams import Seams
from fusedjax.ops.packing.api import Packing, checked_trees
from fusedjax.ops.packing.copies import take
from fusedjax.parallel._rows import RowSplit, whole_rows

_WIDEST_BY_DEFAULT = 8


def causal_conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Literal["silu"] | None = None,
    segment_ids: ArrayLike | None = None,
    state: ArrayLike | None = None,
    packing: Packing | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Any]:
    """Mixes each channel of a token with the same channel of the `width - 1` tokens before it.

    Args:
        x: `[..., length, channels]`.
        kernel: `[width, 1, channels]`, as in Flax's depthwise `Conv`. Its last entry multiplies
            the token itself.
        bias: `[channels]`, if there is one.
        activation: `"silu"`, or `None` for none.
        segment_ids: `[..., length]`. A run of one id is a sequence, and sees zeros before its
            start. 0 is padding, which gives 0 and is never read.
        state: The inputs before each row's first sequence, `[..., width - 1, channels]`.
        packing: From `pack`, in place of `segment_ids` and `state`. A token's sequence is then its
            path from the root of its tree.
        axes: How the arrays are split over a mesh, if their types do not say. `heads` splits the
            channels.
        implementation: `"triton"`, `"xla"`, or `None`, which takes the kernels up to a width of 8.

    Returns:
        The output, like `x`, and the state after each row's last sequence, which is `None` with a
        packing.

    Examples:
        >>> x, kernel = jnp.array([[1.0], [2.0], [3.0]]), jnp.ones((2, 1, 1))
        >>> y, state = causal_conv1d(x, kernel, segment_ids=jnp.array([1, 1, 2]))
        >>> y.ravel().tolist(), state.tolist()
        ([1.0, 3.0, 3.0], [[3.0]])
    """
    x, kernel, bias = _check_weights(x, kernel, bias)
    checks.one_of("activation", activation, (None, "silu"))
    trees = checked_trees(packing, x.shape[:-1], segment_ids=segment_ids, state=state)
    segment_ids = checks.segment_ids(segment_ids, x.shape[:-1])
    state_shape = (*x.shape[:-2], len(kernel) - 1, x.shape[-1])
    state = checks.state(state, "[..., width - 1, channels]", state_shape)
    dtype = jnp.result_type(*jax.tree.leaves((x, kernel, bias, state)))
    split = RowSplit.of("`causal_conv1d`", axes, implementation, [x], x.ndim - 1)
    objections = [would_gather()] if split.placement.is_blind else []
    if len(kernel) > _WIDEST_BY_DEFAULT:
        objections.append(Objection("so wide a window would not fit the kernels' registers"))
    choice = choose(implementation, dtype, *objections, matmul=False)
    per_token, per_row = (*split.tokens, split.heads), (*split.batch, (), split.heads)
    arguments = [(x, per_token), (kernel, ((), (), split.heads)), (bias, (split.heads,))]
    static = CausalConv(activation == "silu"), choice
    if trees is not None:
        local = functools.partial(_convolve_trees, *static)
        return split.run(local, [*arguments, (trees, split.batch)], [per_token])[0], None
    arguments += [(segment_ids, split.batch), (state, per_row)]
    return split.run(functools.partial(_convolve, *static), arguments, [per_token, per_row])


@dataclasses.dataclass(frozen=True)
class CausalConv(Layer):
    """Its arrays are `x`, the `[width, channels]` kernel, the bias and the lead.

    The lead is what a state adds to the first tokens of a row, `[batch, width - 1, channels]`. The
    constants are each token's offset, and its entry in the lead or -1.
    """

    is_silu: bool

    def formula(self, arrays: Any, constants: Any) -> jax.Array:
        return xla.convolve(arrays, constants, self.is_silu)

    def forward(self, gpu: Gpu, arrays: Any, constants: Any) -> tuple[jax.Array, None]:
        from fusedjax.ops.causal_conv import kernel as kernels

        return kernels.forward(gpu, arrays, constants, self.is_silu), None

    def backward(self, gpu: Gpu, kept: Any, constants: Any, statistics: Any, cotangent: Any) -> Any:
        from fusedjax.ops.causal_conv import kernel as kernels

        return kernels.backward(gpu, kept, constants, cotangent, self.is_silu)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _convolve(
    layer: CausalConv,
    choice: Choice,
    sequence: Names,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    segment_ids: jax.Array | None,
    state: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Takes a device's part of the rows, which `sequence` splits."""
    *batch, length, channels = x.shape
    kernel, reach = kernel[:, 0], len(kernel) - 1
    state_shape = (*batch, reach, channels)
    state_dtype = x.dtype if state is None else jnp.result_type(x, state)
    if x.size == 0:
        return x, (jnp.zeros(state_shape) if state is None else state).astype(state_dtype)
    rows = as_rows(x, len(batch))
    state = None if state is None or not reach else as_rows(state, len(batch))
    whole = len(rows), length * jax.lax.axis_size(sequence)
    spans = Spans.of(whole_rows(segment_ids, sequence, length), whole)
    start = jax.lax.axis_index(sequence) * length if sequence else 0
    numbers, offsets = (jax.lax.dynamic_slice_in_dim(each, start, length, 1) for each in spans)
    layout = offsets, jnp.where((numbers == 0) & (offsets < reach), offsets, -1)
    wide = wide_dtype(jnp.result_type(state_dtype, kernel))
    lead = None if state is None else _lead(state.astype(wide), kernel.astype(wide))
    output = _after_earlier_tokens(layer, choice, sequence, (rows, kernel, bias, lead), layout)
    last = _last_inputs(rows, state, spans, start, sequence, reach).astype(state_dtype)
    return output.reshape(x.shape), last.reshape(state_shape)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _convolve_trees(
    layer: CausalConv,
    choice: Choice,
    sequence: Names,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    trees: Trees,
) -> tuple[jax.Array]:
    """As `_convolve`. Every device of a row convolves all its seams, and keeps its own."""
    if x.size == 0:
        return (x,)
    batch, length, channels = rows_shape = as_rows(x, x.ndim - 2).shape
    seams = Seams.of(whole_rows(trees, sequence, length), max(len(kernel) - 1, 1))
    start = jax.lax.axis_index(sequence) * length if sequence else 0
    sources, first = seams.sources - start, jnp.arange(batch, dtype=jnp.int32)[:, None] * length
    sources = jnp.where((sources >= 0) & (sources < length), first + sources, -1)
    flat, copies = take(choice, x.reshape(-1, channels), sources.ravel())
    copies = shard.psum(copies.reshape(batch, -1, channels), sequence)
    weights = kernel[:, 0], bias, None
    mended = apply(layer, choice, (copies, *weights), (seams.offsets, None))
    offsets = jax.lax.dynamic_slice_in_dim(seams.row_offsets, start, length, 1)
    arrays = flat.reshape(rows_shape), *weights
    output = _after_earlier_tokens(layer, choice, sequence, arrays, (offsets, None))
    # Each copy that is dropped has a place of its own, past the end.
    outside = len(flat) + jnp.arange(sources.size, dtype=jnp.int32)
    targets = jnp.where(((seams.offsets >= 0) & (sources >= 0)).ravel(), sources.ravel(), outside)
    output, mended = varying.alike((output.reshape(flat.shape), mended.reshape(-1, channels)))
    return (output.at[targets].add(mended, mode="drop", unique_indices=True).reshape(x.shape),)


def _after_earlier_tokens(
    layer: CausalConv, choice: Choice, sequence: Names, arrays: Any, layout: Any
) -> jax.Array:
    """The tokens before a device's own count as padding here, but its first ones can reach them."""
    rows, kernel, *rest = arrays
    earlier = _earlier_tokens(rows, sequence, len(kernel) - 1)
    widths = (0, 0), (earlier.shape[1], 0)
    layout = jax.tree.map(lambda each: jnp.pad(each, widths, constant_values=-1), layout)
    output = apply(layer, choice, (jnp.concatenate([earlier, rows], 1), kernel, *rest), layout)
    return output[:, earlier.shape[1] :]


def _lead(state: jax.Array, kernel: jax.Array) -> jax.Array:
    reach = state.shape[1]
    entries = [(state[:, at:] * kernel[None, : reach - at]).sum(1) for at in range(reach)]
    return jnp.stack(entries, axis=1)


def _earlier_tokens(rows: jax.Array, sequence: Names, count: int) -> jax.Array:
    """Returns the `count` tokens before this device's first, if the rows are split."""
    if jax.lax.axis_size(sequence) == 1 or not count:
        return rows[:, :0]
    # `ppermute` would number the devices in the mesh's order of axes, and not in this one.
    tail = varying.along(frozenset(sequence), rows[:, -count:])
    tails = jax.lax.all_gather(tail, sequence, axis=1, tiled=True)
    tails = jnp.pad(tails, ((0, 0), (count, 0), (0, 0)))
    return jax.lax.dynamic_slice_in_dim(
        tails, jax.lax.axis_index(sequence) * tail.shape[1], count, 1
    )


def _last_inputs(
    rows: jax.Array,
    state: jax.Array | None,
    spans: Spans,
    start: jax.Array | int,
    sequence: Names,
    count: int,
) -> jax.Array:
    """Returns the last `count` inputs of each row's last sequence. `rows` begins at `start`."""
    index = jnp.arange(spans.offsets.shape[1])[None]
    end = jnp.where(spans.offsets >= 0, index + 1, 0).max(1, keepdims=True)
    size = jnp.where(index + 1 == end, spans.offsets + 1, 0).sum(1, keepdims=True)
    back = count - jnp.arange(count)[None]

    def pick(array: jax.Array, places: jax.Array, is_wanted: jax.Array) -> jax.Array:
        places = jnp.where(is_wanted & (places >= 0), places, array.shape[1])
        return jnp.take_along_axis(array, places[..., None], 1, mode="fill", fill_value=0)

    last = shard.psum(pick(rows, end - back - start, back <= size), sequence)
    if state is None:
        return last
    return last + pick(state, count + size - back, (back > size) & (spans.numbers[:, -1:] == 0))


def _check_weights(x: Any, kernel: Any, bias: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    x, kernel = checks.float_array("x", x), checks.float_array("kernel", kernel)
    if x.ndim < 2:
        raise ValueError(
            f"`x` must be [..., length, channels]. Received shape {x.shape}. For one channel, "
            "pass `x[:, None]`."
        )
    if kernel.shape[1:] != (1, x.shape[-1]) or not len(kernel):
        raise ValueError(
            f"`kernel` must be [width, 1, {x.shape[-1]}], since `x` is [..., length, channels], "
            f"{x.shape}. Received shape {kernel.shape}. For PyTorch's weight, pass `weight.T`."
        )
    bias = None if bias is None else checks.float_array("bias", bias)
    if bias is not None and bias.shape != x.shape[-1:]:
        raise ValueError(
            f"`bias` must be [channels], which is {x.shape[-1:]} here. Received shape "
            f"{bias.shape}. Give it one entry for each channel."
        )
    return x, kernel, bias
