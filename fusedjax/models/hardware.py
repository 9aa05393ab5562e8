"""What the device that JAX computes on by default can do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def default_dtype() -> np.dtype:
    """Returns the fastest dtype to train in."""
    device = _default_device()
    if device.platform == "cpu":
        return jnp.dtype(jnp.float32)
    if _is_nvidia(device) and not is_ampere_or_newer():
        return jnp.dtype(jnp.float16)
    return jnp.dtype(jnp.bfloat16)


def is_ampere_or_newer() -> bool:
    """Returns whether this is an NVIDIA GPU with bfloat16 and cuDNN's flash attention."""
    device = _default_device()
    return _is_nvidia(device) and float(device.compute_capability) >= 8


def _is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def _default_device() -> Any:
    # `jax.default_device` takes a device or the name of a platform.
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
