"""Qwen3.5's vision tower in Flax NNX. Modules have the names that they have in transformers."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common.layers.factory import LayerFactory
from fusedjax.models._common.layers.remat import Remat, layer_runner
from fusedjax.models._common.sharding import keep_split
from fusedjax.models.qwen3_5.config import VisionConfig
from fusedjax.models.qwen3_5.vision_inputs import Vision
from fusedjax.nnx import LayerNorm
from fusedjax.ops.attention.api import attention
from fusedjax.ops.rope.api import rope


class PatchEmbedding(nnx.Module):
    """A convolution that takes one step for each patch, and so is a matrix product."""

    def __init__(self, config: VisionConfig, factory: LayerFactory) -> None:
        patches = config.patches
        # Like every kernel it is PyTorch's transposed, so its axes are width, height and time.
        size = patches.patch_size, patches.patch_size, patches.temporal_patch_size
        options: dict[str, Any] = factory.options | {"kernel_init": factory.initializer}
        self.proj = nnx.Conv(patches.in_channels, config.hidden_size, size, size, **options)

    def __call__(self, patches: jax.Array) -> jax.Array:
        assert self.proj.bias is not None
        arrays = patches, jax.lax.collapse(self.proj.kernel[...].T, 1), self.proj.bias[...]
        patches, kernel, bias = (each.astype(self.proj.dtype) for each in arrays)
        return patches @ kernel.T + bias[None, None]


class VisionAttention(nnx.Module):
    """Attention among all of a frame's patches. Half of each head turns by row, half by column."""

    implementation: Implementation = None

    def __init__(self, config: VisionConfig, factory: LayerFactory) -> None:
        self.heads, self.theta, self.axes = config.num_heads, config.rope_theta, factory.axes
        self.qkv = factory.linear(config.hidden_size, 3 * config.hidden_size, use_bias=True)
        self.proj = factory.linear(config.hidden_size, config.hidden_size, use_bias=True)

    def __call__(self, x: jax.Array, coordinates: jax.Array, frames: jax.Array) -> jax.Array:
        """Takes each patch's row and column, `[2, batch, patches]`, and the number of its frame."""
        head_dim = x.shape[-1] // self.heads
        shape, roles = (*x.shape[:2], self.heads, head_dim), ("batch", "sequence", "heads")
        projected = jnp.split(self.qkv(x).astype(x.dtype), 3, axis=-1)
        query, key, value = (keep_split(self.axes, t.reshape(shape), *roles) for t in projected)
        pairs = head_dim // 4
        frequencies = np.tile(self.theta ** -(np.arange(pairs) / pairs), 2)
        turn = partial(rope, frequencies=frequencies, sections=(pairs, pairs), axes=self.axes)
        query, key = turn(query, coordinates), turn(key, coordinates)
        options: dict[str, Any] = {"axes": self.axes, "implementation": self.implementation}
        output = attention(query, key, value, causal=False, segment_ids=frames, **options)
        return self.proj(jax.lax.collapse(output, 2))


class VisionMLP(nnx.Module):
    """Two projections around a GELU. The merger's is exact, and a block's is the tanh form."""

    def __init__(self, sizes: tuple[int, int, int], factory: LayerFactory, is_exact: bool) -> None:
        self.is_exact = is_exact
        self.linear_fc1 = factory.linear(*sizes[:2], use_bias=True)
        self.linear_fc2 = factory.linear(*sizes[1:], use_bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x), approximate=not self.is_exact))


class VisionBlock(nnx.Module):
    """Attention and then the MLP, each normalised before and added to the residual after."""

    def __init__(self, config: VisionConfig, factory: LayerFactory) -> None:
        size, self.axes = config.hidden_size, factory.axes
        self.norm1, self.attn = _norm(config, factory), VisionAttention(config, factory)
        self.norm2 = _norm(config, factory)
        self.mlp = VisionMLP((size, config.intermediate_size, size), factory, is_exact=False)

    def __call__(self, x: jax.Array, coordinates: jax.Array, frames: jax.Array) -> jax.Array:
        x += self.attn(self.norm1(x), coordinates, frames).astype(x.dtype)
        x += self.mlp(self.norm2(x)).astype(x.dtype)
        return keep_split(self.axes, x, "batch", "sequence")


class PatchMerger(VisionMLP):
    """Turns each square of neighbouring patches into one token's embedding."""

    def __init__(self, config: VisionConfig, factory: LayerFactory) -> None:
        self.square = config.patches.spatial_merge_size**2
        size = self.square * config.hidden_size
        super().__init__((size, size, factory.config.hidden_size), factory, is_exact=True)
        self.norm = _norm(config, factory)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, patches, size = x.shape
        squares = self.norm(x).reshape(batch, patches // self.square, self.square * size)
        return super().__call__(squares)


class VisionTower(nnx.Module):
    """Embeds all of a row's frames as one packed row of patches."""

    def __init__(self, config: VisionConfig, factory: LayerFactory) -> None:
        self.axes, self.patch_format = factory.axes, config.patches
        self.patch_embed = PatchEmbedding(config, factory)
        self.pos_embed = factory.embed(config.num_position_embeddings, config.hidden_size)
        self.blocks = nnx.List(VisionBlock(config, factory) for _ in range(config.depth))
        self.merger = PatchMerger(config, factory)

    def __call__(self, vision: Vision, *, remat: Remat = False) -> jax.Array:
        """Returns `[batch, squares, features]`."""
        x = self.patch_embed(keep_split(self.axes, vision.patches, "batch", "sequence"))
        x += self._position_embeddings(vision).astype(x.dtype)
        x = keep_split(self.axes, x, "batch", "sequence")
        coordinates = jnp.moveaxis(vision.coordinates, 2, 0)
        run = layer_runner(remat)
        for block in self.blocks:
            x = run(block, x, coordinates, vision.frames)
        return self.merger(x)

    def _position_embeddings(self, vision: Vision) -> jax.Array:
        """Stretches the square table over each frame, corner to corner, and reads it bilinearly."""
        side, steps = math.isqrt(self.pos_embed.num_embeddings), jnp.maximum(vision.grids - 1, 1)
        before, remainder = jnp.divmod(vision.coordinates * (side - 1), steps)
        share = remainder.astype(self.pos_embed.dtype) / steps
        ends = (before, 1 - share), (jnp.minimum(before + 1, side - 1), share)
        terms = (
            self.pos_embed(rows[..., 0] * side + columns[..., 1]) * down[..., :1] * across[..., 1:]
            for rows, down in ends
            for columns, across in ends
        )
        return sum(terms, jnp.zeros((), share.dtype))


def _norm(config: VisionConfig, factory: LayerFactory) -> LayerNorm:
    return LayerNorm(config.hidden_size, epsilon=1e-6, axes=factory.axes, **factory.options)
