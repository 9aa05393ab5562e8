"""Set-up for the tests and the doctests."""

import functools
import gc
import importlib.metadata
import os

import pytest

if not os.path.exists("/dev/nvidiactl"):
    # The arrays are then tiny, and these libraries' idle threads spin on the other workers' cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Several workers share one card, and tuning XLA's matmuls would take most of the run.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
# XLA's older code generator compiles these tiny programs several times as fast.
if importlib.metadata.version("jax").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
elif not os.path.exists("/dev/nvidiactl"):
    os.environ["XLA_FLAGS"] += " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"

import jax
from jax._src.interpreters import mlir

jax.config.update("jax_num_cpu_devices", 8)
# TF32's rounding alone would exceed the float32 tolerances.
jax.config.update("jax_default_matmul_precision", "highest")
# Only profilers and dumps read the Python stack that each operation would carry through XLA.
jax.config.update("jax_traceback_in_locations_limit", 0)

from fusedjax._runtime import hardware, implementation  # noqa: E402

HAS_GPU = hardware.find_gpu() is not None
if not HAS_GPU or implementation.missing_package():
    # A test of "triton" is never skipped: it runs the same kernels in the interpreter.
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Both of these hold on to memory, which a GPU's large tests need.
if not HAS_GPU:
    # Tracing makes millions of objects that stay in JAX's caches, and collections walk them all.
    gc.set_threshold(200_000, 10, 10)
    if hasattr(mlir, "make_ir_context"):
        # JAX loads MLIR's dialects anew for each program, which takes longer than lowering most.
        mlir.make_ir_context = functools.cache(mlir.make_ir_context)


def pytest_report_header():
    where = "in the interpreter" if hardware.interpreter_requested() else "compiled"
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}; Triton kernels run {where}"


def pytest_collection_modifyitems(items):
    if not HAS_GPU:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
