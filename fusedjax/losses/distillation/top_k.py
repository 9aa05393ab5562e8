"""A teacher that is stored as its likeliest tokens."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from fusedjax._core import checks, tokens
from fusedjax._core.axes import Axes
from fusedjax._core.checks import Scalar
from fusedjax._core.divergence import Normalizer
from fusedjax._core.hardware import Gpu
from fusedjax._core.implementation import Choice, Implementation, choose_triton_if_named
from fusedjax._core.projection import Projection
from fusedjax._core.shard import Shard
from fusedjax._core.softmax import wide_dtype
from fusedjax._core.vocabulary import Vocabulary
from fusedjax.losses._chunks.backends import backend_for
from fusedjax.losses._chunks.schedule import Chunk, Schedule, ceil_div, chunk_rows, restore
from fusedjax.losses._inputs import head_inputs
from fusedjax.losses._sharding import on_head
from fusedjax.losses.head import Head

# Stored probabilities cannot show a remainder below float32's epsilon, and their rounding can fake
# one of many times that.
_LEAST_REMAINDER, _ROUNDED_REMAINDER = 2.0**-23, 1e-5
_MOST_MASS = 1.05  # Even log-probabilities stored in bfloat16 stay below it.


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class TopKTeacher:
    """A teacher's log-probabilities of K tokens at each position. The rest form one more bucket.

    It is a pytree. A `temperature` given as a Python number is not a leaf, so `jax.tree.map` can
    slice a batch.

    Attributes:
        log_probs: `[..., K]`, normalised over the whole vocabulary. Store them in float32: the
            remaining mass is 1 less their sum. A sum well above 1 makes the loss NaN.
        indices: Distinct token ids, `[..., K]`. A negative one is an absent entry.
        temperature: What the teacher's logits were divided by. It must be the objective's.
    """

    log_probs: Any
    indices: Any
    temperature: Scalar = 1.0

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], float | None]:
        """Splits the teacher for JAX."""
        # An unflattened teacher remembers if its temperature was a leaf, whatever now stands there.
        is_leaf = vars(self).get("_has_leaf") or isinstance(self.temperature, jax.Array)
        names = ("log_probs", "indices", "temperature")[: 2 + is_leaf]
        children = [(GetAttrKey(name), getattr(self, name)) for name in names]
        return children, None if is_leaf else float(self.temperature)

    @classmethod
    def tree_unflatten(cls, temperature: float | None, children: Any) -> Self:
        """Rebuilds a teacher for JAX."""
        log_probs, indices, *leaf = children
        teacher = cls(log_probs, indices, leaf[0] if temperature is None else temperature)
        vars(teacher)["_has_leaf"] = temperature is None
        return teacher


def linear_top_k(
    hidden: ArrayLike,
    head: Head | ArrayLike,
    k: int,
    *,
    temperature: Scalar = 1.0,
    where: ArrayLike | None = None,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> TopKTeacher:
    """Returns a head's `k` likeliest tokens at each position, without ever holding all its logits.

    Args:
        hidden: The teacher's final hidden states, `[..., features]`.
        head: Its output projection: a `Head`, or its `[features, vocab]` kernel.
        k: How many tokens to keep.
        temperature: Divides the logits. Give the one that you will distil at.
        where: Booleans or 0/1, `[...]`. Other positions are skipped, and their ids are -1.
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        axes: How the arrays are split over a mesh, if their types do not say.
        implementation: What computes the logits: `"triton"`, `"xla"`, or `None` for the faster,
            which is XLA.

    Returns:
        Log-probabilities and ids, each `[..., k]` with the likeliest first, without gradients.

    Examples:
        >>> linear_top_k(jnp.ones((1, 1)), jnp.array([[1.0, 3.0, 2.0]]), 2).indices.tolist()
        [[1, 2]]
    """
    temperature = checks.positive("temperature", temperature)
    log_probs, indices = on_head(
        _of_hidden,
        axes,
        hidden,
        head,
        {"where": where},
        k=k,
        temperature=temperature,
        chunk_size=checks.positive_size("chunk_size", chunk_size),
        implementation=implementation,
    )
    return TopKTeacher(log_probs, indices, temperature)


def _of_hidden(
    shard: Shard,
    hidden: jax.Array,
    head: Head,
    where: Any,
    k: int,
    temperature: Scalar,
    chunk_size: int | None,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    layout, rows, projection = head_inputs(hidden, head, temperature, shard.vocab)
    vocab = projection.vocab
    if k is None or (checks.positive_size("k", k) or 0) > vocab.size:
        raise ValueError(
            f"`k` must be from 1 to the vocabulary's {vocab.size} tokens. Received {k}."
        )
    counted = layout.flatten(tokens.mask(where, layout.shape))
    choice = choose_triton_if_named(implementation, rows.dtype)
    own, counted = vocab.vary(jax.lax.stop_gradient((rows, projection)), counted)
    return tuple(map(layout.unflatten, _top_k(choice, int(k), chunk_size, *own, counted)))


def nan_unless_normalised(log_probs: jax.Array, indices: jax.Array) -> jax.Array:
    """Makes rows NaN whose probabilities clearly add up to more than 1, as raw logits' would."""
    listed = jnp.where(indices >= 0, jnp.exp(log_probs.astype(jnp.float32)), 0)
    return jnp.where(listed.sum(axis=1, keepdims=True) > _MOST_MASS, jnp.nan, log_probs)


