"""`swap_layers` changes the norms' classes, and nothing else."""

import flax.linen as nn
import jax
import optax
import pytest
from flax import nnx

from fusedjax import nnx as fused
from tests.flax_layers.helpers import normal, randomised
from tests.parity import assert_close


class Doubled(nnx.RMSNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.shared = nnx.RMSNorm(8, epsilon=0.5, rngs=rngs)
        self.listed = nnx.List([nnx.LayerNorm(8, rngs=rngs), self.shared])
        self.named = nnx.Dict(group=nnx.GroupNorm(8, 2, rngs=rngs))
        self.plain = nnx.data({"inner": (nnx.RMSNorm(8, use_scale=False, rngs=rngs),)})
        self.sequence = nnx.Sequential(nnx.LayerNorm(8, rngs=rngs), jax.nn.tanh)
        self.own = Doubled(8, rngs=rngs)
        self.stack = nnx.vmap(lambda rngs: nnx.RMSNorm(8, rngs=rngs))(rngs.split(2))
        nnx.update(self, randomised(nnx.state(self)))

    def stock_norms(self):
        others = (self.named["group"], self.plain["inner"][0], self.sequence.layers[0], self.stack)
        return [*self.listed, *others]

    def __call__(self, x):
        for layer in (self.shared, *self.listed, self.named["group"], *self.plain["inner"]):
            x += layer(x)
        x = self.own(self.sequence(x))
        scan = nnx.scan(lambda x, layer: x + layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, self.stack)


def variables(model):
    return [(path, id(each)) for path, each in nnx.iter_graph(model) if isinstance(each, nnx.Param)]


def test_classes_change_and_objects_stay():
    model = Model()
    norms, before = model.stock_norms(), variables(model)
    assert fused.swap_layers(model) is None
    assert all(old is new for old, new in zip(norms, model.stock_norms(), strict=True))
    assert [type(each) for each in norms] == [
        getattr(fused, f"{name}Norm") for name in ("Layer", "RMS", "Group", "RMS", "Layer", "RMS")
    ]
    assert model.listed[1] is model.shared
    assert type(model.own) is Doubled
    assert variables(model) == before


def test_a_swapped_layer_is_as_if_it_were_made_ours():
    layer = nnx.LayerNorm(8, rngs=nnx.Rngs(0))
    fused.swap_layers(layer, implementation="xla")
    made = fused.LayerNorm(8, implementation="xla", rngs=nnx.Rngs(0))
    assert nnx.graphdef(layer) == nnx.graphdef(made)


def test_a_second_call_changes_only_a_named_implementation():
    model = Model()
    fused.swap_layers(model, implementation="xla")
    graph = nnx.graphdef(model)
    fused.swap_layers(model, implementation="xla")
    fused.swap_layers(model)
    assert nnx.graphdef(model) == graph
    fused.swap_layers(model, implementation="triton")
    assert {each.implementation for each in model.stock_norms()} == {"triton"}


def test_training_goes_on_with_the_same_optimizer_and_step(name_implementation):
    @nnx.jit
    def step(model, optimizer):
        traced.append(type(model.shared))
        optimizer.update(model, nnx.grad(lambda model: (model(x) * weights).mean())(model))

    name_implementation("triton")
    x, weights = normal((1, 3, 8)), normal((1, 3, 8), seed=1)
    model, traced = Model(), []
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    step(model, optimizer)
    stock, stock_optimizer = nnx.clone((model, optimizer))
    fused.swap_layers(model, implementation="triton")
    step(model, optimizer)
    step(stock, stock_optimizer)
    assert_close(nnx.state((model, optimizer)), nnx.state((stock, stock_optimizer)), 1e-4)
    assert traced[-1] is fused.RMSNorm  # The step did not replay Flax's layers from its cache.


def test_bad_input_raises_and_changes_nothing():
    with pytest.raises(TypeError, match=r"`model` must be an `nnx\.Module`.*Received RMSNorm"):
        fused.swap_layers(nn.RMSNorm())
    layer = nnx.RMSNorm(8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="`implementation` must be one of"):
        fused.swap_layers(layer, implementation="cuda")
    assert type(layer) is nnx.RMSNorm
