"""Makes the kernels meet the ptxas that one of the GPU extras installs."""

import importlib.metadata
import os

import pytest

NVCC_WHEELS = {"cuda": "nvidia-cuda-nvcc", "cuda12": "nvidia-cuda-nvcc-cu12"}


def pytest_addoption(parser):
    parser.addoption("--extra", choices=NVCC_WHEELS, default="cuda", help="whose ptxas assembles")


@pytest.fixture(scope="session", autouse=True)
def _ptxas_of_the_extra(pytestconfig):
    files = importlib.metadata.files(NVCC_WHEELS[pytestconfig.getoption("extra")])
    (ptxas,) = (file.locate() for file in files if file.name == "ptxas")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(ptxas.parent), prepend=os.pathsep)
        yield
