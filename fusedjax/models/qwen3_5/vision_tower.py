"""Qwen3.5's vision tower in Flax NNX. Modules have the names that they have in transformers."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.sequences import sequence_ends, sequence_starts
from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common.parts import Parts
from fusedjax.models._common.remat import rematerialised
from fusedjax.models._common.sharded_attention import attend
from fusedjax.models._common.sharding import keep_split
from fusedjax.models.qwen3_5.config import VisionConfig
from fusedjax.models.qwen3_5.vision_inputs import Vision
from fusedjax.nnx import LayerNorm
from fusedjax.ops.rope.api import rope


class _Frames(NamedTuple):
    """Each patch's row and column, `[2, batch, patches]`, and its frame's first and last patch."""

    coordinates: jax.Array
    starts: jax.Array
    ends: jax.Array


class PatchEmbedding(nnx.Module):
    """A convolution that takes one step for each patch, and so is a matrix product."""

    def __init__(self, config: VisionConfig, parts: Parts) -> None:
        patches = config.patches
        # Like every kernel it is PyTorch's transposed, so its axes are width, height and time.
        size = patches.patch_size, patches.patch_size, patches.temporal_patch_size
        self.proj = nnx.Conv(
            patches.in_channels,
            config.hidden_size,
            size,
            size,
            kernel_init=parts.initializer,
            **parts.options,
        )

    def __call__(self, patches: jax.Array) -> jax.Array:
        assert self.proj.bias is not None
        arrays = patches, jax.lax.collapse(self.proj.kernel[...].T, 1), self.proj.bias[...]
        patches, kernel, bias = (each.astype(self.proj.dtype) for each in arrays)
        return patches @ kernel.T + bias[None, None]


class VisionAttention(nnx.Module):
    """Attention among all of a frame's patches. Half of each head turns by row, half by column."""

    implementation: Implementation = None

    def __init__(self, config: VisionConfig, parts: Parts) -> None:
        self.heads, self.theta, self.axes = config.num_heads, config.rope_theta, parts.axes
        self.qkv = parts.linear(config.hidden_size, 3 * config.hidden_size, use_bias=True)
        self.proj = parts.linear(config.hidden_size, config.hidden_size, use_bias=True)

    def __call__(self, x: jax.Array, frames: _Frames) -> jax.Array:
        head_dim = x.shape[-1] // self.heads
        query, key, value = (
            keep_split(
                self.axes,
                each.reshape(*x.shape[:2], self.heads, head_dim),
                "batch",
                "sequence",
                "heads",
            )
            for each in jnp.split(self.qkv(x).astype(x.dtype), 3, axis=-1)
        )
        pairs = head_dim // 4
        frequencies = np.tile(self.theta ** -(np.arange(pairs) / pairs), 2)
        query, key = (
            rope(
                each,
                frames.coordinates,
                frequencies=frequencies,
                sections=(pairs, pairs),
                axes=self.axes,
            )
            for each in (query, key)
        )
        output = attend(
            self.axes,
            *(query, key, value),
            starts=frames.starts,
            ends=frames.ends,
            implementation=self.implementation,
        )
        return self.proj(jax.lax.collapse(output, 2))


class VisionMLP(nnx.Module):
    """Two projections around a GELU. The merger's is exact, and a block's is the tanh form."""

    def __init__(self, sizes: tuple[int, int, int], parts: Parts, is_exact: bool) -> None:
        self.is_exact = is_exact
        self.linear_fc1 = parts.linear(*sizes[:2], use_bias=True)
        self.linear_fc2 = parts.linear(*sizes[1:], use_bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x), approximate=not self.is_exact))


class VisionBlock(nnx.Module):
    """Attention and then the MLP, each normalised before and added to the residual after."""

    def __init__(self, config: VisionConfig, parts: Parts) -> None:
        size, self.axes = config.hidden_size, parts.axes
        self.norm1, self.attn = _norm(config, parts), VisionAttention(config, parts)
        self.norm2 = _norm(config, parts)
        self.mlp = VisionMLP((size, config.intermediate_size, size), parts, is_exact=False)

    def __call__(self, x: jax.Array, frames: _Frames) -> jax.Array:
        x += self.attn(self.norm1(x), frames).astype(x.dtype)
        x += self.mlp(self.norm2(x)).astype(x.dtype)
        return keep_split(self.axes, x, "batch", "sequence")


class PatchMerger(VisionMLP):
    """Turns each square of neighbouring patches into one token's embedding."""

    def __init__(self, config: VisionConfig, parts: Parts) -> None:
        self.square = config.patches.spatial_merge_size**2
        size = self.square * config.hidden_size
        super().__init__((size, size, parts.config.hidden_size), parts, is_exact=True)
        self.norm = _norm(config, parts)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, patches, size = x.shape
        return super().__call__(
            self.norm(x).reshape(batch, patches // self.square, self.square * size)
        )


class VisionTower(nnx.Module):
    """Embeds all of a row's frames as one packed row of patches."""

    def __init__(self, config: VisionConfig, parts: Parts) -> None:
        self.axes, self.patch_format = parts.axes, config.patches
        self.patch_embed = PatchEmbedding(config, parts)
        self.pos_embed = nnx.Embed(
            config.num_position_embeddings,
            config.hidden_size,
            embedding_init=parts.initializer,
            dtype=wide_dtype(parts.dtype),  # Each entry's gradient has many terms.
            param_dtype=parts.param_dtype,
            rngs=parts.rngs,
        )
        self.blocks = nnx.List(VisionBlock(config, parts) for _ in range(config.depth))
        self.merger = PatchMerger(config, parts)

    def __call__(self, vision: Vision, *, remat: bool = False) -> jax.Array:
        """Returns `[batch, squares, features]`."""
        x = self.patch_embed(keep_split(self.axes, vision.patches, "batch", "sequence"))
        x += self._position_embeddings(vision).astype(x.dtype)
        x = keep_split(self.axes, x, "batch", "sequence")
        bounds = sequence_starts(vision.frames), sequence_ends(vision.frames)
        frames = _Frames(jnp.moveaxis(vision.coordinates, 2, 0), *bounds)
        for block in self.blocks:
            x = (rematerialised(block) if remat else block)(x, frames)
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


def _norm(config: VisionConfig, parts: Parts) -> LayerNorm:
    return LayerNorm(config.hidden_size, epsilon=1e-6, axes=parts.axes, **parts.options)
