"""A language model's output projection in Flax NNX."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from fusedjax._base import axes as named
from fusedjax._base.axes import Axes
from fusedjax._flax.head import check_options, refuse_custom, transformed
from fusedjax.losses.head import Head


class LMHead(nnx.Linear):
    """An `nnx.Linear` that gives whole logits when called, and a `Head` for the fused losses.

    Args:
        in_features: The size of the hidden states.
        out_features: The size of the vocabulary.
        use_bias: Unlike in `nnx.Linear`, it is off by default.
        scale: A Python number that multiplies the logits before the cap.
        softcap: A Python number. If given, the logits become `softcap * tanh(logits / softcap)`.
        axes: What its `head` remembers, and so gives to a loss.
        **options: Those of `nnx.Linear`, `rngs` among them.

    Examples:
        >>> import jax.numpy as jnp
        >>> layer = LMHead(8, 100, softcap=30.0, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8))).shape, layer.head.vocab_size
        ((2, 100), 100)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = False,
        scale: float = 1.0,
        softcap: float | None = None,
        axes: Axes | None = None,
        **options: Any,
    ) -> None:
        self.scale, self.softcap = check_options(scale, softcap)
        self.axes = named.check(axes)
        super().__init__(in_features, out_features, use_bias=use_bias, **options)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        """Returns the logits, `[..., out_features]`, in the dtype that `nnx.Linear` gives."""
        return transformed(super().__call__(inputs, out_sharding), self.scale, self.softcap)

    @property
    def head(self) -> Head:
        """The same projection for the losses, which multiply in the hidden states' dtype.

        Read it inside the loss function, so that it gets a gradient.
        """
        refuse_custom(
            dot_general=self.dot_general is not jax.lax.dot_general,
            promote_dtype=self.promote_dtype is not promote_dtype,
        )
        bias = None if self.bias is None else self.bias[...]
        return Head(self.kernel[...], bias, scale=self.scale, softcap=self.softcap, axes=self.axes)
