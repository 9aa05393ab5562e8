import hypothesis
import pytest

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


@pytest.fixture(params=["xla", "triton"])
def api(request, monkeypatch):
    """fusedjax with one implementation named. For Triton, reaching the XLA one fails the test."""
    if request.param == "triton":

        def fail(*args, **kwargs):
            raise AssertionError("A test of the Triton implementation went through XLA's.")

        monkeypatch.setattr(backends, "_Xla", fail)
        monkeypatch.setattr(Softmax, "of_logits", fail)
        monkeypatch.setattr(Coefficients, "gradient", fail)
    return Api(request.param)
