"""`attention`, in the form that Flax's attention layers call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax.ops.attention.api import AttentionImplementation, attention
from fusedjax.ops.packing.api import Packing


def attention_fn(
    *,
    causal: bool,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    axes: Axes | None = None,
    implementation: AttentionImplementation = None,
) -> Callable[..., jax.Array]:
    """Returns an `attention_fn` for Flax's `MultiHeadAttention`, in NNX or Linen.

    The options are those of `fusedjax.attention`. `causal` has no default, since Flax's own
    attention is not causal and ours is. Pass the layer segment ids, `[..., length]`, or a
    `Packing` as its `mask`. A full mask, dropout, sown weights and decoding are errors.

    Examples:
        >>> from flax import nnx
        >>> function = attention_fn(causal=True)
        >>> layer = nnx.MultiHeadAttention(2, 8, attention_fn=function, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 3, 8)), mask=jnp.array([[1, 1, 2]]), decode=False).shape
        (1, 3, 8)
    """
    checks.flag("causal", causal)
    options: dict[str, Any] = {"scale": scale, "window": window, "softcap": softcap}
    options |= {"axes": axes, "implementation": implementation}

    # Linen passes only the arguments that the signature names.
    def attend(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        *,
        mask: Any = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        is_causal: bool = False,
        dropout_rng: Any = None,
        broadcast_dropout: bool = True,
        precision: Any = None,
        **unsupported: Any,
    ) -> jax.Array:
        unsupported["dropout_rate"] = None if deterministic else dropout_rate or None
        if names := [name for name, each in unsupported.items() if each is not None]:
            what = "sow_weights" if names[0] == "module" else names[0]
            raise ValueError(
                f"Fused attention never holds its weights, so it cannot honour `{what}`. Turn "
                "that off, or leave `attention_fn` out."
            )
        is_packing = isinstance(mask, Packing)
        if not (is_packing or mask is None or jnp.shape(mask) == query.shape[:-2]):
            raise ValueError(
                f"With this `attention_fn`, `mask` must be segment ids of {query.shape[:-2]}, or "
                f"a packing. Received shape {jnp.shape(mask)}. Say what a full mask would with "
                "`causal`, `window` and those, and decode with Flax's own attention."
            )
        shape = () if is_packing or mask is None else jnp.shape(mask)
        is_square = len(shape) > 1 and shape[-2] == shape[-1]
        if is_square and not jnp.issubdtype(mask.dtype, jnp.integer):
            raise ValueError(
                f"A square `mask` of {mask.dtype} may be a full mask, which this `attention_fn` "
                f"does not take. Received shape {shape}. If it has segment ids, make it integers."
            )
        query, key, value = (each.astype(dtype or each.dtype) for each in (query, key, value))
        layout = {"packing" if is_packing else "segment_ids": mask}
        return attention(query, key, value, causal=causal or is_causal, **layout, **options)

    return attend
