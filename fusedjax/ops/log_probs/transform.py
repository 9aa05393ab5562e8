"""Scale, softcap and temperature, folded into two numbers."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedjax._base.checks import Scalar


class Transform(NamedTuple):
    """Turns raw scores into the logits `gain * raw`, or `cap * tanh(gain * raw)`.

    Gradients inside the package are taken with respect to the scaled scores, `gain * raw`, and
    `gain` is applied last. `None` stands for a gain of 1, and for no cap.
    """

    gain: jax.Array | None
    cap: jax.Array | None

    @classmethod
    def of(
        cls, scale: Scalar, softcap: Scalar | None, temperature: Scalar, dtype: DTypeLike
    ) -> Self:
        """Returns the transform `softcap * tanh(scale * raw / softcap) / temperature`."""

        def ratio(top: Scalar, bottom: Scalar) -> jax.Array:
            return jnp.asarray(top, dtype) / jnp.asarray(bottom, dtype)

        if softcap is not None:
            return cls(ratio(scale, softcap), ratio(softcap, temperature))
        if isinstance(scale, float) and isinstance(temperature, float) and scale == temperature:
            return cls(None, None)
        return cls(ratio(scale, temperature), None)

    def scaled(self, raw: jax.Array) -> jax.Array:
        return raw if self.gain is None else raw * self.gain

    def capped(self, scaled: jax.Array) -> jax.Array:
        return scaled if self.cap is None else self.cap * jnp.tanh(scaled)

    def logits(self, raw: jax.Array) -> jax.Array:
        """Applies the gain, and then the cap."""
        if self.gain is None:
            return raw
        logits = self.capped(self.scaled(raw))
        # This keeps the product from fusing with a later `- maximum`, which at a temperature of
        # 1e-8 would leave the largest logit hundreds away from 0. Infinity gives NaN either way.
        return jnp.where(logits == jnp.inf, jnp.nan, logits)

    def flattening(self, logits: jax.Array) -> jax.Array | float:
        """Returns `1 - tanh**2` at `logits`: the cap's slope, less its constant factor."""
        return 1.0 if self.cap is None else 1 - jnp.square(logits / self.cap)


def refuse_cap_gradient(is_wanted: bool | None) -> None:
    """Raises if the cap is being differentiated, which no backward rule here can do."""
    if is_wanted:
        raise NotImplementedError(
            "With a softcap, neither `softcap` nor `temperature` can be differentiated. Pass them "
            "as Python numbers, or through `jax.lax.stop_gradient`."
        )


def gain_gradient(raw: jax.Array, gradient: jax.Array) -> jax.Array:
    """Returns `sum(raw * gradient)`, leaving out banned logits and the NaN of uncounted rows."""
    return jnp.sum(jnp.where(jnp.isfinite(raw), raw, 0) * gradient)
