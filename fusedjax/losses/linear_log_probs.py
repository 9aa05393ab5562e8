"""Per-token log-probabilities and entropy, straight from the hidden states."""

from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.shard import Shard
from fusedjax._runtime.implementation import Implementation, choose
from fusedjax.losses._sharding import HeadCall, on_head
from fusedjax.losses.head import Head
from fusedjax.ops.lm_head import recompute
from fusedjax.ops.log_probs.api import log_prob_outputs
from fusedjax.ops.log_probs.softmax import OptionalStatistics


@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = ...,
    temperature: Scalar = ...,
    return_entropy: Literal[False] = ...,
    chunk_size: int | None = ...,
    axes: Axes | None = ...,
    implementation: Implementation = ...,
) -> jax.Array: ...


@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = ...,
    temperature: Scalar = ...,
    return_entropy: Literal[True],
    chunk_size: int | None = ...,
    axes: Axes | None = ...,
    implementation: Implementation = ...,
) -> tuple[jax.Array, jax.Array]: ...


def linear_log_probs(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    temperature: Scalar = 1.0,
    return_entropy: bool = False,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Returns each label's log-probability without keeping the full logits.

    The backward pass computes the logits again, so any function of the result can be trained.
    Pass a batch as leading axes. Under `jax.vmap`, the weights get one gradient for each example.
    The arguments that are not listed here are those of `linear_cross_entropy`.

    Args:
        temperature: Divides the logits, after the head's softcap. It may be traced.
        return_entropy: Whether to return each token's entropy too. It is differentiable.

    Returns:
        The log-probabilities, or those and the entropies. Each is `[...]`, in float32 unless
        an input is float64.

    Examples:
        Equal logits give each of four tokens a probability of 1/4:

        >>> import jax.numpy as jnp
        >>> log_probs = linear_log_probs(jnp.ones((2, 8)), jnp.zeros((8, 4)), jnp.array([0, 3]))
        >>> [round(p, 3) for p in jnp.exp(log_probs).tolist()]
        [0.25, 0.25]
    """
    checks.flag("return_entropy", return_entropy)
    call = HeadCall.of(hidden, head, chunk_size, implementation)
    arrays = {"labels": labels, "where": where}
    return on_head(_of_hidden, axes, call, arrays, temperature=temperature, entropy=return_entropy)


def _of_hidden(
    _: Shard, call: HeadCall, labels: Any, where: Any, temperature: Scalar, entropy: bool
) -> jax.Array | tuple[jax.Array, jax.Array]:
    layout, rows, projection = call.inputs(temperature)
    flat_labels = layout.labels(labels, where, projection.vocab.size)
    choice = choose(call.implementation, rows.dtype)
    options = recompute.RecomputeOptions(
        OptionalStatistics(entropy=entropy), choice, call.chunk_size
    )
    statistics = recompute.head_statistics(options, rows, projection, flat_labels)
    return log_prob_outputs(layout, statistics)
