"""Small models learn the same with our layers as with Flax's, from the same weights and batches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fusedjax
from fusedjax import nnx as fused
from fusedjax._runtime import hardware
from tests.flax_layers.test_checkpoints import NnxMLP

STEPS = 200
# The interpreter takes too long for them all. Compiled kernels and XLA run every step.
INTERPRETED_STEPS = 10
VOCAB, WIDTH, HEADS, LENGTH = 16, 16, 2, 8


def plain_rope(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10_000.0 ** (-np.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Llama(nnx.Module):
    """One decoder layer. Without an implementation, it uses nothing of ours."""

    def __init__(self, implementation, rngs):
        norm, mlp, self.rope = nnx.RMSNorm, NnxMLP, plain_rope
        if implementation:
            norm, mlp, self.rope = (
                functools.partial(each, implementation=implementation)
                for each in (fused.RMSNorm, fused.GatedMLP, fusedjax.rope)
            )
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.norms = nnx.List(norm(WIDTH, rngs=rngs) for _ in range(3))
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.mlp = mlp(WIDTH, 2 * WIDTH, rngs=rngs)
        self.lm_head = nnx.Linear(WIDTH, VOCAB, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        projected = self.qkv(self.norms[0](x)).reshape(*tokens.shape, 3 * HEADS, -1)
        query, key = jnp.split(self.rope(projected[:, :, :-HEADS], np.arange(LENGTH)), 2, 2)
        attended = jax.nn.dot_product_attention(
            query, key, projected[:, :, -HEADS:], is_causal=True
        )
        x += self.out(attended.reshape(x.shape))
        x += self.mlp(self.norms[1](x))
        return self.lm_head(self.norms[2](x))

    @staticmethod
    def batches(rng):
        """The label is the token before, which attention can find only by its position."""
        tokens = rng.integers(VOCAB, size=(STEPS, 8, LENGTH))
        return tokens, np.concatenate([tokens[..., :1], tokens[..., :-1]], -1)


class ConvNet(nnx.Module):
    def __init__(self, implementation, rngs):
        norm = nnx.GroupNorm
        if implementation:
            norm = functools.partial(fused.GroupNorm, implementation=implementation)
        self.convs = nnx.List(nnx.Conv(size, 8, (3, 3), rngs=rngs) for size in (1, 8))
        self.norms = nnx.List(norm(8, 2, rngs=rngs) for _ in range(2))
        self.classifier = nnx.Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = jax.nn.silu(norm(conv(x)))
        return self.classifier(x.mean((1, 2)))

    @staticmethod
    def batches(rng):
        """Four patterns under noise."""
        patterns, labels = rng.standard_normal((4, 4, 4, 1)), rng.integers(4, size=(STEPS, 2))
        images = patterns[labels] + 0.5 * rng.standard_normal((*labels.shape, 4, 4, 1))
        return images.astype(np.float32), labels


@functools.cache
def losses(kind, implementation, steps=STEPS):
    # Flax's weights for both, so that this does not rest on equal initialisers.
    start = nnx.state(nnx.jit(lambda: kind(None, nnx.Rngs(jax.random.key(0, impl="rbg"))))())
    graph = nnx.graphdef(nnx.eval_shape(lambda: kind(implementation, nnx.Rngs(0))))
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))

    def loss(parameters, inputs, labels):
        logits = nnx.merge(graph, parameters)(inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry, batch):
        parameters, moments = carry
        value, gradients = jax.value_and_grad(loss)(parameters, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), moments), value

    batches = [each[:steps] for each in kind.batches(np.random.default_rng(0))]
    train = jax.jit(lambda start: jax.lax.scan(step, (start, optimizer.init(start)), batches)[1])
    return np.asarray(train(start))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Llama, ConvNet])
def test_the_loss_curve_matches_flax(kind, implementation):
    is_interpreted = implementation == "triton" and hardware.interpreter_requested()
    steps = INTERPRETED_STEPS if is_interpreted else STEPS
    actual, expected = losses(kind, implementation, steps), losses(kind, None)[:steps]
    gaps = np.abs(actual / expected - 1)
    # Training amplifies rounding, so the first steps can be held to much less.
    assert gaps[:INTERPRETED_STEPS].max() < 2e-5
    assert gaps.max() < 2e-3
    whole_curve = losses(kind, None) if is_interpreted else actual
    assert whole_curve[-20:].mean() < whole_curve[0] / 5
