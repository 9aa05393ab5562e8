"""A teacher that is stored as its likeliest tokens."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from fusedjax._base import checks, tokens
from fusedjax._base.axes import Axes
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.shard import Shard
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import UNFUSED_MATMUL, Choice, Implementation, choose
from fusedjax.losses._sharding import HeadCall, on_head
from fusedjax.losses.distillation.buckets import unlisted_logsumexp
from fusedjax.losses.head import Head
from fusedjax.ops.lm_head.backends import alignment, backend_for
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.lm_head.schedule import Chunk, Schedule, ceil_div, chunk_rows
from fusedjax.ops.log_probs.softmax import Normalizer


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class TopKTeacher:
    """A teacher's log-probabilities of K tokens at each position. The rest form one more bucket.

    It is a pytree. Neither `vocab_size` nor a `temperature` given as a Python number is a leaf, so
    `jax.tree.map` can slice a batch.

    Attributes:
        log_probs: `[..., K]`, normalised over the whole vocabulary. Probabilities that add up to
            well above 1 are an error, or make the loss NaN if they are traced.
        indices: Distinct token ids, `[..., K]`. A negative one is an absent entry.
        temperature: What the teacher's logits were divided by. It must be the objective's.
        tail_log_prob: `[..., 1]`, the log-probability of all the other tokens together. Without
            it they have 1 less the sum of the K, as far as float32 can show that.
        vocab_size: The teacher's. The soft term cuts a larger student's vocabulary to it.
    """

    log_probs: Any
    indices: Any
    temperature: Scalar = 1.0
    tail_log_prob: Any = None
    vocab_size: int | None = None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], tuple[Any, ...]]:
        """Splits the teacher for JAX."""
        # An unflattened teacher remembers which fields were leaves, whatever now stands in them.
        leaves = vars(self).get("_leaves") or (
            "log_probs",
            "indices",
            *["temperature"] * isinstance(self.temperature, jax.Array),
            *["tail_log_prob"] * (self.tail_log_prob is not None),
        )
        temperature = None if "temperature" in leaves else float(self.temperature)
        children = [(GetAttrKey(name), getattr(self, name)) for name in leaves]
        return children, (leaves, temperature, self.vocab_size)

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], children: Any) -> Self:
        """Rebuilds a teacher for JAX."""
        leaves, temperature, vocab_size = structure
        static = {"temperature": temperature, "vocab_size": vocab_size}
        teacher = cls(**static | dict(zip(leaves, children, strict=True)))
        vars(teacher)["_leaves"] = leaves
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

    `hidden` and `head` are the teacher's. The arguments that are not listed here are those of
    `linear_cross_entropy`.

    Args:
        k: How many tokens to keep.
        temperature: Divides the logits. Give the one that you will distil at.
        where: Booleans or 0/1, `[...]`. Other positions are skipped, and their ids are -1.
        implementation: What computes the logits, as in `linear_loss`.

    Returns:
        Log-probabilities and ids, each `[..., k]` with the likeliest first, and the
        log-probability of all the other tokens. None has a gradient.

    Examples:
        >>> linear_top_k(jnp.ones((1, 1)), jnp.array([[1.0, 3.0, 2.0]]), 2).indices.tolist()
        [[1, 2]]
    """
    temperature = checks.positive("temperature", temperature)
    call = HeadCall.of(hidden, head, chunk_size, implementation)
    teacher = on_head(_of_hidden, axes, call, {"where": where}, k=k, temperature=temperature)
    return dataclasses.replace(teacher, temperature=temperature)


def _of_hidden(_: Shard, call: HeadCall, where: Any, k: int, temperature: Scalar) -> TopKTeacher:
    layout, rows, projection = call.inputs(temperature)
    vocab = projection.vocab
    if k is None or (checks.positive_size("k", k) or 0) > vocab.size:
        raise ValueError(
            f"`k` must be from 1 to the vocabulary's {vocab.size} tokens. Received {k}."
        )
    counted = layout.flatten(tokens.mask(where, layout.shape))
    choice = choose(call.implementation, rows.dtype, UNFUSED_MATMUL)
    own, counted = vocab.vary(jax.lax.stop_gradient((rows, projection)), counted)
    rows = _top_k(choice, int(k), call.chunk_size, *own, counted)
    log_probs, indices, tail = map(layout.unflatten, rows)
    return TopKTeacher(log_probs, indices, tail_log_prob=tail, vocab_size=vocab.size)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _top_k(choice: Choice, k: int, chunk_size: int | None, *inputs: Any) -> Any:
    def loop(gpu: Gpu | None, hidden: jax.Array, head: Projection, counted: jax.Array) -> Any:
        prepared, vocab = head.prepared(hidden.dtype, alignment(gpu)), head.vocab
        bytes_per_row = 2 * wide_dtype(hidden.dtype).itemsize * vocab.width

        def step(chunk: Chunk) -> tuple[jax.Array, ...]:
            scores = backend_for(gpu, prepared, chunk.take(hidden)).scores()[:, : vocab.width]
            logits = vocab.fill_padding(head.transform.logits(scores), -jnp.inf)
            largest, indices = _largest(logits, min(k, vocab.width))
            if vocab.axes:
                largest, indices = map(vocab.gather, (largest, indices + vocab.start()))
                largest, places = jax.lax.top_k(largest, k)
                indices = jnp.take_along_axis(indices, places, axis=1)
            log_probs, tail = _normalised(largest, unlisted_logsumexp(logits, indices, vocab))
            return log_probs, indices, tail

        schedule = Schedule.of(counted, chunk_rows(counted.size, chunk_size, bytes_per_row))
        log_probs, indices, tail = schedule.map(step)
        return log_probs, jnp.where(counted[:, None], indices, -1), tail

    return choice.run_loop(loop, *inputs)


def _normalised(largest: jax.Array, rest: Normalizer) -> tuple[jax.Array, jax.Array]:
    """Returns the log-probabilities of the sorted `largest` logits, and of the rest together."""
    tail = (rest.maximum - largest[:, 0]) + rest.log_total
    shifted = jnp.concatenate([largest - largest[:, :1], tail[:, None]], axis=1)
    # The likeliest token's 1 stays out of the sum, where it would round a peaked row's others away.
    log_probs = shifted - jnp.log1p(jnp.exp(shifted[:, 1:]).sum(axis=1, keepdims=True))
    return log_probs[:, :-1], log_probs[:, -1:]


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
