"""These tests run with `make tunix`. Without Tunix they fail, and are never skipped."""

import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """Optimising such tiny programs would be most of the run."""
    is_measured = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not is_measured)


def pytest_configure(config):
    config.addinivalue_line("markers", "optimised: measures a program, so XLA optimises it")
    # Tunix calls several functions that JAX and Flax deprecate.
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning")
