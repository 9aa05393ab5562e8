"""The gated delta rule: linear attention whose state corrects its own predictions."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, shard
from fusedjax._base.axes import Axes, Names
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.spans import Spans
from fusedjax._base.tokens import as_rows
from fusedjax._base.trees import Trees
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, Implementation, Objection, choose, would_gather
from fusedjax.ops._layer import Layer, apply
from fusedjax.ops.delta_rule import xla
from fusedjax.ops.delta_rule.xla import DeltaArrays, Layout
from fusedjax.ops.packing.api import Packing, checked_trees
from fusedjax.parallel._rows import RowSplit, whole_rows
from fusedjax.parallel._ulysses import own_heads, ulysses, with_dividing_heads

_WIDEST_KERNEL_KEY = 256


def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize_qk: bool = True,
    segment_ids: ArrayLike | None = None,
    state: ArrayLike | None = None,
    packing: Packing | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Any]:
    """Runs Gated DeltaNet's recurrence. For each value head and token:

        state = exp(log_decay) * state
        state = state + outer(key, beta * (value - key @ state))
        output = scale * query @ state

    Args:
        query: `[..., length, key_heads, key_dim]`.
        key: Like `query`.
        value: `[..., length, value_heads, value_dim]`. Neighbouring value heads share a key head.
        log_decay: `[..., length, value_heads]`, at most 0.
        beta: `[..., length, value_heads]`, usually between 0 and 1.
        scale: A Python number, by default `key_dim ** -0.5`.
        normalize_qk: Whether to first divide each query and key by `sqrt(sum(x**2) + 1e-6)`.
        segment_ids: `[..., length]`. A run of one id is a sequence, and starts from a state of
            zeros. 0 is padding, which gives 0, is never read, and leaves the state as it is.
        state: What each row's first sequence starts from, `[..., value_heads, key_dim, value_dim]`.
        packing: From `pack`, in place of `segment_ids` and `state`. A token's sequence is then its
            path from the root of its tree.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, `"xla"`, or `None`, which takes the kernels for bfloat16.

    Returns:
        The output, shaped like `value` and in the widest dtype of it, `query` and `key`. Then the
        state after each row's last sequence, in float32 unless an input is float64. With a
        packing, that is `None`.

    Examples:
        >>> ones, value = jnp.ones((2, 1, 1)), jnp.array([[[8.0]], [[0.0]]])
        >>> log_decay, beta = jnp.zeros((2, 1)), jnp.full((2, 1), 0.5)
        >>> output, _ = gated_delta_rule(ones, ones, value, log_decay, beta, normalize_qk=False)
        >>> output.ravel().tolist()
        [4.0, 2.0]
    """
    query, key, value, log_decay, beta = arrays = _check_arrays(query, key, value, log_decay, beta)
    *batch, length, value_heads, value_dim = value.shape
    key_dim = key.shape[-1]
    checks.flag("normalize_qk", normalize_qk)
    scale = key_dim**-0.5 if scale is None else checks.static_number("scale", scale)
    trees = checked_trees(packing, (*batch, length), segment_ids=segment_ids, state=state)
    layout = checks.segment_ids(segment_ids, (*batch, length)) if trees is None else trees
    state_shape = (*batch, value_heads, key_dim, value_dim)
    state = checks.state(state, "[..., value_heads, key_dim, value_dim]", state_shape)
    split = RowSplit.of("`gated_delta_rule`", axes, implementation, [key, value], len(batch) + 1)
    choice = _choose(split, implementation, (*arrays, state))
    per_token, per_row = (*split.tokens, split.heads), (*split.batch, split.heads)
    arguments = [*((each, per_token) for each in arrays), (state, per_row)]
    local = functools.partial(_run_rows, DeltaRule(scale, normalize_qk), choice)
    output, last = split.run(local, [(layout, split.batch), *arguments], [per_token, per_row])
    return output, last if trees is None else None


def _choose(split: RowSplit, implementation: Implementation, arrays: tuple[Any, ...]) -> Choice:
    dtype, key_dim = jnp.result_type(*arrays[:3]), arrays[0].shape[-1]
    widest = jnp.result_type(*jax.tree.leaves(arrays))
    objections = []
    if dtype == jnp.float16:
        objections.append(Objection("a key near 0 can overflow the float16 kernels"))
    if key_dim > _WIDEST_KERNEL_KEY:
        reason = f"the kernels take keys of at most {_WIDEST_KERNEL_KEY} features"
        objections.append(Objection(reason, ValueError, key_dim))
    if split.placement.is_blind:
        objections.append(would_gather())
    return choose(implementation, widest if widest == jnp.float64 else dtype, *objections)


@dataclasses.dataclass(frozen=True)
class DeltaRule(Layer):
    """Its backward pass keeps only the inputs, and finds each chunk's state again."""

    scale: float
    normalize: bool

    def formula(self, operands: DeltaArrays, layout: Layout) -> tuple[jax.Array, jax.Array]:
        return xla.chunked(operands, layout, self.scale, self.normalize)

    def through_xla(self, operands: DeltaArrays, layout: Layout) -> Any:
        """The formula has a checkpoint of its own."""
        return self.formula(operands, layout)

    def forward(self, gpu: Gpu, operands: DeltaArrays, layout: Layout) -> tuple[Any, None]:
        from fusedjax.ops.delta_rule import kernel_forward

        return kernel_forward.forward(gpu, operands, layout, self.scale, self.normalize), None

    def backward(
        self, gpu: Gpu, kept: DeltaArrays, layout: Layout, statistics: None, cotangent: Any
    ) -> DeltaArrays:
        from fusedjax.ops.delta_rule import kernel_backward

        return kernel_backward.backward(gpu, kept, layout, self.scale, self.normalize, cotangent)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_rows(
    layer: DeltaRule,
    choice: Choice,
    sequence: Names,
    given_layout: jax.Array | Trees | None,
    *arrays: Any,
) -> tuple[jax.Array, jax.Array]:
    """Takes a device's part of the rows, which `sequence` splits."""
    query, key, value, log_decay, beta, state = arrays
    *batch, length, heads, value_dim = value.shape
    dtype = jnp.result_type(query, key, value)
    wide = wide_dtype(jnp.result_type(*jax.tree.leaves(arrays)))
    state = jnp.zeros((*batch, heads, key.shape[-1], value_dim)) if state is None else state
    if value.size == 0:
        return value.astype(dtype), state.astype(wide)
    given = (
        *(each.astype(dtype) for each in (query, key, value)),
        log_decay,
        beta,
        state.astype(wide),
    )
    operands = DeltaArrays(*(as_rows(each, len(batch)) for each in given))
    whole = whole_rows(given_layout, sequence, length)
    layout = Spans.of(whole, whole.shape) if isinstance(whole, jax.Array) else whole
    if sequence:
        output, last = _through_ulysses(layer, choice, sequence, operands, layout)
    else:
        output, last = apply(layer, choice, operands, layout)
    return output.reshape(value.shape), last.reshape(state.shape)


