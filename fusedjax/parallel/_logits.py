"""Runs a loss on each device's part of some logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from fusedjax._base import checks, concrete, shard, varying
from fusedjax._base.axes import Axes, among, without
from fusedjax._base.shard import Shard
from fusedjax.parallel._placement import Placement, typed_dims
from fusedjax.parallel._tokens import Arguments, TokenSplit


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
