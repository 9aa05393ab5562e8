import pathlib

import hypothesis
import jax
import pytest

from fusedjax._core.divergence import Divergence
from fusedjax._core.softmax import Coefficients, Softmax
from fusedjax.losses._chunks import backends
from tests.parity import Api

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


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
    names = ("head", "policy", "preference", "distillation", "post_training")
    folders = {pathlib.Path(__file__).parent / name for name in names}
    for item in items:
        if item.path.parent in folders:
            item.fixturenames.insert(0, "quick_cpu_compilation")
