"""Runs a kernel on NumPy buffers through Triton's interpreter, without PyTorch."""

import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

# The interpreter patches `triton.language` while it runs, and virtual devices run in threads.
_LOCK = threading.Lock()


class _Buffer:
    """As much of a tensor as the interpreter looks at."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.dtype = array.dtype

    def data_ptr(self) -> int:
        return self.array.ctypes.data


class _HostExecutor(GridExecutor):
    """Skips the copies to and from a device."""

    def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
        return args, kwargs

    def _restore_args_dev(self, *unused: Any) -> None:
        pass


def interpret(
    kernel: Any,
    programs: int,
    constants: Mapping[str, Any],
    descriptors: Mapping[str, tuple[int, ...]],
    read: dict[str, jax.Array],
    updated: dict[str, jax.Array],
    fresh: dict[str, jax.ShapeDtypeStruct],
) -> dict[str, jax.Array]:
    """Returns the `updated` and `fresh` arrays after the kernel has run."""
    if not all(isinstance(function, InterpretedFunction) for function in (kernel, tl.cdiv)):
        raise RuntimeError(
            "TRITON_INTERPRET=1 must be set before triton is first imported, and it was set "
            "later. Set it in the shell, or at the top of the program."
        )
    results = {
        name: jax.ShapeDtypeStruct(out.shape, out.dtype) for name, out in (updated | fresh).items()
    }

    def run(given: dict[str, jax.Array]) -> dict[str, np.ndarray]:
        # NaN shows up any element that the kernel fails to write.
        poison = {name: np.full(out.shape, np.nan, out.dtype) for name, out in fresh.items()}
        arrays = {name: _widened_copy(array) for name, array in {**given, **poison}.items()}
        arguments = {name: _argument(arrays[name], descriptors.get(name)) for name in arrays}
        with np.errstate(all="ignore"), _LOCK:
            _HostExecutor(kernel.rewrite(), kernel.arg_names, (programs,))(**arguments, **constants)
            return {name: arrays[name].astype(out.dtype) for name, out in results.items()}

    return jax.pure_callback(run, results, read | updated)


def _widened_copy(array: Any) -> np.ndarray:
    # The interpreter truncates casts to bfloat16, and gets its dot products wrong.
    array = np.asarray(array)
    return np.array(array, np.float32 if array.dtype == jnp.bfloat16 else array.dtype, order="C")


def _argument(array: np.ndarray, block_shape: tuple[int, ...] | None) -> Any:
    if block_shape is None:
        return _Buffer(array)
    strides = [stride // array.itemsize for stride in array.strides]
    return TensorDescriptor(_Buffer(array), list(array.shape), strides, list(block_shape))
