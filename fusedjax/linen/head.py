"""A language model's output projection in Flax Linen."""

import dataclasses

import flax.linen as nn
import jax
from flax.linen.dtypes import promote_dtype
from jax.typing import ArrayLike

from fusedjax._base import axes as named
from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._flax.head import check_options, refuse_custom, transformed
from fusedjax.linen._stock import call_stock
from fusedjax.losses.head import Head


class LMHead(nn.Dense):
    """An `nn.Dense` that gives whole logits when called, and a `Head` for the fused losses.

    `features` is the size of the vocabulary. `scale`, `softcap` and `axes` are as for
    `fusedjax.nnx.LMHead`, and here too `use_bias` is off by default.

    Examples:
        >>> import jax.numpy as jnp
        >>> layer, hidden = LMHead(100, softcap=30.0), jnp.ones((2, 8))
        >>> variables = layer.init(jax.random.key(0), hidden)
        >>> layer.apply(variables, hidden, method="head").kernel.shape
        (8, 100)
    """

    use_bias: bool = False
    scale: float = dataclasses.field(default=1.0, kw_only=True)
    softcap: float | None = dataclasses.field(default=None, kw_only=True)
    axes: Axes | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_options(self.scale, self.softcap)
        named.check(self.axes)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Returns the logits, `[..., features]`, in the dtype that `nn.Dense` gives."""
        return transformed(call_stock(nn.Dense, self, inputs), self.scale, self.softcap)

    @nn.compact
    def head(self, hidden: ArrayLike) -> Head:
        """Returns the same projection for the losses, which multiply in the dtype of `hidden`.

        As in `nn.Dense`, the last axis of `hidden` sizes the kernel. Its values are not read.
        """
        refuse_custom(
            dot_general=self.dot_general not in (None, jax.lax.dot_general),
            dot_general_cls=self.dot_general_cls is not None,
            promote_dtype=self.promote_dtype is not promote_dtype,
        )
        shape = (checks.feature_array("hidden", hidden).shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[1:], self.param_dtype)
        scale, softcap = check_options(self.scale, self.softcap)
        return Head(kernel, bias, scale=scale, softcap=softcap, axes=self.axes)
