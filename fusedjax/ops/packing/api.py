"""`pack`, which runs on the host, and its result."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.trees import Trees
from fusedjax._runtime.implementation import Implementation, choose, would_gather
from fusedjax.ops.packing import host_inputs
from fusedjax.ops.packing.bundles import Bundle, fill_rows, least_length
from fusedjax.ops.packing.copies import take
from fusedjax.ops.packing.sequences import find_leaves, find_sequences
from fusedjax.parallel._placement import Placement, typed_dims


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """A batch as rows of prefix trees. `pack` makes one.

    It is a pytree of arrays, so a jitted function takes it as an argument, and compiles again
    only if their shapes change. A row's trees are laid out depth first, and its padding comes
    last. For micro-batches, make a packing of each.

    Attributes:
        tokens: The ids, `[rows, length]`, with 0 for padding.
        positions: How many tokens come before each in its own sequence.
        parents: The index in its row of the token before it in that sequence, or -1 if none is.
        ends: The index of the last token that has it in its sequence, or -1 for padding.
        origins: Its index in the flattened batch, or that of one of its copies, or -1.
        places: For each token of the batch, its index in the flattened rows, or -1 for padding.
        shape: `(rows, length)`.
        vision: What `pack` was given.
    """

    tokens: Any
    positions: Any
    parents: Any
    ends: Any
    origins: Any
    places: Any
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    vision: Any = None

    def unpack(
        self, x: ArrayLike, *, axes: Axes | None = None, implementation: Implementation = None
    ) -> jax.Array:
        """Returns `[rows, length, ...]` in the shape of the batch, with 0 for padding.

        A shared token's gradient is the sum over its copies, in float32 and in a fixed order.

        Args:
            x: Something for each packed token, such as the final hidden states.
            axes: How the batch is split over a mesh, if the type of `x` does not say. Each device
                gathers all of `x`.
            implementation: That of the gradient: `"triton"`, `"xla"`, or `None` for the faster.
        """
        x = checks.as_array("x", x)
        check_whole(self)
        if x.shape[:2] != self.tokens.shape:
            raise ValueError(
                f"`x` must be [rows, length, ...], which starts {self.tokens.shape} for this "
                f"packing. Received shape {x.shape}. Compute it from `packing.tokens`."
            )
        return rearrange(x, 2, self.places, axes, implementation)


def pack(
    tokens: ArrayLike,
    *,
    length: int,
    rows: int | None = None,
    segment_ids: ArrayLike | None = None,
    vision: Any = None,
) -> Packing:
    """Packs a batch into rows, without its padding and with each shared prefix once.

    It runs on the host, so call it outside `jit`. It finds the sharing from the tokens alone.

    Args:
        tokens: Ids, `[..., batch_length]`.
        length: The tokens in a packed row. A tree that is larger is split, and repeats its trunk.
        rows: How many packed rows to return, so that every step has one shape. By default, as few
            as it finds room in.
        segment_ids: Like `tokens`. A run of one id is a sequence, and 0 is padding.
        vision: From `models.prepare_vision`. Placeholders are then shared only where they stand
            for the same image.

    Examples:
        >>> packing = pack([[5, 6, 7], [5, 6, 8]], length=5)
        >>> packing.tokens.tolist(), packing.positions.tolist()
        ([[5, 6, 7, 8, 0]], [[0, 1, 2, 2, 0]])
        >>> packing.unpack(packing.tokens).tolist()
        [[5, 6, 7], [5, 6, 8]]
    """
    length, rows = checks.size("length", length), checks.positive_size("rows", rows)
    ids, segments = host_inputs.tokens_and_segments(tokens, segment_ids)
    sequences = find_sequences(segments)
    host_inputs.check_lengths(sequences, length, ids.shape)
    leaves = find_leaves(host_inputs.symbols(ids, vision), sequences)
    bundles = fill_rows(leaves, length, rows)
    if rows is not None and len(bundles) > rows:
        needed, longer = len(bundles), least_length(leaves, length, rows)
        raise ValueError(
            f"`rows` must have room for the batch, which takes {needed} rows of {length}. "
            f"Received {rows}. Pass rows={needed} or length={longer}, or pack fewer sequences."
        )
    return _lay_out(bundles, ids, (rows or max(len(bundles), 1), length), vision)


def _lay_out(
    bundles: list[Bundle], ids: np.ndarray, shape: tuple[int, int], vision: Any
) -> Packing:
    tokens, positions = np.zeros((2, *shape), np.int32)
    parents, ends, origins = np.full((3, *shape), -1, np.int32)
    places, flat = np.full(ids.size, -1, np.int32), ids.ravel()
    count = np.arange(shape[1], dtype=np.int32)
    path = count.copy()  # Where each token of the latest sequence lies in the row
    for row, bundle in enumerate(bundles):
        used = depth = 0
        for start, size, shared, members in bundle.depth_first():
            ends[row, path[shared:depth]] = used - 1
            new = slice(used, used + size - shared)
            path[shared:size], positions[row, new] = count[new], count[shared:size]
            tokens[row, new] = flat[start + shared : start + size]
            origins[row, new] = start + count[shared:size]
            parents[row, new] = count[new] - 1
            parents[row, used] = path[shared - 1] if shared else -1
            for first, own in members:
                places[first : first + own] = row * shape[1] + path[:own]
            used, depth = new.stop, size
        ends[row, path[:depth]] = used - 1
    return Packing(
        tokens, positions, parents, ends, origins, places.reshape(ids.shape), shape, vision
    )


def rearrange(
    x: jax.Array, token_axes: int, places: Any, axes: Axes | None, implementation: Implementation
) -> jax.Array:
    """Returns the tokens of `x` at these flat `places`, and 0 for -1, split as tokens are."""
    places, placement = jnp.asarray(places), Placement.of(axes, [x])
    objections = [would_gather()] if placement.is_blind else []
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    choice = choose(implementation, x.dtype, *objections, matmul=False) if is_float else None
    given = placement.token_roles(places.ndim)
    if not any(given):
        typed = typed_dims(x)
        given = (typed[0], *[()] * places.ndim)[: places.ndim]
        given = (*given[:-1], typed[token_axes - 1]) if min(places.ndim, token_axes) > 1 else given
    pairs = zip(places.shape, given, strict=True)
    dims = tuple(() if size % placement.devices(names) else names for size, names in pairs)
    local = functools.partial(_rearrange_locally, choice, token_axes)
    if placement.mesh.manual_axes or not (placement.opens(dims) or placement.mesh.explicit_axes):
        return local(x, places)
    return placement.map(local, [x, places], [(), dims], placement.spec(dims))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rearrange_locally(choice: Any, token_axes: int, x: jax.Array, places: jax.Array) -> jax.Array:
    leading, features = x.shape[:token_axes], x.shape[token_axes:]
    _, taken = take(choice, x.reshape(math.prod(leading), math.prod(features)), places.ravel())
    return taken.reshape(*places.shape, *features)


def check_whole(packing: Packing) -> None:
    """Checks that a packing has all its rows, through which `places` counts."""
    if packing.tokens.shape != packing.shape:
        raise ValueError(
            f"A packing must stay whole, and this one was {packing.shape}. Received tokens of "
            f"{packing.tokens.shape}. Call `pack` on each micro-batch or shard. Those packings can "
            "be stacked, and taken one at a time by `scan` or an index."
        )


def checked_trees(packing: Any, shape: tuple[int, ...], **excluded: Any) -> Trees | None:
    """Checks an op's `packing` against its tokens, and against the arguments that it rules out."""
    if packing is None:
        return None
    checks.instance("packing", packing, Packing, "what `fusedjax.pack` returns")
    for name, value in excluded.items():
        if value is not None:
            fix = "Pass it to `pack`" if name in ("segment_ids", "vision") else "Leave one out"
            raise ValueError(
                f"A packing says what comes before each token, so `{name}` cannot go with one. "
                f"Received both. {fix}."
            )
    if packing.tokens.shape != shape:
        raise ValueError(
            f"With a packing, the tokens must be its [rows, length], {packing.tokens.shape}. "
            f"Received {shape}. Compute the inputs from `packing.tokens`."
        )
    return Trees(*map(jnp.asarray, (packing.positions, packing.parents, packing.ends)))
