import pytest


@pytest.fixture(autouse=True)
def _compile_quickly(quick_cpu_compilation):
    """Every test here builds a few tiny programs."""


@pytest.fixture
def implementation(api):
    """Each implementation's name. For Triton, reaching an XLA formula fails the test."""
    return api.implementation
