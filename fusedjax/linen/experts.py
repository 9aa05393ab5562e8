"""A mixture of experts in Flax Linen."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base.axes import Axes
from fusedjax._base.dtypes import wide_dtype
from fusedjax._flax import experts
from fusedjax._runtime.implementation import Implementation
from fusedjax.linen.mlp import GatedMLP
from fusedjax.ops.linear.float8 import checked_dtype
from fusedjax.ops.mlp.api import Activation

_option = functools.partial(dataclasses.field, kw_only=True)


class _Experts(nn.Module):
    shape: tuple[int, int, int]
    initializer: Initializer
    param_dtype: DTypeLike

    @nn.compact
    def __call__(self) -> tuple[jax.Array, ...]:
        count, features, width = self.shape
        shapes = {
            "gate_up_proj": (count, features, 2 * width),
            "down_proj": (count, width, features),
        }
        return tuple(self.param(x, self.initializer, shapes[x], self.param_dtype) for x in shapes)


class MixtureOfExperts(nn.Module):
    """Sends each token to the gated MLPs that a linear router rates highest.

    The fields, the call and the parameters' names are those of `fusedjax.nnx.MixtureOfExperts`.

    Examples:
        >>> layer = MixtureOfExperts(8, 16, num_experts=4, top_k=2)
        >>> sorted(layer.init(jax.random.key(0), jnp.ones((3, 8)))["params"])
        ['experts', 'gate']
    """

    features: int
    expert_features: int
    num_experts: int = _option()
    top_k: int = _option()
    normalize: bool = _option(default=True)
    shared_features: int | None = _option(default=None)
    activation: Activation = _option(default="silu")
    dtype: DTypeLike | None = _option(default=None)
    param_dtype: DTypeLike = _option(default=jnp.float32)
    kernel_init: Initializer | None = _option(default=None)
    matmul_dtype: DTypeLike | None = _option(default=None)
    axes: Axes | None = _option(default=None)
    implementation: Implementation = _option(default=None)

    def __post_init__(self) -> None:
        experts.check_options(self)
        checked_dtype(self.matmul_dtype)
        super().__post_init__()

    def setup(self) -> None:
        matrix, stack = experts.initializers(self.kernel_init)
        shared: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        dense: Any = functools.partial(nn.Dense, use_bias=False, kernel_init=matrix, **shared)
        wide = wide_dtype(self.dtype or self.param_dtype)
        unrounded = functools.partial(jax.lax.dot_general, preferred_element_type=wide)
        self.gate = dense(self.num_experts, dot_general=unrounded)
        shape = self.num_experts, self.features, self.expert_features
        self.experts = _Experts(shape, stack, self.param_dtype)
        if self.shared_features is not None:
            shared |= {
                name: getattr(self, name) for name in ("activation", "axes", "implementation")
            }
            self.shared_expert = GatedMLP(
                self.features, self.shared_features, kernel_init=matrix, **shared
            )
            self.shared_expert_gate = dense(1)

    def __call__(
        self,
        x: ArrayLike,
        *,
        where: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        return_routing: bool = False,
    ) -> Any:
        """Maps `[..., features]` to the same shape."""
        return experts.call(
            self, x, where, expert_ids, return_routing, matmul_dtype=self.matmul_dtype
        )
