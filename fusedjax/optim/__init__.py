"""An Optax optimizer for weights that are stored in 16 bits."""

from fusedjax.optim._adamw import adamw

__all__ = ["adamw"]
