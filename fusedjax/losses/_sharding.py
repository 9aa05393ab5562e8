"""Runs a loss on each device's tokens, with the part of the head that it needs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import checks, shard, varying
from fusedjax._base.axes import Axes, Dims, Names, among, without
from fusedjax._base.shard import Shard
from fusedjax.losses.head import Head, as_head, vocabulary_of, with_weights
from fusedjax.parallel._placement import Placement, typed_dims
from fusedjax.parallel._tokens import Arguments, TokenSplit, as_arrays


def on_head(
    loss: Callable[..., Any],
    axes: Axes | None,
    hidden: Any,
    head: Any,
    per_token: Arguments,
    *,
    teacher_head: Any = None,
    needs_whole_logits: bool = False,
    check_values: Callable[[int], None] = lambda _: None,
    **options: Any,
) -> Any:
    """Returns `loss(shard, hidden, head, **per_token, **options)`.

    The head that `loss` gets has all its features, and is split along `shard.vocab` alone.

    Args:
        loss: Returns the same on each device, but for per-token arrays.
        axes: As the caller gave it.
        hidden: The same.
        head: The same.
        per_token: The arguments that start with the token axes.
        teacher_head: If given, `loss` gets it too, with the same columns as `head` on each device.
        needs_whole_logits: Whether to gather the head along its vocabulary too.
        check_values: Gets the whole vocabulary's size, once `loss` has checked the shapes.
        **options: The other arguments.
    """
    hidden, heads = checks.float_array("hidden", hidden), {"head": as_head(head)}
    if teacher_head is not None:
        heads["teacher_head"] = as_head(teacher_head)
    placement = Placement.of(axes, (hidden, heads, per_token), heads["head"].axes)
    if placement.mesh.empty:
        result = loss(Shard(), hidden=hidden, **heads, **per_token, **options)
        check_values(heads["head"].vocab_size)
        return result

    per_token = as_arrays({"hidden": hidden, **per_token})
    unknown = placement.guess("a loss splits its tokens along them all, and gathers the head")
    tokens = TokenSplit.of(placement, per_token, hidden.shape[:-1]).spread(unknown)
    own = _HeadSplit.of(placement, heads["head"], tokens.names)
    vocab_size = vocabulary_of(heads["head"], among(own.vocab, placement.mesh.manual_axes)).size
    if needs_whole_logits:
        tokens, own = tokens.spread(own.parallel), own.whole()
    splits = {"head": own.checked(placement)}
    columns = _columns(heads["head"]) + -_columns(heads["head"]) % placement.devices(own.vocab)
    heads["head"] = own.resized(placement, heads["head"], columns)
    if teacher_head is not None:
        splits["teacher_head"] = other = own.for_teacher(placement, heads["teacher_head"])
        if without(own.parallel, placement.mesh.manual_axes):
            heads["teacher_head"] = other.resized(placement, heads["teacher_head"], columns)

    def local(per_token: Arguments, options: Arguments, heads: dict[str, Head]) -> Any:
        parallel = among(own.parallel, varying.axes_of(heads["head"].kernel))
        rows = {"head": per_token["hidden"], "teacher_head": per_token.get("teacher")}
        heads = {name: splits[name].gather(head, rows[name]) for name, head in heads.items()}
        return loss(tokens.shard(per_token, parallel), **heads, **per_token, **options)

    tokens.check_common(own.parallel, per_token, but=("hidden", "teacher"))
    dims = [each for name in sorted(heads) for each in splits[name].dims(heads[name])]
    result = tokens.run(local, per_token, options, (heads, dims))
    check_values(vocab_size)
    return result


class _HeadSplit(NamedTuple):
    """The mesh axes that split a head.

    Attributes:
        vocab: Those of its vocabulary.
        parallel: Those among them that stay split. The others are gathered.
        features: Those of its features, which are gathered.
    """

    vocab: Names
    parallel: Names
    features: Names

    @classmethod
    def of(cls, placement: Placement, head: Head, tokens: Names) -> Self:
        typed, axis = typed_dims(head.kernel), _vocab_axis(head)
        vocab, features = (
            placement.split(f"the head's `{role}`", typed[at], placement.role(role), head.kernel)
            for role, at in (("vocab", axis), ("features", 1 - axis))
        )
        size, fix = head.kernel.shape[1 - axis], "Split its vocabulary instead."
        placement.check_divides("The head's features", size, features, fix)
        return cls(vocab, without(vocab, tokens), features)

    def whole(self) -> Self:
        return self._replace(parallel=())

    def checked(self, placement: Placement) -> Self:
        """Puts the gathered axes last, so that each device ends up with one run of columns."""
        vocab = self.parallel + without(self.vocab, self.parallel)
        if placement.mesh.manual_axes and vocab != self.vocab:
            raise ValueError(
                "Inside `shard_map`, the axes of `vocab` that also split the tokens must come "
                f"last. Received {self.vocab}. Split the head, and name it, as {vocab}."
            )
        return self._replace(vocab=vocab)

    def for_teacher(self, placement: Placement, head: Head) -> Self:
        """Returns the split of a head that must have this one's columns on each device."""
        placement = dataclasses.replace(placement, axes=head.axes or placement.axes)
        manual = varying.axes_of(head.kernel)
        vocab, features = (among(placement.role(role), manual) for role in ("vocab", "features"))
        if among(vocab, self.parallel) != among(self.parallel, placement.mesh.manual_axes):
            raise ValueError(
                f"Inside `shard_map`, the teacher's vocabulary must be split as the student's is, "
                f"along {self.parallel}. Received one split along {vocab}. Give both one spec."
            )
        vocab += without(self.parallel, vocab)
        return type(self)(vocab, self.parallel, features).checked(placement)

    def dims(self, head: Head) -> list[Dims]:
        """Returns the split of each of the head's leaves."""
        kernel = (self.vocab, self.features) if head.is_tied else (self.features, self.vocab)
        by_name: dict[str, Dims] = {"kernel": kernel, "bias": (self.vocab,)}
        return [by_name.get(path[0].name, ()) for path, _ in jax.tree.leaves_with_path(head)]

    def resized(self, placement: Placement, head: Head, columns: int) -> Head:
        """Returns the head with its vocabulary padded or cut."""
        if columns == _columns(head):
            return head
        dims = self.dims(head)
        kernel = placement.resize(head.kernel, _vocab_axis(head), columns, dims[0])
        bias = None if head.bias is None else placement.resize(head.bias, 0, columns, dims[1])
        return with_weights(head, kernel, bias, min(head.vocab_size, columns))

    def gather(self, head: Head, hidden: Any) -> Head:
        """Gathers an FSDP head. Its gradient is then a reduce-scatter."""
        present, tokens, axis = (
            varying.axes_of(head.kernel),
            varying.axes_of(hidden),
            _vocab_axis(head),
        )
        vocab = among(without(self.vocab, self.parallel), present)
        features = among(self.features, present)
        if not (vocab or features):
            return head

        def gather(array: jax.Array, names: Names, axis: int) -> jax.Array:
            if names and tokens.issuperset(names):
                return jax.lax.all_gather(array, names, axis=axis, tiled=True)
            return shard.gather(array, names, axis)

        # Typed first, so that a sum over replicas comes after the reduce-scatter, and is smaller.
        kernel, bias = varying.along(tokens, (head.kernel, head.bias))
        is_narrower = kernel.dtype == jnp.float32 and hidden.dtype.itemsize == 2
        kernel = _gather_narrow(
            lambda each: gather(gather(each, vocab, axis), features, 1 - axis),
            hidden.dtype if is_narrower else kernel.dtype,
            kernel,
        )
        bias = None if bias is None else gather(varying.along(frozenset(vocab), bias), vocab, 0)
        return with_weights(head, kernel, bias)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gather_narrow(gather: Callable[..., jax.Array], dtype: DTypeLike, kernel: jax.Array) -> Any:
    """Sends the weights in the dtype of the matmul, and their gradient in their own."""
    return gather(kernel.astype(dtype)).astype(kernel.dtype)


@_gather_narrow.defjvp
def _gather_narrow_jvp(gather: Any, dtype: DTypeLike, primals: Any, tangents: Any) -> Any:
    return _gather_narrow(gather, dtype, *primals), gather(*tangents)


def _vocab_axis(head: Head) -> int:
    return 0 if head.is_tied else 1


def _columns(head: Head) -> int:
    return head.kernel.shape[_vocab_axis(head)]
