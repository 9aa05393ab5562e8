"""The loss that keeps a router from favouring a few experts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusedjax._base import checks, shard, tokens, varying
from fusedjax._base.axes import Axes, among
from fusedjax._base.dtypes import wide_dtype
from fusedjax.ops.moe.api import checked_ids
from fusedjax.parallel._placement import Placement


def expert_load(
    expert_ids: ArrayLike,
    num_experts: int,
    *,
    where: ArrayLike | None = None,
    axes: Axes | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Counts the choices of each expert, and the tokens that made them.

    The arguments are those of `load_balancing_loss`. To get a whole batch's load, add up those of
    its micro-batches.

    Returns:
        The choices, `[num_experts]`, and the tokens, both int32.

    Examples:
        >>> choices, count = expert_load(jnp.array([[0, 2], [2, 2], [-1, -1]]), 3)
        >>> choices.tolist(), int(count)
        ([1, 0, 3], 2)
    """
    experts = checks.size("num_experts", num_experts)
    ids = checks.integer_array("expert_ids", expert_ids)
    ids = checked_ids(ids, experts, ids.shape[:-1])
    return _load(ids, experts, _counted(ids, where), axes)


def load_balancing_loss(
    router_logits: ArrayLike,
    expert_ids: ArrayLike,
    *,
    where: ArrayLike | None = None,
    load: tuple[ArrayLike, ArrayLike] | None = None,
    axes: Axes | None = None,
) -> jax.Array:
    """Returns `experts * sum(choices_a_token * mean_probability)`, which is `k` at its balance.

    All the leading axes are pooled, the layers' too, as in transformers.

    Args:
        router_logits: `[..., experts]`, such as a model's `routing.logits`.
        expert_ids: `[..., k]`. A token whose ids are all negative is padding, and does not count.
        where: Which tokens count. It may lack the first axes, so one mask serves every layer.
        load: For a micro-batch, the whole batch's `expert_load`. The micro-batches' losses and
            gradients then add up to the whole batch's.
        axes: Inside `shard_map`, the mesh axes that split the tokens.

    Returns:
        A number, in float32 unless the logits are float64. It is 0 if no token counts.

    Examples:
        >>> float(load_balancing_loss(jnp.zeros((2, 2)), jnp.array([[0], [1]])))
        1.0
    """
    logits = checks.feature_array("router_logits", router_logits)
    experts, wide = logits.shape[-1], wide_dtype(logits.dtype)
    ids = checked_ids(expert_ids, experts, logits.shape[:-1])
    counted = _counted(ids, where)
    choices, count = _load(ids, experts, counted, axes) if load is None else _checked(load, experts)
    probabilities = tokens.keep(counted, jax.nn.softmax(tokens.keep(counted, logits).astype(wide)))
    total = _over_shards(probabilities.sum(range(counted.ndim)), axes)
    count = jnp.maximum(count, 1).astype(wide)
    loss = experts * ((choices / count) * (total / count)).sum()
    is_wrong = _over_shards((counted & (ids >= experts).any(-1)).sum(), axes) > 0
    return jnp.where(is_wrong, jnp.nan, loss)


def _counted(ids: jax.Array, where: Any) -> jax.Array:
    has_expert = (ids >= 0).any(-1)
    if where is None:
        return has_expert
    mask = checks.as_array("where", where)
    if mask.ndim <= has_expert.ndim:
        mask = jax.lax.broadcast_to_rank(mask, has_expert.ndim)
    return has_expert & tokens.mask(mask, has_expert.shape)


def _load(ids: jax.Array, experts: int, counted: jax.Array, axes: Axes | None) -> Any:
    chosen = jax.nn.one_hot(jnp.where(counted[..., None], ids, -1), experts, dtype=jnp.int32)
    totals = chosen.sum(range(ids.ndim), jnp.int32), counted.sum(dtype=jnp.int32)
    return _over_shards(totals, axes)


def _over_shards(tree: Any, axes: Axes | None) -> Any:
    """Outside `shard_map`, a sum is already that of all the shards."""
    names = Placement.of(axes, tree).role("batch", "sequence")
    return shard.psum(tree, among(names, varying.axes_of(tree)))


def _checked(load: Any, experts: int) -> tuple[jax.Array, ...]:
    arrays = (
        tuple(checks.as_array("load", each) for each in load) if type(load) in (tuple, list) else ()
    )
    if [each.shape for each in arrays] != [(experts,), ()]:
        raise ValueError(
            f"`load` must be the choices of {experts} experts and a count of tokens. Received "
            f"{checks.describe(load)} of {[each.shape for each in arrays]}. Pass what "
            "`expert_load` returns."
        )
    return arrays
