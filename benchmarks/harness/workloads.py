"""The inputs and the JAX programs that are timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fusedjax

Loss = Callable[..., Any]


class Shape(NamedTuple):
    """The size of a head, and of the batch that goes through it."""

    features: int
    vocab: int
    tokens: int = 16_384

    def __str__(self) -> str:
        return f"H={self.features}, V={self.vocab:,}"


SHAPES = (Shape(4096, 128_256), Shape(2048, 151_936), Shape(1024, 248_320))
LOGITS_SHAPE = (8192, 151_936)
# Timings use a freshly initialised kernel. A trained model's logits have a spread of about 3.
INITIAL_DEVIATION, TRAINED_SPREAD = 0.02, 3.0


def make_inputs(shape: Shape, kernel_deviation: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns normal bfloat16 hidden states, an `[H, V]` kernel and uniform labels."""
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    hidden = normal(keys[0], (shape.tokens, shape.features), 1.0)
    kernel = normal(keys[1], (shape.features, shape.vocab), kernel_deviation)
    return hidden, kernel, jax.random.randint(keys[2], (shape.tokens,), 0, shape.vocab)


@jax.jit(static_argnums=1)
def normal(key: jax.Array, shape: tuple[int, ...], deviation: float) -> jax.Array:
    """Draws in float32, since a bfloat16 draw takes only a few hundred values."""
    return (jax.random.normal(key, shape) * deviation).astype(jnp.bfloat16)


def with_gradients(loss: Loss, count: int) -> Loss:
    """Returns the forward and backward pass of `loss`, by its first `count` arguments."""

    def both(*arrays: jax.Array) -> Any:
        value, pull_back = jax.vjp(lambda *first: loss(*first, *arrays[count:]), *arrays[:count])
        cotangent = jax.tree.map(lambda out: jnp.full_like(out, 1 / out.size), value)
        # Without it, XLA would fuse the two passes as no real model allows.
        value, pull_back, cotangent = jax.lax.optimization_barrier((value, pull_back, cotangent))
        return value, *pull_back(cotangent)

    return both


def floor(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> Any:
    """The three bare matmuls that any exact loss needs: the logits and two gradients."""
    logits = jax.lax.optimization_barrier(hidden @ kernel)
    return logits @ kernel.T, hidden.T @ logits


def optax_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """What a JAX user writes today."""
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), labels
    ).mean()


def whole_logits(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    """The same, from the hidden states."""
    return optax_cross_entropy(hidden @ kernel, labels)


def on_head(function: Loss, is_tied: bool, **options: Any) -> Loss:
    """Returns one of fusedjax's linear losses as a function of bare weights."""
    make_head = fusedjax.Head.tied if is_tied else fusedjax.Head
    return lambda hidden, weights, labels: function(hidden, make_head(weights), labels, **options)
