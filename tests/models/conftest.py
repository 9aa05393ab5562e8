import jax
import pytest


@pytest.fixture(autouse=True)
def _compile_quickly():
    """These programs run once or twice, so on a CPU optimising them costs more than it saves."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", before or jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
