import functools

import jax
import pytest

from tests.head.problems import ROUTES


@pytest.fixture(autouse=True)
def quick_cpu_compilation():
    """These programs are many and tiny, so optimising them would be most of the run."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=ROUTES)
def mean_loss(request, api):
    """`mean_loss(hidden, head, labels, where)`, for each route and implementation."""
    return functools.partial(ROUTES[request.param], api)
