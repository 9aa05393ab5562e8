import dataclasses
import functools
import gc
import pathlib
import sys
import time

import hypothesis
import jax
import pytest

from fusedjax._runtime import hardware
from fusedjax.ops import _layer
from fusedjax.ops.attention import api as attention
from fusedjax.ops.decoding import xla as decoding_xla
from fusedjax.ops.decoding.api import decoding_attention
from fusedjax.ops.divergence.xla import Divergence
from fusedjax.ops.linear import few_rows, float8, gated_passes
from fusedjax.ops.linear import passes as linear_passes
from fusedjax.ops.linear import xla as linear_xla
from fusedjax.ops.lm_head import backends
from fusedjax.ops.log_probs.softmax import Coefficients, Softmax
from fusedjax.ops.mlp import api as mlp
from fusedjax.ops.mlp import passes as mlp_passes
from fusedjax.ops.moe import passes
from fusedjax.ops.moe import xla as moe_xla
from fusedjax.ops.packing import copies
from fusedjax.ops.sampling import xla as sampling_xla
from fusedjax.ops.sampling.api import draw
from tests.parity import Api

# Where FLA is installed, transformers hands it even tensors on the CPU, which it cannot read.
sys.modules["fla"] = None

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    """Spares Triton's interpreter two chores that change no result, and take 40% of its time."""
    if not (hardware.interpreter_requested() and hardware.version("triton")):
        yield
        return
    from triton.runtime import interpreter

    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched_modules = set()

    def launch_afresh(*args, **kwargs):
        patched_modules.clear()
        return launch(*args, **kwargs)

    def patch_once_a_launch(function):
        # Each call of a device function would patch the whole of `triton.language` again.
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    builder = interpreter.interpreter_builder
    # It works out whether each integer operation overflows, but only looks in debug mode.
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        patch.setattr(interpreter, "_patch_lang", patch_once_a_launch)
        patch.setattr(builder, "options", options)
        yield


@pytest.fixture(autouse=True)
def _room_for_programs():
    _make_room(time.monotonic() // 10)


@functools.cache  # Counting takes too long to do before every test.
def _make_room(period):
    """Each program that XLA compiles for a CPU maps memory, and Linux allows 65,530 mappings."""
    mappings = pathlib.Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


def _descendants(parent):
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


@pytest.fixture
def name_implementation(monkeypatch):
    """Gives fusedjax with one implementation named. For Triton, reaching XLA's fails the test."""

    def fail(*args, **kwargs):
        raise AssertionError("A test of the Triton implementation went through XLA's.")

    def name(implementation):
        if implementation == "triton":
            monkeypatch.setattr(backends, "_Xla", fail)
            monkeypatch.setattr(Softmax, "of_logits", fail)
            monkeypatch.setattr(Coefficients, "gradient", fail)
            monkeypatch.setattr(Divergence, "_terms", fail)
            monkeypatch.setattr(attention, "blockwise_attention", fail)
            monkeypatch.setattr(copies, "_add_by_doubling", fail)
            monkeypatch.setattr(decoding_xla, "step", fail)
            monkeypatch.setattr(sampling_xla, "_noisy", fail)
            monkeypatch.setattr(moe_xla, "Products", fail)
            monkeypatch.setattr(linear_xla.Products, "sum", fail)
            monkeypatch.setattr(float8, "_in_xla", fail)
            monkeypatch.setattr(mlp, "_through_xla", fail)
            for layer in _descendants(_layer.Layer):
                monkeypatch.setattr(layer, "formula", fail)
            # An earlier test's trace would run a formula without calling it.
            _layer.apply.clear_cache()
            attention._run_rows.clear_cache()
            decoding_attention.clear_cache()
            draw.clear_cache()
            passes.apply.clear_cache()
            linear_passes.apply.clear_cache()
            float8.apply.clear_cache()
            gated_passes.apply.clear_cache()
            few_rows.project.clear_cache()
            mlp_passes.apply.clear_cache()
        return Api(implementation)

    return name


@pytest.fixture(params=["xla", "triton"])
def api(request, name_implementation):
    return name_implementation(request.param)


@pytest.fixture
def quick_cpu_compilation():
    """These programs are many and tiny, so optimising them would be most of the run."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def pytest_collection_modifyitems(items):
    names = ("losses", "ops", "models", "parallel", "demo")
    folders = {pathlib.Path(__file__).parent / name for name in names}
    for item in items:
        if folders & set(item.path.parents):
            item.fixturenames.insert(0, "quick_cpu_compilation")
