"""A mixture of experts in Flax NNX. Its parts have the names that they have in transformers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from fusedjax._base.axes import Axes
from fusedjax._base.dtypes import wide_dtype
from fusedjax._flax import experts
from fusedjax._runtime.implementation import Implementation
from fusedjax.nnx.mlp import GatedMLP
from fusedjax.ops.linear.float8 import checked_dtype
from fusedjax.ops.mlp.api import Activation


class Experts(nnx.Module):
    """Holds `mixture_of_experts`'s two stacks of weights, and any `Adapter` of each."""

    def __init__(self, gate_up: jax.Array, down: jax.Array, matmul_dtype: Any = None) -> None:
        self.matmul_dtype = checked_dtype(matmul_dtype)
        self.gate_up_proj, self.down_proj = nnx.Param(gate_up), nnx.Param(down)
        self.gate_up_lora: Any = nnx.data(None)
        self.down_lora: Any = nnx.data(None)

    def __call__(self) -> tuple[Any, Any]:
        return self.gate_up_proj[...], self.down_proj[...]

    def options(self) -> dict[str, Any]:
        """Returns the op's options for the adapters and for float8."""
        held = {"gate_up_lora": self.gate_up_lora, "down_lora": self.down_lora}
        found = {name: each.factors() for name, each in held.items() if each is not None}
        return found | {"matmul_dtype": self.matmul_dtype}


class MixtureOfExperts(nnx.Module):
    """Sends each token to the gated MLPs that a linear router rates highest.

    Args:
        features: The size of the last axis, of both the input and the output.
        expert_features: The size between an expert's projections.
        num_experts: How many experts there are.
        top_k: How many of them each token takes.
        normalize: Whether a token's weights add up to 1. If not, they are the router's
            probabilities among all the experts.
        shared_features: The width of one more expert that every token takes, times a sigmoid gate.
        activation: `"silu"`, or `"gelu"` with the tanh approximation.
        dtype: As in `nnx.Linear`. The router's logits are never rounded to it.
        param_dtype: Likewise.
        kernel_init: Likewise. For the experts it gets a shape with three axes.
        matmul_dtype: `jnp.float8_e4m3fn` to run the routed experts' products in float8.
        axes: How the tokens and experts are split over a mesh, if the arrays' types do not say.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.
        rngs: For the parameters.

    Examples:
        >>> layer = MixtureOfExperts(8, 16, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
        >>> output, routing = layer(jnp.ones((3, 8)), return_routing=True)
        >>> output.shape, routing.expert_ids.shape
        ((3, 8), (3, 2))
    """

    def __init__(
        self,
        features: int,
        expert_features: int,
        *,
        num_experts: int,
        top_k: int,
        normalize: bool = True,
        shared_features: int | None = None,
        activation: Activation = "silu",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        matmul_dtype: DTypeLike | None = None,
        axes: Axes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.expert_features = features, expert_features
        self.num_experts, self.top_k, self.normalize = num_experts, top_k, normalize
        self.shared_features, self.activation, self.dtype = shared_features, activation, dtype
        self.axes, self.implementation = axes, implementation
        experts.check_options(self)
        matrix, stack = experts.initializers(kernel_init)
        shared: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear: Any = functools.partial(nnx.Linear, use_bias=False, kernel_init=matrix, **shared)
        wide = wide_dtype(dtype or param_dtype)
        self.gate = linear(features, num_experts, preferred_element_type=wide)
        shapes = (features, 2 * expert_features), (expert_features, features)
        gate_up, down = (stack(rngs.params(), (num_experts, *x), param_dtype) for x in shapes)
        self.experts = Experts(gate_up, down, matmul_dtype)
        if shared_features is not None:
            options: dict[str, Any] = {"axes": axes, "implementation": implementation, **shared}
            self.shared_expert = GatedMLP(
                features, shared_features, activation=activation, kernel_init=matrix, **options
            )
            self.shared_expert_gate = linear(features, 1)

    def __call__(
        self,
        x: ArrayLike,
        *,
        where: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        return_routing: bool = False,
    ) -> Any:
        """Maps `[..., features]` to the same shape.

        Args:
            x: The input.
            where: Booleans, `[...]`. A false token is padding, which takes no expert and gives 0.
            expert_ids: Choices to replay, `[..., top_k]`. Their weights are computed afresh. A
                token whose ids are all negative chooses for itself.
            return_routing: Whether to also return the router's `logits` and `expert_ids`.
        """
        return experts.call(self, x, where, expert_ids, return_routing, **self.experts.options())
