"""Makes the kernels meet the ptxas that this environment's GPU extra installed."""

import importlib.metadata
import os

import pytest

from fusedjax._runtime import hardware

NVCC_WHEELS = {13: "nvidia-cuda-nvcc", 12: "nvidia-cuda-nvcc-cu12"}


@pytest.fixture(scope="session", autouse=True)
def _ptxas_of_the_extra():
    """Puts it first on PATH, where the launcher and the tests find it before a system's."""
    files = importlib.metadata.files(NVCC_WHEELS[hardware.cuda_plugin().cuda])
    (ptxas,) = (file.locate() for file in files if file.name == "ptxas")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(ptxas.parent), prepend=os.pathsep)
        yield
