"""Per-token log-probabilities and entropy, straight from the hidden states."""

import functools
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from fusedjax._base import checks, concrete
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.shard import Shard
from fusedjax._runtime.implementation import Implementation, choose
from fusedjax.losses._inputs import head_inputs
from fusedjax.losses._sharding import on_head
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

    Args:
        hidden: Final hidden states, `[..., features]`. The matmuls run in their dtype.
        head: The output projection: a `Head`, or its `[features, vocab]` weights.
        labels: Token ids, `[...]`, already shifted to line up with `hidden`. A negative id does
            not count, and one past the vocabulary is an error, or gives NaN if it is traced.
        where: Booleans or 0/1, `[...]`. A token that does not count gives 0 and gets no
            gradient. Such tokens are packed together and skipped, a chunk at a time.
        temperature: Divides the logits, after the head's softcap. It may be traced.
        return_entropy: Whether to return each token's entropy too. It is differentiable.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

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
    return on_head(
        _of_hidden,
        axes,
        hidden,
        head,
        {"labels": labels, "where": where},
        check_values=functools.partial(concrete.check_labels, labels, where),
        temperature=temperature,
        return_entropy=return_entropy,
        chunk_size=checks.positive_size("chunk_size", chunk_size),
        implementation=implementation,
    )


def _of_hidden(
    shard: Shard,
    hidden: jax.Array,
    head: Head,
    labels: Any,
    where: Any,
    temperature: Scalar,
    return_entropy: bool,
    chunk_size: int | None,
    implementation: Implementation,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    layout, rows, projection = head_inputs(hidden, head, temperature, shard.vocab)
    flat_labels = layout.labels(labels, where, projection.vocab.size)
    choice = choose(implementation, rows.dtype)
    options = recompute.RecomputeOptions(
        OptionalStatistics(entropy=return_entropy), choice, chunk_size
    )
    return log_prob_outputs(
        layout, recompute.head_statistics(options, rows, projection, flat_labels)
    )