def buckets(
    logits: jax.Array, log_probs: jax.Array, indices: jax.Array, vocab: Vocabulary
) -> tuple[jax.Array, jax.Array]:
    """Returns the student's and the teacher's log-probabilities of the K + 1 buckets."""
    vocab_size, log_probs = vocab.size, log_probs.astype(logits.dtype)
    is_listed = (indices >= 0) & (indices < vocab_size)
    columns = vocab.columns(jnp.where(is_listed, indices, vocab_size))
    listed = vocab.sum(jnp.take_along_axis(logits, columns, axis=1, mode="fill", fill_value=0))
    listed = jnp.where(is_listed, listed, -jnp.inf)
    is_other = jnp.ones(logits.shape, bool)
    is_other = is_other.at[jnp.arange(len(logits))[:, None], columns].set(False, mode="drop")
    # Summed from its own columns, since 1 less the listed ones would cancel.
    is_other &= logits != -jnp.inf
    has_rest = vocab.sum(is_other.sum(axis=1, keepdims=True)) > 0
    others = jnp.where(is_other, logits, jnp.where(has_rest, -jnp.inf, 0).astype(logits.dtype))
    maximum, log_total = Normalizer.of_logits(others, vocab)
    rest = jnp.where(has_rest, (maximum + log_total)[:, None], -jnp.inf)

    given = jnp.where(indices >= 0, log_probs, -jnp.inf)
    remainder = -jnp.expm1(jax.nn.logsumexp(given, axis=1, keepdims=True))
    # If the whole of the student's vocabulary is listed, the teacher's remainder is padding.
    is_padding = is_listed.sum(axis=1, keepdims=True) == vocab_size
    is_empty = ~has_rest & (is_padding | (remainder < _ROUNDED_REMAINDER))
    target_rest = jnp.where(is_empty, -jnp.inf, jnp.log(jnp.maximum(remainder, _LEAST_REMAINDER)))
    target = jnp.concatenate([jnp.where(is_listed, log_probs, -jnp.inf), target_rest], axis=1)
    return jax.nn.log_softmax(jnp.concatenate([listed, rest], axis=1)), jax.nn.log_softmax(target)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _top_k(choice: Choice, k: int, chunk_size: int | None, *inputs: Any) -> Any:
    def loop(gpu: Gpu | None, hidden: jax.Array, head: Projection, counted: jax.Array) -> Any:
        backend, vocab = backend_for(gpu), head.vocab
        prepared = head.prepared(hidden.dtype, backend.alignment)
        bytes_per_row = 2 * wide_dtype(hidden.dtype).itemsize * vocab.width

        def step(_: None, chunk: Chunk) -> tuple[None, Any]:
            scores = backend.scores(prepared, chunk.take(hidden))[:, : vocab.width]
            logits = vocab.fill_padding(head.transform.logits(scores), -jnp.inf)
            largest, indices = _largest(logits, min(k, vocab.width))
            if vocab.axes:
                largest, indices = map(vocab.gather, (largest, indices + vocab.start()))
                largest, places = jax.lax.top_k(largest, k)
                indices = jnp.take_along_axis(indices, places, axis=1)
            return None, (Normalizer.of_logits(logits, vocab).log_softmax(largest), indices)

        schedule = Schedule.of(counted, chunk_rows(counted.size, chunk_size, bytes_per_row))
        log_probs, indices = restore(counted, schedule.scan(step, lambda: None)[1])
        return log_probs, jnp.where(counted[:, None], indices, -1)

    return choice.run_loop(loop, *inputs)


def _largest(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, which may sort whole rows, on just the `k` blocks of the highest maxima."""
    rows, vocab_size = logits.shape
    width = 2 ** (math.isqrt(vocab_size // k).bit_length() - 1)
    count = ceil_div(vocab_size, width)
    padded = jnp.pad(logits, ((0, 0), (0, count * width - vocab_size)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, count, width)
    # In order, so that padding loses a tie with a banned token.
    best = jnp.sort(jax.lax.top_k(blocks.max(axis=2), k)[1], axis=1)
    candidates = jnp.take_along_axis(blocks, best[:, :, None], axis=1).reshape(rows, k * width)
    largest, places = jax.lax.top_k(candidates, k)
    return largest, jnp.take_along_axis(best, places // width, axis=1) * width + places % width
