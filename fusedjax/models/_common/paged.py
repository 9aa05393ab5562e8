"""An attention layer's state inside `generate`, and its two uses on each device's part."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from fusedjax._base import varying
from fusedjax._base.axes import Axes
from fusedjax._runtime.implementation import Implementation, would_gather
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.ops.decoding import xla
from fusedjax.ops.decoding.api import choose_decoding, decoding_attention
from fusedjax.ops.decoding.pages import Extras, Options, Pool, Tables
from fusedjax.parallel._placement import Placement
from fusedjax.parallel._ulysses import repeat_heads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Paged:
    """A pool of pages. Each shard of the batch has its own part, and counts pages from its start.

    Attributes:
        places: While prompts are stored, where each token goes or -1, `[rows, length]`.
        tables: During a decoding step, where each row's tokens lie.
    """

    pool: Pool
    page: int = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})
    places: jax.Array | None = None
    tables: Tables | None = None

    def at_rest(self) -> Self:
        return dataclasses.replace(self, places=None, tables=None)

    def filled(self, axes: Axes | None, key: jax.Array, value: jax.Array) -> Self:
        """Stores the prompts' keys and values, `[rows, length, key_heads, head_dim]`."""

        def local(pool: Pool, *arrays: jax.Array) -> Pool:
            pool, arrays = varying.alike((pool, arrays))
            return xla.store(pool, *(jax.lax.collapse(each, 0, 2) for each in arrays))

        new = (repeat_heads(each, self.pool.keys.shape[1], 2) for each in (key, value))
        per_token = [(each, ("batch", None, "heads")) for each in new]
        arrays = (self.pool, _PER_HEAD), (self.places, ("batch",)), *per_token
        return dataclasses.replace(self, pool=_on_each_device(axes, local, *arrays))

    def stepped(
        self,
        axes: Axes | None,
        implementation: Implementation,
        heads: list[jax.Array],
        extras: Extras,
        **options: Any,
    ) -> tuple[jax.Array, Self]:
        """Returns the new tokens' output, `[slots, 1, features]`, and the state that holds them.

        `heads` has the queries, keys and values, each `[slots, 1, heads, head_dim]`. If no mesh
        splits the heads, it may have one array with all three.
        """
        _, key_heads, head_dim = self.pool.keys.shape
        is_blind = Placement.of(None, heads, remembered=axes).is_blind
        choice = choose_decoding(
            implementation, heads[0].dtype, head_dim, *[would_gather()] * is_blind
        )
        static = Options(self.page, window=self.window, **options)

        def local(pool: Pool, heads: list[jax.Array], sinks: Any, *rest: Any) -> Any:
            tables, turns, scales = rest
            projected = jax.lax.collapse(jnp.concatenate(heads, axis=1), 1)
            extras = Extras._make((*scales, turns, sinks))
            return decoding_attention(choice, static, projected, pool, tables, extras)

        heads = [heads[0][:, 0], *(repeat_heads(each[:, 0], key_heads, 1) for each in heads[1:])]
        output, pool = _on_each_device(
            axes,
            local,
            *((self.pool, _PER_HEAD), (heads, _PER_HEAD), (extras.sinks, ("heads",))),
            *((self.tables, ("batch",)), (extras.turns, ("batch",)), (extras[:2], ())),
        )
        return output[:, None], dataclasses.replace(self, pool=pool)


_PER_HEAD = "batch", "heads"


def _on_each_device(axes: Axes | None, function: Any, *arguments: tuple[Any, Any]) -> Any:
    """Each argument comes with the roles of its first axes. The results have `_PER_HEAD`."""
    trees = [tree for tree, _ in arguments]
    mesh = ModelMesh.of(axes, trees)
    if mesh is None:
        return function(*trees)
    dims = functools.partial(map, mesh.names)
    if not mesh.placement.opens(tuple(dims(_PER_HEAD))):
        return function(*trees)
    splits = [tuple(dims(roles)) for _, roles in arguments]
    return mesh.placement.map(function, trees, splits, mesh.placement.spec(splits[0]))
