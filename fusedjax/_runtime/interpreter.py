"""Runs a kernel on NumPy buffers through Triton's interpreter, without PyTorch."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, TensorHandle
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
        poison = {name: _poison(out) for name, out in fresh.items()}
        arrays = {name: np.array(array, order="C") for name, array in {**given, **poison}.items()}
        arguments = {name: _argument(arrays[name], descriptors.get(name)) for name in arrays}
        with np.errstate(all="ignore"), _LOCK, _true_bfloat16():
            _HostExecutor(kernel.rewrite(), kernel.arg_names, (programs,))(**arguments, **constants)
        return {name: arrays[name] for name in results}

    return jax.pure_callback(run, results, read | updated)


def _poison(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Returns values that show up any element that the kernel fails to write."""
    is_integer = jnp.issubdtype(like.dtype, jnp.integer)
    return np.full(like.shape, np.iinfo(like.dtype).max if is_integer else np.nan, like.dtype)


@contextlib.contextmanager
def _true_bfloat16() -> Iterator[None]:
    """Makes bfloat16 round as on a GPU. Triton holds it as integers, which it then multiplies."""
    stock_dtype, memory = interpreter._get_np_dtype, interpreter._interpreter

    def numpy_dtype(dtype: Any) -> np.dtype:
        return np.dtype(jnp.bfloat16) if dtype.scalar == tl.bfloat16 else stock_dtype(dtype)

    def bits(array: np.ndarray) -> np.ndarray:
        """The compiled loads and stores know only NumPy's own dtypes."""
        return array.view(np.uint16) if array.dtype == jnp.bfloat16 else array

    def load(
        _: Any, pointers: Any, mask: Any, other: Any, *hints: Any, **more: Any
    ) -> TensorHandle:
        element = pointers.get_element_ty()
        fill = np.zeros_like(pointers.data, numpy_dtype(element))
        fill[...] = 0 if other is None else other.data
        loaded = memory.load(pointers.data, mask.data, bits(fill), bits(fill).dtype)
        return TensorHandle(loaded.view(fill.dtype), element)

    def store(_: Any, pointers: Any, values: Any, mask: Any, *hints: Any, **more: Any) -> None:
        memory.store(pointers.data, bits(values.data), mask.data)

    def cast(_: Any, source: TensorHandle, dtype: Any) -> TensorHandle:
        return TensorHandle(source.data.astype(numpy_dtype(dtype)), dtype.scalar)

    def constant(_: Any, value: float) -> TensorHandle:
        return TensorHandle(np.array([value], jnp.bfloat16), tl.bfloat16)

    methods: dict[str, Any] = {"create_masked_load": load, "create_masked_store": store}
    methods |= {"cast_impl": cast, "get_bf16": constant}
    with (
        mock.patch.object(interpreter, "_get_np_dtype", numpy_dtype),
        mock.patch.multiple(interpreter.InterpreterBuilder, create=True, **methods),
    ):
        yield


def _argument(array: np.ndarray, block_shape: tuple[int, ...] | None) -> Any:
    if block_shape is None:
        return _Buffer(array)
    strides = [stride // array.itemsize for stride in array.strides]
    return TensorDescriptor(_Buffer(array), list(array.shape), strides, list(block_shape))
