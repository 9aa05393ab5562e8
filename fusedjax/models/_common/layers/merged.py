"""Projections of one input as a single matmul, which a decoding step has few rows for."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax._base.axes import Axes
from fusedjax._runtime.implementation import Implementation
from fusedjax.models._common.adapters import base_and_adapters, factors, is_float8
from fusedjax.ops.linear import few_rows, float8
from fusedjax.ops.linear.api import ProjectionCall
from fusedjax.ops.linear.few_rows import RANK_STEP, Parts, SideBySide
from fusedjax.ops.linear.nf4 import NF4


class MergedProjections(nnx.Module):
    """Holds a copy of the weights side by side, and likewise of their adapters.

    An adapter is not added to its weights, since 16 bits would round a small update away.
    """

    def __init__(
        self,
        layers: list[nnx.Module],
        dtype: np.dtype,
        axes: Axes | None,
        implementation: Implementation,
    ) -> None:
        self.dtype, self.axes, self.implementation = dtype, axes, implementation
        bases, adapters = zip(*map(base_and_adapters, layers), strict=True)
        columns = (0, *itertools.accumulate(each.kernel.shape[1] for each in bases))
        firsts, seconds, ranks = [], [], [0]
        for (start, end), own in zip(itertools.pairwise(columns), adapters, strict=True):
            ranks.append(ranks[-1])
            for first, second in map(factors, own):
                spare = 0, -len(second) % RANK_STEP
                firsts.append(jnp.pad(first, ((0, 0), spare)))
                seconds.append(jnp.pad(second, (spare, (start, columns[-1] - end))))
                ranks[-1] += len(seconds[-1])
        self.parts = Parts(columns, tuple(ranks))

        def joined(arrays: list[Any], axis: int) -> Any:
            if arrays and isinstance(arrays[0], NF4):
                return jax.tree.map(lambda *each: jnp.concatenate(each, axis), *arrays)
            return jnp.concatenate([x.astype(dtype) for x in arrays], axis) if arrays else None

        biases = [jnp.zeros(x.kernel.shape[1]) if x.bias is None else x.bias[...] for x in bases]
        has_bias = any(each.bias is not None for each in bases)
        kernel = joined([each.kernel[...] for each in bases], 1)
        if is_float8(bases[0]):
            kernel = float8.Rounded.of(kernel.T)
        arrays = kernel, joined(firsts, 1), joined(seconds, 0), joined(biases * has_bias, 0)
        self.arrays = nnx.Variable(SideBySide(*arrays))

    def __call__(self, x: jax.Array, is_gated: bool = False) -> jax.Array:
        x, arrays = x.astype(self.dtype), self.arrays.get_value()
        call = ProjectionCall(self.axes, self.implementation, x, arrays)
        parts = self.parts._replace(is_gated=is_gated)
        return call.run(lambda *each: [few_rows.project(call.choice, parts, *each)], x, arrays)[0]


class MergedPart(nnx.Module):
    """Stands in for one of the projections."""

    def __init__(self, whole: MergedProjections, index: int) -> None:
        self.whole, self.index = whole, index

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.call_with(x, [self])[0]

    def call_with(self, x: jax.Array, parts: list[Self]) -> list[jax.Array]:
        """Returns the outputs of these parts of the same whole."""
        outputs = jnp.split(self.whole(x), self.whole.parts.columns[1:-1], axis=-1)
        return [outputs[each.index] for each in parts]


class MergedMLP(nnx.Module):
    """Stands in for a `GatedMLP` with SiLU."""

    def __init__(self, gate_up: MergedProjections, down: MergedProjections) -> None:
        self.gate_up, self.down = gate_up, down

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.gate_up(x, is_gated=True))
