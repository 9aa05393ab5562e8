"""Which implementation runs, and what is said when one cannot."""

import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

import fusedjax
from fusedjax._core import hardware, implementation
from fusedjax._core.hardware import Gpu
from fusedjax._core.implementation import choose

INSTALLED = {"jax": (0, 11, 2), "jax-triton": (0, 4, 1), "triton": (3, 9, 0)}


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine: its GPU's capability, and versions that differ from `INSTALLED`."""

    def describe(capability, **versions):
        gpu = capability and Gpu(capability, 100)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(hardware, "find_gpu", lambda: gpu)
        installed = INSTALLED | {name.replace("_", "-"): each for name, each in versions.items()}
        monkeypatch.setattr(hardware, "version", installed.get)
        implementation._warn_once.cache_clear()

    return describe


@pytest.mark.parametrize(
    ("capability", "dtype", "matmul", "name"),
    [
        (None, jnp.bfloat16, True, "xla"),
        (90, jnp.bfloat16, True, "triton"),
        (80, jnp.float16, True, "triton"),
        (75, jnp.float16, True, "xla"),
        (75, jnp.float16, False, "triton"),
        (90, jnp.float32, True, "xla"),
        (90, jnp.float32, False, "triton"),
        (90, jnp.float64, False, "xla"),
    ],
)
def test_the_default(machine, capability, dtype, matmul, name):
    machine(capability)
    assert choose(None, dtype, matmul=matmul).name == name


@pytest.mark.parametrize("versions", [{"jax_triton": ()}, {"triton": (3, 6)}, {"jax": (0, 12, 1)}])
def test_a_gpu_without_the_extra_warns_once_and_a_named_triton_raises(machine, versions):
    machine(90, **versions)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [choose(None, jnp.bfloat16).name for _ in range(2)] == ["xla", "xla"]
    assert ["`cuda` extra" in str(each.message) for each in caught] == [True]
    with pytest.raises(ImportError, match="`cuda` extra"):
        choose("triton", jnp.bfloat16)


def test_a_named_triton_never_falls_back(machine):
    machine(None)
    with pytest.raises(RuntimeError, match=r"needs an NVIDIA GPU.*TRITON_INTERPRET=1"):
        fusedjax.log_probs(jnp.zeros(3), 0, implementation="triton")
    with pytest.raises(TypeError, match="Received float64"):
        choose("triton", jnp.float64)


def test_descriptors_need_hopper_and_a_triton_where_they_work_in_a_scan(machine):
    machine(90)
    assert [Gpu(each, 1).has_descriptors for each in (80, 90)] == [False, True]
    machine(90, triton=(3, 7, 1))
    assert not Gpu(90, 1).has_descriptors


@pytest.mark.gpu
def test_the_default_follows_the_platform_being_compiled_for():
    arrays = (jnp.ones((4, 8), jnp.bfloat16), jnp.zeros((8, 2)), jnp.zeros(4, int))
    differentiate = jax.jit(jax.value_and_grad(fusedjax.linear_cross_entropy))
    for device, uses_triton in ((jax.devices()[0], True), (jax.devices("cpu")[0], False)):
        placed = jax.device_put(arrays, device)
        assert ("triton_kernel_call" in differentiate.lower(*placed).as_text()) == uses_triton
        assert differentiate(*placed)[0] == pytest.approx(0.693147)


def python(program):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_importing_needs_jax_alone_and_starts_no_backend():
    result = python(
        "import sys, fusedjax; from jax._src import xla_bridge;"
        "print(sorted({'triton', 'flax', 'optax', 'torch'} & set(sys.modules)),"
        "xla_bridge.backends_are_initialized())"
    )
    assert result.stdout.strip() == "[] False", result.stderr


def test_asking_for_the_interpreter_too_late_is_explained():
    result = python(
        "import os, triton.language, jax.numpy as jnp, fusedjax;"
        "os.environ['TRITON_INTERPRET'] = '1';"
        "fusedjax.log_probs(jnp.zeros(3), 0, implementation='triton')"
    )
    assert "must be set before triton is first imported" in result.stderr
