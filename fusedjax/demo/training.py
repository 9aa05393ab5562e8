"""The training loop, and the two losses that it runs with. This is the file to copy."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from fusedjax import linear_cross_entropy, shift_labels

LossFn = Callable[[Any, jax.Array], jax.Array]


def fused_loss(model: Any, tokens: jax.Array) -> jax.Array:
    """Returns the next-token cross-entropy, without ever holding all the logits."""
    return linear_cross_entropy(model(tokens), model.head, shift_labels(tokens))


def plain_loss(model: Any, tokens: jax.Array) -> jax.Array:
    """Returns the same loss the usual way."""
    hidden, head = model(tokens)[:, :-1], model.head
    kernel = head.kernel.T if head.is_tied else head.kernel
    logits = (hidden @ kernel.astype(hidden.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def make_optimizer(model: nnx.Module, learning_rate: float, steps: int) -> nnx.Optimizer:
    """Returns AdamW with clipping, a warm-up and a cosine decay."""
    warmup = max(steps // 10, 1)
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / 10, learning_rate, warmup, warmup + steps
    )
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    return nnx.Optimizer(model, adamw, wrt=nnx.Param)


# Donation lets the step update the weights in place, so the caller must use what it returns.
@functools.partial(jax.jit, static_argnames="loss_fn", donate_argnames=("model", "optimizer"))
def train_step(
    model: nnx.Module, optimizer: nnx.Optimizer, tokens: jax.Array, loss_fn: LossFn
) -> tuple[nnx.Module, nnx.Optimizer, jax.Array]:
    """Takes one step, and returns the new model and optimizer, and the loss before it."""
    loss, gradients = nnx.value_and_grad(loss_fn)(model, tokens)
    optimizer.update(model, gradients)
    return model, optimizer, loss


def train(
    model: nnx.Module, optimizer: nnx.Optimizer, batches: Iterable[ArrayLike], loss_fn: LossFn
) -> Iterator[tuple[nnx.Module, jax.Array]]:
    """Yields the model and the loss after each batch."""
    for tokens in batches:
        model, optimizer, loss = train_step(model, optimizer, tokens, loss_fn)
        yield model, loss
