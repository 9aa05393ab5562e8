"""Compiles and assembles kernels, and keeps the results so that only a changed kernel costs time.

They are kept in pytest's cache, which `--cache-clear` empties.
"""

import gzip
import hashlib
import importlib.metadata
import os
import pickle
import re
import subprocess

import pytest
from jax_triton import triton_lib

from fusedjax._runtime import hardware, precompile

NVCC_WHEELS = {13: "nvidia-cuda-nvcc", 12: "nvidia-cuda-nvcc-cu12"}


@pytest.fixture(scope="session", autouse=True)
def _ptxas_of_the_extra():
    """Puts it first on PATH, where the launcher and the tests find it before a system's."""
    files = importlib.metadata.files(NVCC_WHEELS[hardware.cuda_plugin().cuda])
    (ptxas,) = (file.locate() for file in files if file.name == "ptxas")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(ptxas.parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def remembered(pytestconfig):
    """Gives `compute()`, or what it gave before for the same key and tools. No error is kept."""
    folder = pytestconfig.cache.mkdir("kernels")
    packages = ("triton", "jax-triton", NVCC_WHEELS[hardware.cuda_plugin().cuda])
    tools = [importlib.metadata.version(name) for name in packages]
    tools += sorted(each for each in os.environ.items() if re.search("TRITON|LLVM", each[0]))

    def look_up(key, compute):
        path = folder / hashlib.sha256(repr((tools, key)).encode()).hexdigest()
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")  # Another worker must not read a part.
            draft.write_bytes(gzip.compress(pickle.dumps(compute()), compresslevel=1))
            draft.replace(path)
        return pickle.loads(gzip.decompress(path.read_bytes()))

    return look_up


@pytest.fixture(autouse=True)
def compiled(monkeypatch, remembered):
    """Collects what Triton compiles. jax-triton caches kernels, so each test has its own sizes."""
    results, original = [], triton_lib.compile_ttir_inplace

    def record(ttir, backend, options, target):
        key = str(ttir), options, target
        results.append(remembered(key, lambda: original(ttir, backend, options, target)))
        return results[-1]

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    # Threads would also compile what is traced and not lowered, and might outlive their test.
    monkeypatch.setattr(precompile, "_threads", lambda: None)
    return results


@pytest.fixture
def assemble(remembered, tmp_path):
    """Gives the assembler's remarks on some PTX."""

    def run(ptx):
        (tmp_path / "kernel.ptx").write_text(ptx)
        target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
        command = ["ptxas", f"-arch={target}", "kernel.ptx"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stderr

    return lambda ptx: remembered(ptx, lambda: run(ptx))