def _through_ulysses(
    layer: DeltaRule, choice: Choice, sequence: Names, operands: DeltaArrays, layout: Layout
) -> tuple[jax.Array, jax.Array]:
    """Gives each device whole rows, and a share of the heads and of their states."""
    heads, devices = operands.state.shape[1], jax.lax.axis_size(sequence)
    state = own_heads(operands.state, sequence, axis=1)

    def run(*per_token: jax.Array) -> jax.Array:
        nonlocal state  # It has no length, so it cannot go through the exchange.
        output, state = apply(layer, choice, DeltaArrays._make((*per_token, state)), layout)
        return output

    output = ulysses(run, axis_name=sequence)(*with_dividing_heads(operands[:-1], devices))
    return output[:, :, :heads], shard.gather(state, sequence, axis=1)[:, :heads]


def _check_arrays(query: Any, key: Any, value: Any, *gates: Any) -> tuple[jax.Array, ...]:
    query, value = checks.float_array("query", query), checks.float_array("value", value)
    if query.ndim < 3 or not all(query.shape[-2:]):
        raise ValueError(
            f"`query` must be [..., length, key_heads, key_dim], with at least one head and "
            f"feature. Received shape {query.shape}. For one head, pass `query[..., None, :]`."
        )
    key = checks.float_array_like("key", key, "query", query)
    tokens, key_heads = query.shape[:-2], query.shape[-2]
    if value.shape[:-2] != tokens or value.shape[-2] % key_heads:
        raise ValueError(
            f"`value` must be [..., length, value_heads, value_dim], with the tokens of `query`, "
            f"{tokens}, and a multiple of its {key_heads} heads. Received shape {value.shape}. "
            "Put the length before the heads."
        )
    arrays = [query, key, value]
    for name, gate in zip(("log_decay", "beta"), gates, strict=True):
        arrays.append(checks.float_array(name, gate))
        if arrays[-1].shape != value.shape[:-1]:
            raise ValueError(
                f"`{name}` must be [..., length, value_heads], which is {value.shape[:-1]} here. "
                f"Received shape {arrays[-1].shape}. Give one number for each token and value head."
            )
    return tuple(arrays)
