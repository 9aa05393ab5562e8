"""Which implementation runs, and what is said when one cannot."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import fusedjax
from fusedjax._runtime import assembler, hardware, implementation
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import choose

INSTALLED = {
    **dict.fromkeys(["jax", "jaxlib", "jax-cuda13-plugin"], (0, 11, 2)),
    "jax-triton": (0, 4, 1),
    "triton": (3, 9, 0),
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Describes a machine: its GPU's capability, and versions that differ from `INSTALLED`."""

    def describe(capability, **versions):
        gpu = capability and Gpu(capability, 100)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(hardware, "find_gpu", lambda: gpu)
        installed = INSTALLED | {name.replace("_", "-"): each for name, each in versions.items()}
        monkeypatch.setattr(hardware, "version", installed.get)
        monkeypatch.setattr(hardware, "cuda_plugin", lambda: hardware.CudaPlugin(13, tmp_path))
        monkeypatch.setenv("PATH", str(fake_ptxas(tmp_path / "bin", "13.0.88").parent))
        assembler.find.cache_clear()
        implementation._warn_once.cache_clear()

    yield describe
    assembler.find.cache_clear()


def fake_ptxas(folder, version):
    """Writes one that tells its version, and knows no card after Hopper."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "ptxas"
    path.write_text(f'#!/bin/sh\ncase "$1" in -arch=sm_1*) exit 255;; esac\necho "V{version}"\n')
    path.chmod(0o755)
    return path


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


@pytest.mark.parametrize("versions", [{"jax_triton": ()}, {"triton": (3, 6)}, {"jax": (0, 10, 2)}])
def test_a_gpu_without_the_extra_warns_once_and_a_named_triton_raises(machine, versions):
    machine(90, **versions)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [choose(None, jnp.bfloat16).name for _ in range(2)] == ["xla", "xla"]
    assert ["`cuda` extra" in str(each.message) for each in caught] == [True]
    with pytest.raises(ImportError, match="`cuda` extra"):
        choose("triton", jnp.bfloat16)


@pytest.mark.parametrize("version", [(0, 11, 0), (0, 12, 1)])
def test_the_kernels_take_any_jax_that_jax_triton_does(machine, version):
    machine(90, jax=version)
    assert choose(None, jnp.bfloat16).name == choose("triton", jnp.bfloat16).name == "triton"


@pytest.mark.parametrize("capability", [90, None], ids=["JAX has the GPU", "JAX has lost it"])
def test_a_plugin_that_does_not_match_jaxlib_is_named(machine, monkeypatch, capability):
    machine(capability, jax=(0, 11, 0), jaxlib=(0, 11, 0))
    monkeypatch.setattr(implementation, "_has_unused_gpu", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    fix = r'pip install "jax-cuda13-plugin\[with-cuda\]==0.11.0"'
    with pytest.warns(UserWarning, match=f"jax-cuda13-plugin is 0.11.2.*{fix}"):
        assert choose(None, jnp.bfloat16).name == "xla"
    with pytest.raises((ImportError, RuntimeError), match=fix):
        choose("triton", jnp.bfloat16)


def test_ptxas_is_sought_where_the_plugin_seeks_it(machine, monkeypatch, tmp_path):
    machine(90)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    in_home = fake_ptxas(tmp_path / "home/bin", "12.9.86")
    assert assembler.find.__wrapped__() == assembler.Assembler(tmp_path / "bin/ptxas", (13, 0))
    fake_ptxas(tmp_path / "bin", "11.5.119")
    assert assembler.find.__wrapped__() == assembler.Assembler(in_home, (12, 9))
    folders = list(assembler._search_path())
    assert folders.index(Path("/usr/local/cuda/bin")) < folders.index(tmp_path / "nvidia/cu13/bin")


@pytest.mark.parametrize(("capability", "version"), [(90, "11.8.89"), (100, "12.6.85")])
def test_a_ptxas_too_old_for_the_kernels_is_named(machine, tmp_path, capability, version):
    machine(capability)
    path = fake_ptxas(tmp_path / "bin", version)
    with pytest.warns(UserWarning, match=f"{path} .* first on PATH"):
        assert choose(None, jnp.bfloat16).name == "xla"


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


@pytest.mark.slow
def test_asking_for_the_interpreter_too_late_is_explained():
    result = python(
        "import os, triton.language, jax.numpy as jnp, fusedjax;"
        "os.environ['TRITON_INTERPRET'] = '1';"
        "fusedjax.log_probs(jnp.zeros(3), 0, implementation='triton')"
    )
    assert "must be set before triton is first imported" in result.stderr
