import functools

import pytest

from tests.losses.head.problems import ROUTES


@pytest.fixture(params=ROUTES)
def mean_loss(request, api):
    """`mean_loss(hidden, head, labels, where)`, for each route and implementation."""
    return functools.partial(ROUTES[request.param], api)
