"""Runs a loss on each device's tokens, with the part of the head that it needs.

`on_head` works out how the head is split, and hands the call to `parallel`, which runs the loss's
body on each device. The body then asks its `HeadCall` for the inputs of the chunk loops.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base import checks, concrete, shard, varying
from fusedjax._base.axes import Axes, Dims, Names, among, without
from fusedjax._base.checks import Scalar
from fusedjax._base.shard import Shard
from fusedjax._base.tokens import TokenLayout
from fusedjax._runtime.implementation import Implementation
from fusedjax.losses._inputs import head_inputs
from fusedjax.losses.head import Head, as_head, vocab_axis, vocabulary_of, with_weights
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.parallel._placement import Placement, typed_dims
from fusedjax.parallel._tokens import Arguments, TokenSplit


class _HeadSplit(NamedTuple):
    """The mesh axes that split a head.

    Attributes:
        vocab: Those of its vocabulary.
        parallel: Those among them that stay split. The others are gathered.
        features: Those of its features, which are gathered.
    """

    vocab: Names = ()
    parallel: Names = ()
    features: Names = ()

    @classmethod
    def of(cls, placement: Placement, head: Head, tokens: Names) -> Self:
        typed, axis = typed_dims(head.kernel), vocab_axis(head)
        vocab, features = (
            placement.split(f"the head's `{role}`", typed[at], placement.role(role), head.kernel)
            for role, at in (("vocab", axis), ("features", 1 - axis))
        )
        size, fix = head.kernel.shape[1 - axis], "Split its vocabulary instead."
        placement.check_divides("The head's features", size, features, fix)
        return cls(vocab, without(vocab, tokens), features)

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
        kernel = placement.resize(head.kernel, vocab_axis(head), columns, dims[0])
        bias = None if head.bias is None else placement.resize(head.bias, 0, columns, dims[1])
        return with_weights(head, kernel, bias, min(head.vocab_size, columns))

    def gather(self, head: Head, hidden: Any) -> Head:
        """Gathers an FSDP head. Its gradient is then a reduce-scatter."""
        present, tokens = varying.axes_of(head.kernel), varying.axes_of(hidden)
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
        axis = vocab_axis(head)
        is_narrower = kernel.dtype == jnp.float32 and hidden.dtype.itemsize == 2
        kernel = _gather_narrow(
            lambda each: gather(gather(each, vocab, axis), features, 1 - axis),
            hidden.dtype if is_narrower else kernel.dtype,
            kernel,
        )
        bias = None if bias is None else gather(varying.along(frozenset(vocab), bias), vocab, 0)
        return with_weights(head, kernel, bias)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadCall:
    """The arguments that all losses on a head share. A loss's body gets one device's part."""

    hidden: jax.Array
    head: Head
    chunk_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    implementation: Implementation = dataclasses.field(default=None, metadata={"static": True})
    split: _HeadSplit = dataclasses.field(default=_HeadSplit(), metadata={"static": True})

    @classmethod
    def of(cls, hidden: Any, head: Any, chunk_size: Any, implementation: Implementation) -> Self:
        size = checks.positive_size("chunk_size", chunk_size)
        return cls(checks.float_array("hidden", hidden), as_head(head), size, implementation)

    def vocab_size(self, axes: Axes | None) -> int:
        """Counts the tokens of all the shards, if the caller's `shard_map` splits the head."""
        named = (axes or self.head.axes or Axes()).vocab
        return vocabulary_of(self.head, among(named, varying.axes_of(self.head.kernel))).size

    def gathered(self) -> Self:
        """Returns the call with all its head's features, and only `split.parallel` still split."""
        parallel = among(self.split.parallel, varying.axes_of(self.head.kernel))
        head = self.split.gather(self.head, self.hidden)
        return dataclasses.replace(self, head=head, split=_HeadSplit(parallel, parallel))

    def inputs(self, temperature: Scalar = 1.0) -> tuple[TokenLayout, jax.Array, Projection]:
        """Returns `head_inputs` of the gathered head."""
        own = self.gathered()
        return head_inputs(own.hidden, own.head, temperature, own.split.parallel)


def on_head(
    loss: Callable[..., Any],
    axes: Axes | None,
    call: HeadCall,
    per_token: Arguments,
    *,
    teacher: HeadCall | None = None,
    needs_whole_logits: bool = False,
    **options: Any,
) -> Any:
    """Returns `loss(shard, call, **per_token, **options)`, run on each device.

    A `teacher` reaches `loss` too, with the same columns as `call`. If `per_token` has `labels` and
    `where`, their values are checked once `loss` has checked their shapes.
    """
    calls = {"call": call} if teacher is None else {"call": call, "teacher": teacher}
    placement = Placement.of(axes, (calls, per_token), call.head.axes)
    vocab_size = call.vocab_size(axes)
    if placement.mesh.empty:
        result = loss(Shard(), **calls, **per_token, **options)
    else:
        rows = {"hidden": call.hidden} | ({} if teacher is None else {"teacher": teacher.hidden})
        unknown = placement.guess("a loss splits its tokens along them all, and gathers the head")
        tokens = TokenSplit.of(placement, per_token, **rows).spread(unknown)
        own = _HeadSplit.of(placement, call.head, tokens.names)
        if needs_whole_logits:
            tokens, own = tokens.spread(own.parallel), own._replace(parallel=())
        columns = _columns(call.head) + -_columns(call.head) % placement.devices(own.vocab)
        split, head = own.checked(placement), own.resized(placement, call.head, columns)
        parts = {"call": _part(tokens, call, head, split)}
        if teacher is not None:
            split, head = own.for_teacher(placement, teacher.head), teacher.head
            if without(own.parallel, placement.mesh.manual_axes):
                head = split.resized(placement, head, columns)
            parts["teacher"] = _part(tokens, teacher, head, split)
        tokens.check_common(own.parallel, but="teacher")
        result = tokens.run(loss, options, **parts)
    if "labels" in per_token and "where" in per_token:
        concrete.check_labels(per_token["labels"], per_token["where"], vocab_size)
    return result


def _part(
    tokens: TokenSplit, call: HeadCall, head: Head, split: _HeadSplit
) -> tuple[HeadCall, list[Dims]]:
    dims = [tokens.dims_of(call.hidden), *split.dims(head)]
    return dataclasses.replace(call, head=head, split=split), dims


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gather_narrow(gather: Callable[..., jax.Array], dtype: DTypeLike, kernel: jax.Array) -> Any:
    """Sends the weights in the dtype of the matmul, and their gradient in their own."""
    return gather(kernel.astype(dtype)).astype(kernel.dtype)


@_gather_narrow.defjvp
def _gather_narrow_jvp(gather: Any, dtype: DTypeLike, primals: Any, tangents: Any) -> Any:
    return _gather_narrow(gather, dtype, *primals), gather(*tangents)


def _columns(head: Head) -> int:
    return head.kernel.shape[vocab_axis(head)]
