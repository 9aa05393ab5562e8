import jax
import numpy as np
import pytest
from flax import nnx

from fusedjax import linen
from fusedjax.nnx import MixtureOfExperts
from tests.parity import assert_close, relative_error

X = np.random.default_rng(0).standard_normal((2, 5, 64), np.float32)


@pytest.mark.wide
@pytest.mark.parametrize("options", [{}, {"normalize": False, "shared_features": 7}], ids=str)
def test_linen_has_the_same_parameters_and_results(options):
    options = {"num_experts": 6, "top_k": 2, **options}
    layer, twin = (
        MixtureOfExperts(64, 9, **options, rngs=nnx.Rngs(0)),
        linen.MixtureOfExperts(64, 9, **options),
    )
    parameters, own = nnx.to_pure_dict(nnx.state(layer)), twin.init(jax.random.key(0), X)["params"]
    assert jax.tree.map(np.shape, own) == jax.tree.map(np.shape, parameters)
    for each in (own, parameters):  # The experts are no part of a matrix's fan.
        assert each["experts"]["gate_up_proj"].std() == pytest.approx(64**-0.5, rel=0.05)
    call = {"where": X[..., 0] > 0, "return_routing": True}
    assert_close(twin.apply({"params": parameters}, X, **call), layer(X, **call))


@pytest.mark.slow
def test_both_layers_give_matmul_dtype_to_their_experts():
    options = {"num_experts": 6, "top_k": 2, "matmul_dtype": "float8_e4m3fn"}
    layer = MixtureOfExperts(64, 9, **options, rngs=nnx.Rngs(0))
    parameters = {"params": nnx.to_pure_dict(nnx.state(layer))}
    exact = linen.MixtureOfExperts(64, 9, num_experts=6, top_k=2).apply(parameters, X)
    assert_close(linen.MixtureOfExperts(64, 9, **options).apply(parameters, X), layer(X))
    assert 0.03 < relative_error(layer(X), exact) < 0.1


def test_padding_reaches_no_gradient():
    layer = MixtureOfExperts(64, 9, num_experts=6, top_k=2, shared_features=3, rngs=nnx.Rngs(0))
    where = X[..., 0] > 0
    gradients = jax.jit(nnx.grad(lambda layer, x, where: layer(x, where=where).sum()))
    dirty = np.where(where[..., None], X, np.nan)
    assert_close(gradients(layer, dirty, where), gradients(layer, X[where], None))


def test_a_router_cannot_take_more_experts_than_there_are():
    with pytest.raises(ValueError, match="`top_k` must be at most `num_experts`, 2"):
        linen.MixtureOfExperts(4, 4, num_experts=2, top_k=3)
