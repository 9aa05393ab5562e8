"""What a call asks of a model's routers, and what they answer."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from fusedjax._base import checks
from fusedjax._flax.experts import Routing
from fusedjax.models._common.config import DecoderConfig
from fusedjax.ops.moe.api import checked_ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoutingRequest:
    """`expert_ids` are the choices to replay, `[..., length, layers, k]`."""

    expert_ids: jax.Array | None = None
    is_returned: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def checked(
        cls, config: DecoderConfig, shape: tuple[int, ...], expert_ids: Any, return_routing: Any
    ) -> Self:
        """Checks a call's arguments, for tokens of this shape."""
        checks.flag("return_routing", return_routing)
        layers = len(config.expert_layers)
        if not layers and (return_routing or expert_ids is not None):
            raise ValueError(
                "`return_routing` and `expert_ids` need a model with experts. This is a "
                f"{config.architecture} without any. Leave them out."
            )
        if expert_ids is None:
            return cls(None, return_routing)
        ids = checks.integer_array("expert_ids", expert_ids)
        if ids.shape != (wanted := (layers, *shape, config.num_experts_per_tok)):
            raise ValueError(
                f"`expert_ids` must be [layers, ..., length, k], which is {wanted} here. Received "
                f"shape {ids.shape}. Pass an earlier call's, and slice its rows along axis 1."
            )
        ids = checked_ids(ids, config.num_experts, ids.shape[:-1])
        return cls(jnp.moveaxis(ids, 0, -2), return_routing)

    def ids_as(self, change: Callable[[jax.Array], jax.Array]) -> jax.Array | None:
        return None if self.expert_ids is None else change(self.expert_ids)

    def answer(self, found: list[Routing], change: Callable[[jax.Array], jax.Array]) -> Any:
        """Returns the layers' routings as one, if that was asked for, laid out by `change`."""
        if not self.is_returned:
            return None
        # `change` fills with 0, which for an id is an expert.
        logits = jnp.stack([change(each.logits) for each in found])
        return Routing(logits, jnp.stack([change(each.expert_ids + 1) - 1 for each in found]))
