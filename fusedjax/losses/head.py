"""The output projection of a language model, as a pytree."""

import copy
from typing import Any, Self

import jax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from fusedjax._base import axes as named
from fusedjax._base import checks, varying
from fusedjax._base.axes import Axes, Names
from fusedjax._base.checks import Scalar
from fusedjax.ops.log_probs.vocabulary import Vocabulary

_FIELDS = ("kernel", "bias", "scale", "softcap")


@jax.tree_util.register_pytree_with_keys_class
class Head:
    """Describes the logits `cap(scale * (hidden @ kernel + bias))` without computing them.

    A `Head` is a pytree, so it passes through `jax.jit`, and its gradient is a `Head`. A `scale`
    or `softcap` given as a Python number is not a leaf, so no optimizer trains it by accident.

    Args:
        kernel: The weights, `[features, vocab]`. For an embedding table, use `Head.tied`.
        bias: `[vocab]`. Entries of `-inf` ban tokens, unless a softcap then lifts them.
        scale: Multiplies the logits before the cap.
        softcap: If given, `cap(x) = softcap * tanh(x / softcap)`.
        vocab_size: The number of real tokens, if `kernel` has padding columns after them.
            No loss sees the padding, and it gets gradient 0. Inside `shard_map`, it counts those
            of all the vocabulary's shards.
        axes: What a loss takes for its `axes`, if it is given none.

    Attributes:
        kernel: The weights as they were given: `[vocab, features]` if `is_tied`.
        is_tied: Whether `Head.tied` made this head.

    Examples:
        >>> import jax.numpy as jnp
        >>> Head.tied(jnp.zeros((128, 8)), vocab_size=100).vocab_size
        100
    """

    kernel: jax.Array
    bias: jax.Array | None
    scale: Scalar
    softcap: Scalar | None
    is_tied: bool
    axes: Axes | None = None

    def __init__(
        self,
        kernel: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        scale: Scalar = 1.0,
        softcap: Scalar | None = None,
        vocab_size: int | None = None,
        axes: Axes | None = None,
    ) -> None:
        self._set(kernel, bias, scale, softcap, vocab_size, axes, is_tied=False)

    @classmethod
    def tied(
        cls,
        embedding: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        scale: Scalar = 1.0,
        softcap: Scalar | None = None,
        vocab_size: int | None = None,
        axes: Axes | None = None,
    ) -> Self:
        """Returns the head that reads an embedding table, `[vocab, features]`, as it lies."""
        head = object.__new__(cls)
        head._set(embedding, bias, scale, softcap, vocab_size, axes, is_tied=True)
        return head

    @property
    def vocab_size(self) -> int:
        """The number of real tokens."""
        return self._vocab_size or self._columns

    @property
    def _columns(self) -> int:
        return self.kernel.shape[-2 if self.is_tied else -1]

    def _set(
        self, kernel: Any, bias: Any, scale: Any, softcap: Any, size: Any, axes: Any, is_tied: bool
    ) -> None:
        self.is_tied, self.axes = is_tied, named.check(axes)
        self.kernel = checks.float_array("embedding" if is_tied else "kernel", kernel)
        self.bias = None if bias is None else checks.float_array("bias", bias)
        self.scale = checks.scalar("scale", scale)
        self.softcap = None if softcap is None else checks.positive("softcap", softcap)
        self._vocab_size = checks.positive_size("vocab_size", size)
        self._check_shapes()

    def _check_shapes(self, shards: int | None = None) -> None:
        # Inside `shard_map`, only a loss knows which of the kernel's axes split its vocabulary.
        shards = shards or jax.lax.axis_size(varying.in_order(varying.axes_of(self.kernel)))
        if self.kernel.ndim != 2 or self._columns == 0:
            layout = "[vocab, features]" if self.is_tied else "[features, vocab]"
            raise ValueError(
                f"The head's weights must be {layout}, with at least one token. "
                f"Received shape {self.kernel.shape}. For a stack of heads, use `jax.vmap`."
            )
        if self.bias is not None and self.bias.shape != (self._columns,):
            raise ValueError(
                f"`bias` must be [vocab], which is ({self._columns},) for weights of shape "
                f"{self.kernel.shape}. Received shape {self.bias.shape}. `Head` takes "
                "[features, vocab], and `Head.tied` takes [vocab, features]."
            )
        if self.vocab_size > self._columns * shards:
            raise ValueError(
                f"`vocab_size` must be at most the {self._columns * shards} tokens that weights of "
                f"shape {self.kernel.shape} hold. Received {self.vocab_size}. Leave it out unless "
                "the weights are padded."
            )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], tuple[Any, ...]]:
        """Splits the head for JAX."""
        static = {"is_tied": self.is_tied, "_vocab_size": self._vocab_size, "axes": self.axes}
        # An unflattened head remembers which numbers were leaves, whatever now stands in them.
        leaves = vars(self).get("_leaves") or tuple(
            name for name in _FIELDS if not isinstance(getattr(self, name), float | None)
        )
        static |= {name: getattr(self, name) for name in _FIELDS if name not in leaves}
        children = [(GetAttrKey(name), getattr(self, name)) for name in leaves]
        return children, (leaves, tuple(static.items()))

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], children: Any) -> Self:
        """Rebuilds a head for JAX, unchecked because leaves may be placeholders."""
        leaves, static = structure
        head = object.__new__(cls)
        vars(head).update(static, _leaves=leaves, **dict(zip(leaves, children, strict=True)))
        return head

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={checks.describe(getattr(self, name))}" for name in _FIELDS)
        return f"Head{'.tied' if self.is_tied else ''}({fields}, vocab_size={self._vocab_size})"


def as_head(head: Head | ArrayLike) -> Head:
    """Returns `head` as a `Head`, checked anew since JAX may have replaced its leaves."""
    if not isinstance(head, Head):
        return Head(head)
    head._check_shapes()
    return head


def with_weights(head: Head, kernel: jax.Array, bias: jax.Array | None, size: int = 0) -> Head:
    """Returns `head` with other weights, and with any `size` as its `vocab_size`."""
    changed = copy.copy(head)
    changed.kernel, changed.bias, changed._vocab_size = kernel, bias, size or head._vocab_size
    return changed


def vocab_axis(head: Head) -> int:
    return 0 if head.is_tied else 1


def vocabulary_of(head: Head, axes: Names) -> Vocabulary:
    """Returns the columns of a head that is one of the shards along `axes`."""
    head._check_shapes(jax.lax.axis_size(axes))
    return Vocabulary.of(head._columns, axes, head._vocab_size)


def check_fit(head: Head, hidden: jax.Array) -> None:
    """Checks that `head` has the features of `hidden`."""
    if hidden.ndim == 0 or hidden.shape[-1] != head.kernel.shape[1 - vocab_axis(head)]:
        layout, fix = (
            ("[vocab, features]", "If this is a [features, vocab] kernel, pass `Head(kernel)`.")
            if head.is_tied
            else ("[features, vocab]", "If this is an embedding table, pass `Head.tied(table)`.")
        )
        raise ValueError(
            f"The head's weights must be {layout}, with `features` the last axis of `hidden`. "
            f"Received weights {head.kernel.shape} and hidden {hidden.shape}. {fix}"
        )
