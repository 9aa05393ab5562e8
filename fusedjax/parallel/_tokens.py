"""Runs a loss on each device's tokens, and on its part of their logits if it takes any."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from fusedjax._base import checks, concrete, shard, varying
from fusedjax._base.axes import Axes, Dims, Names, among, flat, without
from fusedjax._base.shard import Shard
from fusedjax.parallel._placement import Placement, typed_dims

Arguments = dict[str, Any]


def on_tokens(
    loss: Callable[..., Any], axes: Axes | None, per_token: Arguments, **options: Any
) -> Any:
    """Returns `loss(shard, **per_token, **options)`, for a loss with no axis of vocabulary.

    The first array in `per_token` has the tokens' shape.
    """
    placement = Placement.of(axes, list(per_token.values()))
    if placement.mesh.empty:
        return loss(Shard(), **per_token, **options)
    return TokenSplit.of(placement, per_token).run(loss, options)


def on_logits(
    loss: Callable[..., Any],
    axes: Axes | None,
    logits: Arguments,
    per_token: Arguments,
    *,
    needs_whole_logits: bool = False,
    **options: Any,
) -> Any:
    """Returns `loss(shard, **logits, **per_token, **options)`.

    Where the vocabulary is split, the other `logits` get the columns of the first. `per_token`
    has `labels` and `where`, whose values are checked once `loss` has checked their shapes.
    """
    logits = {name: checks.float_array(name, value) for name, value in logits.items()}
    placement, first = Placement.of(axes, (logits, per_token)), next(iter(logits.values()))
    labels, where = per_token["labels"], per_token["where"]
    if placement.mesh.empty or not all(each.ndim for each in logits.values()):
        result = loss(Shard(), **logits, **per_token, **options)
        concrete.check_labels(labels, where, first.shape[-1])
        return result

    tokens = TokenSplit.of(placement, per_token, **logits)
    tokens = tokens.spread(placement.guess("a loss splits its logits' tokens along them all"))
    given, typed = (
        without(each, tokens.names) for each in (placement.role("vocab"), typed_dims(first)[-1])
    )
    vocab = placement.split("the vocabulary", typed, given, first)
    if needs_whole_logits:
        tokens, vocab = tokens.spread(vocab), among(vocab, placement.mesh.manual_axes)
    columns = first.shape[-1]
    placement.check_divides("The logits' vocabulary", columns, vocab, "Pad it with `-inf`.")
    tokens.check_common(vocab)
    dims = {name: (*tokens.dims_of(each)[:-1], vocab) for name, each in logits.items()}
    if without(vocab, placement.mesh.manual_axes):
        logits = {
            name: placement.resize(each, each.ndim - 1, columns, dims[name])
            for name, each in logits.items()
        }

    def gathering(own: Shard, logits: dict[str, jax.Array], **rest: Any) -> Any:
        split = {name: among(vocab, varying.axes_of(each)) for name, each in logits.items()}
        if needs_whole_logits:
            logits = {
                name: shard.gather(each, split[name], each.ndim - 1)
                for name, each in logits.items()
            }
        parallel = () if needs_whole_logits else split["logits"]
        return loss(dataclasses.replace(own, vocab=parallel), **logits, **rest)

    result = tokens.run(gathering, options, logits=(logits, [dims[name] for name in sorted(dims)]))
    shards = jax.lax.axis_size(among(vocab, placement.mesh.manual_axes))
    concrete.check_labels(labels, where, columns * shards)
    return result


def check_varies(what: str, axes: Axes | None, arrays: Any, *roles: str) -> None:
    """For a call that prepares a loss's arguments, and cannot see whether its tokens are split.

    A mask that was made inside `shard_map` is the same on each shard, and would pass for a whole.
    """
    placement = Placement.of(axes, arrays)
    named = among(placement.role(*roles), placement.mesh.manual_axes)
    names = tuple(name for name in named if placement.mesh.shape[name] > 1)
    if names and (names := without(names, varying.axes_of(arrays))):
        raise ValueError(
            f"Inside `shard_map`, the mask given to {what} must vary along the axes that split the "
            f"tokens. Received one that does not along {names}. Pass `jax.lax.pcast(mask, {names}, "
            'to="varying")`, or leave those out of `axes` if they split nothing.'
        )


@dataclasses.dataclass(frozen=True)
class TokenSplit:
    """A call's per-token arguments, and the mesh axes that split each of their token axes.

    Attributes:
        dims: The split that the loss works on. A lone token is given one axis.
        given: The caller's, which per-token results keep.
    """

    placement: Placement
    per_token: Arguments
    shape: tuple[int, ...]
    dims: Dims
    given: Dims

    @classmethod
    def of(cls, placement: Placement, per_token: Arguments, **rows: jax.Array) -> Self:
        """Reads the split from `axes`, and from the type of the first array that has one.

        `rows`, such as hidden states or logits, have one axis after the tokens', and come first.
        """
        per_token = _as_arrays(per_token)
        name, arrays = next(iter(rows | per_token)), _leaves(rows | per_token)
        shape = arrays[0].shape[:-1] if rows else arrays[0].shape
        dims = placement.read(arrays, placement.token_roles(len(shape)))
        for axis, (size, names) in enumerate(zip(shape or (1,), dims, strict=True)):
            what = f"Axis {axis} of `{name}`"
            placement.check_divides(what, size, names, "Pad it with tokens that do not count.")
        return cls(placement, per_token, shape, dims, dims)

    @property
    def names(self) -> Names:
        return flat(self.dims)

    def spread(self, names: Names) -> Self:
        """Also splits the tokens along each of these axes that divides them."""
        return dataclasses.replace(self, dims=self.placement.spread(self.shape, self.dims, names))

    def dims_of(self, array: Any) -> Dims:
        """Returns the split of an array that starts with the token axes, or with some of them."""
        sizes = zip(array.shape, self.shape, self.dims, strict=False)
        leading = tuple(names if size == full else () for size, full, names in sizes)
        return leading + ((),) * (array.ndim - len(leading))

    def check_common(self, vocab: Names, but: str = "") -> None:
        """Checks that the shards of a vocabulary have the same tokens."""
        for name, value in self.per_token.items():
            if name != but and (names := among(vocab, varying.axes_of(value))):
                raise ValueError(
                    f"`{name}` must be the same on all shards of the vocabulary. It differs along "
                    f"{names}. If that axis splits the tokens too, also name it in `batch` or "
                    '`sequence`. If you gathered them, use `all_gather(..., to="invarying")`.'
                )

    def run(
        self, loss: Callable[..., Any], options: Arguments, **others: tuple[Any, list[Dims]]
    ) -> Any:
        """Returns `loss(shard, **others, **per_token, **options)`, run on each device.

        Args:
            loss: Each array that it returns is a scalar, or starts with the token axes.
            options: Any arrays among them reach each device whole.
            **others: Pairs of a pytree and the split of each of its leaves.
        """

        def function(trees: list[Any], per_token: Arguments, options: Arguments) -> Any:
            axes = varying.axes_of((trees, per_token))
            own = Shard(tuple(among(names, axes) for names in self.dims))
            return loss(own, **dict(zip(others, trees, strict=True)), **per_token, **options)

        arguments = ([tree for tree, _ in others.values()], self.per_token, options)
        leaves, structure = jax.tree.flatten(arguments)
        dims = [each for _, split in others.values() for each in split]
        dims += [self.dims_of(each) for each in jax.tree.leaves(self.per_token)]
        dims += [()] * len(jax.tree.leaves(options))
        self.placement.check_reach("a loss", *dims)
        if not self.placement.opens(*dims):
            return function(*arguments)

        def taking(places: list[int], leaves: list[Any]) -> Callable[..., Any]:
            def call(*arrays: jax.Array) -> Any:
                given = dict(zip(places, arrays, strict=True))
                merged = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
                return function(*jax.tree.unflatten(structure, merged))

            return call

        # Traced whole first, so that an error gives the caller's shapes and checks their numbers.
        known: list[Any] = [np.asarray(each) if _is_known_number(each) else each for each in leaves]
        places = _places_of_arrays(known)
        shapes = _trace_whole(taking(places, known), [known[place] for place in places])

        places = _places_of_arrays(leaves)
        outputs = self.placement.map(
            taking(places, leaves),
            [leaves[place] for place in places],
            [dims[place] for place in places],
            jax.tree.map(lambda shape: self.placement.spec(self.dims_of(shape)), shapes),
        )
        if self.dims == self.given:
            return outputs
        arrays, structure = jax.tree.flatten(outputs)
        given = dataclasses.replace(self, dims=self.given)
        arrays = self.placement.reshard(arrays, list(map(given.dims_of, arrays)))
        return jax.tree.unflatten(structure, arrays)


def _as_arrays(per_token: Arguments) -> Arguments:
    """Converts each argument, or each field of one that is a dataclass."""

    def convert(path: Any, value: Any) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        is_ids = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
        return (checks.integer_array if is_ids else checks.as_array)(name, value)

    def is_leaf(value: Any) -> bool:
        return not (value is None or isinstance(value, dict) or dataclasses.is_dataclass(value))

    converted = jax.tree_util.tree_map_with_path(convert, per_token, is_leaf=is_leaf)
    return {name: converted[name] for name in per_token}


def _leaves(per_token: Arguments) -> list[jax.Array]:
    # A dictionary's leaves would come in the order of their keys.
    return jax.tree.leaves(list(per_token.values()))


def _places_of_arrays(leaves: list[Any]) -> list[int]:
    return [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]


def _is_known_number(value: Any) -> bool:
    return isinstance(value, jax.Array) and not (isinstance(value, jax.core.Tracer) or value.ndim)


def _trace_whole(function: Callable[..., Any], arrays: list[jax.Array]) -> Any:
    """Returns the shapes that `function` gives for arrays like these on one device."""
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())

    def unsplit(array: jax.Array) -> Any:
        return jax.typeof(array).update(sharding=whole)

    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*map(unsplit, arrays))
    for constant in traced.consts:
        if jax.typeof(constant).sharding.mesh.explicit_axes:
            raise NotImplementedError(
                "Your function runs inside `shard_map`, which cannot close over an array on an "
                f"Explicit mesh. It closes over {jax.typeof(constant)}. Give the array an entry "
                "for each token and pass it in, or call the loss inside a `shard_map` of your own."
            )
    return shapes
