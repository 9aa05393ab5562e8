"""A mixture's router and formula, for the NNX and the Linen layer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer, lecun_normal

from fusedjax._base import axes as named
from fusedjax._base import checks, tokens
from fusedjax._base.dtypes import wide_dtype
from fusedjax._flax import mlp
from fusedjax._flax.activations import check_input
from fusedjax._runtime.implementation import check_name
from fusedjax.ops.linear.nf4 import NF4
from fusedjax.ops.moe.api import checked_ids, mixture_of_experts


class Routing(NamedTuple):
    """What routers chose. A model's arrays have a first axis for its layers of experts.

    Attributes:
        logits: `[..., experts]`, in float32, and 0 for padding.
        expert_ids: `[..., k]`, and -1 for padding.
    """

    logits: jax.Array
    expert_ids: jax.Array


def check_options(layer: Any) -> None:
    for name in ("features", "expert_features", "num_experts", "top_k"):
        checks.size(name, getattr(layer, name))
    if layer.top_k > layer.num_experts:
        raise ValueError(
            f"`top_k` must be at most `num_experts`, {layer.num_experts}. Received {layer.top_k}. "
            "A token chooses each expert once."
        )
    if layer.shared_features is not None:
        checks.size(
            "shared_features", layer.shared_features, otherwise=", or None for no such expert"
        )
    checks.flag("normalize", layer.normalize)
    checks.one_of("activation", layer.activation, ("silu", "gelu"))
    named.check(layer.axes)
    check_name(layer.implementation)


def initializers(given: Initializer | None) -> tuple[Initializer, Initializer]:
    """Returns those of a matrix and of a stack of them, whose first axis is not a fan."""
    return (lecun_normal(), lecun_normal(batch_axis=0)) if given is None else (given, given)


def call(
    layer: Any, x: Any, where: Any, expert_ids: Any, return_routing: bool, **others: Any
) -> Any:
    """`layer.experts()` gives the two stacks. The shared expert, and its gate, may be `None`.

    The `others` are more options of `mixture_of_experts`.
    """
    check_options(layer)
    checks.flag("return_routing", return_routing)
    x = mlp.keep_tokens_split(layer, check_input(x, layer.features))
    gate_up, down = layer.experts()
    floats = [each for each in (gate_up, down) if not isinstance(each, NF4)]
    x = x.astype(layer.dtype or jnp.result_type(x, *floats))
    is_real = tokens.mask(where, x.shape[:-1])
    # The experts never read padding, but the other weights' gradients would.
    x = x if where is None else tokens.keep(is_real, x)
    logits = layer.gate(x).astype(wide_dtype(x.dtype))
    ids, weights = route(logits, is_real, expert_ids, layer.top_k, layer.normalize)
    options = {name: getattr(layer, name) for name in ("activation", "axes", "implementation")}
    output = mixture_of_experts(x, gate_up, down, ids, weights, **options | others)
    if layer.shared_features is not None:
        share = jax.nn.sigmoid(layer.shared_expert_gate(x).astype(logits.dtype))
        output = (output + share * layer.shared_expert(x)).astype(x.dtype)
    output = mlp.keep_tokens_split(layer, output)
    return (output, Routing(logits, ids)) if return_routing else output


def route(
    logits: jax.Array, is_real: jax.Array, given: Any, top_k: int, normalize: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's experts, which are any that were `given`, and their weights."""
    ids = jnp.where(is_real[..., None], _choose(logits, given, top_k), -1)
    return ids, _weights(logits, ids, normalize)


def of_chosen(values: jax.Array, ids: jax.Array) -> jax.Array:
    """Picks from a last axis of experts, by a sum: a gather's gradient would add with atomics."""
    is_chosen = jax.nn.one_hot(ids, values.shape[-1], dtype=bool)
    return jnp.where(is_chosen, values[..., None, :], 0).sum(-1)


def _choose(logits: jax.Array, given: Any, top_k: int) -> jax.Array:
    best = jax.lax.top_k(jax.lax.stop_gradient(logits), top_k)[1].astype(jnp.int32)
    if given is None:
        return best
    ids = checked_ids(given, logits.shape[-1], logits.shape[:-1])
    if ids.shape != best.shape:
        raise ValueError(
            f"`expert_ids` must have {top_k} ids for each token. Received shape {ids.shape}. "
            "Pass what this router returned."
        )
    return jnp.where((ids >= 0).any(-1, keepdims=True), ids, best)


def _weights(logits: jax.Array, ids: jax.Array, normalize: bool) -> jax.Array:
    chosen = of_chosen(logits, ids)
    if normalize:
        return jax.nn.softmax(chosen, where=ids >= 0)
    return jnp.exp(jnp.where(ids >= 0, chosen - jax.nn.logsumexp(logits, -1, keepdims=True), 0))
