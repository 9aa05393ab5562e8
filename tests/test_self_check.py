"""`python -m fusedjax`"""

import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import fusedjax
from fusedjax._runtime import hardware, implementation
from fusedjax._runtime.launch import Launch
from fusedjax._self_check import comparison, report
from fusedjax._self_check.discovery import CASES
from fusedjax._self_check.worker import Worker
from fusedjax.ops._case import Case


@pytest.mark.slow
def test_every_kernel_is_launched_and_agrees(monkeypatch, capsys, quick_cpu_compilation):
    launched, launch = set(), Launch.__call__

    def record(self, *arrays):
        launched.add(self.kernel.fn.__name__)
        return launch(self, *arrays)

    monkeypatch.setattr(Launch, "__call__", record)
    monkeypatch.setattr(Worker, "run", lambda self, function, *arguments: function(*arguments))
    jax.clear_caches()
    assert report.main([]) == 0
    assert capsys.readouterr().out.count("  ok\n") == len(CASES)
    # A CPU's default is float32, and one of the delta rule's kernels serves only 16 bits.
    distance = comparison.distance(CASES["gated_delta_rule"], jnp.dtype(jnp.bfloat16))
    assert distance <= comparison.TOLERANCES["bfloat16"]
    sources = pathlib.Path(fusedjax.__file__).parent.glob("ops/*/kernel*.py")
    text = "".join(source.read_text("utf-8") for source in sources)
    assert launched == set(re.findall(r"^def (_\w+_kernel)\(", text, re.MULTILINE))


POISONED = []


def poison(y):
    """As after an illegal address, nothing more works in this process."""
    POISONED.append(True)
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")


FAULTS = {
    "gradient": lambda y: 1.1 * y - jax.lax.stop_gradient(0.1 * y),
    "nan": lambda y: y + jnp.nan,
    "poison": poison,
    "after poison": lambda y: poison(y) if POISONED else y,
    "crash": lambda y: os._exit(7),
    "after crash": lambda y: y,
}


def distance_with_fault(name, dtype):
    def call(lib, x):
        return FAULTS[name](x) if lib.implementation == "triton" else x

    return comparison.distance(Case(name, {"x": (3, 4)}, call), dtype)


@pytest.mark.slow
def test_each_fault_is_named_and_the_rest_are_judged_on_their_own(monkeypatch, capsys):
    monkeypatch.setattr(report, "CASES", FAULTS)
    monkeypatch.setattr(report, "_distance", distance_with_fault)
    assert report.main([]) == 1
    lines = [
        "gradient .*e-0[12]  FAILED",
        "nan .*nan  FAILED",
        "poison .*FAILED with RuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS",
        "after poison .* ok",
        "crash .*FAILED with a crash .*7",
        "after crash .* ok\n\n4 of 6 failed",
    ]
    assert re.search("\n  ".join(lines), capsys.readouterr().out)


@pytest.mark.parametrize("cuda", [12, 13])
def test_a_plugin_that_does_not_match_jaxlib_is_named_with_its_fix(cuda, monkeypatch, capsys):
    plugin = hardware.CudaPlugin(cuda, pathlib.Path())
    monkeypatch.setattr(hardware, "cuda_plugin", lambda: plugin)
    monkeypatch.setattr(hardware, "version", {plugin.name: (0, 12, 1), "jaxlib": (0, 11, 0)}.get)
    assert report.main([]) == 1
    printed = capsys.readouterr().out
    assert f"jax-cuda{cuda}-plugin is 0.12.1" in printed
    assert f'pip install "jax-cuda{cuda}-plugin[with-cuda]==0.11.0"' in printed


@pytest.mark.parametrize(
    ("capability", "name", "expected", "reason"),
    [
        (90, "linear_cross_entropy", "triton", "sm_90"),
        (90, "linear_loss", "xla", "no faster"),
        (90, "rope", "xla", "XLA fuses"),
        (75, "linear_cross_entropy", "xla", "tensor cores"),
        (75, "rms_norm", "triton", "sm_75"),
        (90, "gated_delta_rule", "xla", "overflow"),
    ],
)
def test_the_default_is_the_call_s_own(monkeypatch, capability, name, expected, reason):
    gpu = hardware.Gpu(capability, 3, interpreted=hardware.interpreter_requested())
    monkeypatch.setattr(hardware, "interpreter_requested", lambda: False)
    monkeypatch.setattr(implementation, "missing_package", lambda: None)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    with hardware.assume(gpu):
        choice = comparison.default_choice(CASES[name], jnp.dtype(jnp.float16))
    assert choice.name == expected
    assert reason in choice.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "status", "message"),
    [
        ("cpu", 0, "No kernel was checked, because JAX is running on a CPU"),
        ("absent", 1, "cannot start"),
    ],
)
def test_without_a_gpu(platform, status, message):
    environment = os.environ | {"JAX_PLATFORMS": platform, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "fusedjax"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == status, result.stderr
    assert f"jax {jax.__version__}" in result.stdout
    assert message in result.stdout


def test_the_interpreter_without_triton_is_one_message(monkeypatch, capsys):
    monkeypatch.setattr(hardware, "interpreter_requested", lambda: True)
    monkeypatch.setattr(hardware, "version", lambda package: ())
    assert report.main([]) == 1
    assert capsys.readouterr().out.count("triton is not installed") == 1
