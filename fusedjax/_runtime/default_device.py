"""What the device that JAX computes on by default can do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._runtime.hardware import find_gpu


def default_dtype() -> np.dtype:
    """Returns a model's default `dtype`: the fastest here that trains without loss scaling."""
    if _default_device().platform == "cpu":
        return jnp.dtype(jnp.float32)
    lacks_bfloat16 = find_gpu() is not None and not is_ampere_or_newer()
    return jnp.dtype(jnp.float32 if lacks_bfloat16 else jnp.bfloat16)


def is_ampere_or_newer() -> bool:
    """Returns whether this is an NVIDIA GPU with bfloat16 and cuDNN's flash attention."""
    gpu = find_gpu()
    return _default_device().platform == "gpu" and gpu is not None and gpu.capability >= 80


def is_hopper() -> bool:
    """Returns whether the GPU is an H100 or H200, where cuDNN takes wider heads."""
    gpu = find_gpu()
    return gpu is not None and gpu.capability == 90


def _default_device() -> Any:
    # `jax.default_device` takes a device or the name of a platform.
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
