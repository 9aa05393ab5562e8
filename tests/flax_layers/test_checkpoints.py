"""Parameters saved from Flax's layers load into ours, and ours into Flax's."""

import subprocess
import sys

import flax.linen as nn
import jax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

from tests.flax_layers.helpers import (
    OURS,
    STOCK,
    assert_identical,
    normal,
    output_and_gradients,
    randomised,
)
from tests.parity import assert_close

X = (2, 3, 12)


class NnxBlock(nnx.Module):
    """Every layer, from Flax alone if no implementation is given."""

    def __init__(self, implementation=None):
        rngs = nnx.Rngs(0)
        library = OURS["nnx"] if implementation else STOCK["nnx"]
        options = {"rngs": rngs} | ({"implementation": implementation} if implementation else {})
        self.layers = nnx.List(
            [
                library.RMSNorm(12, **options),
                library.LayerNorm(12, **options),
                library.GroupNorm(12, 3, **options),
                (library.GatedMLP if implementation else NnxMLP)(12, 20, **options),
                library.LMHead(12, 7, rngs=rngs)
                if implementation
                else nnx.Linear(12, 7, use_bias=False, rngs=rngs),
            ]
        )

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class NnxMLP(nnx.Module):
    def __init__(self, features, inner, rngs):
        self.gate_proj = nnx.Linear(features, inner, use_bias=False, rngs=rngs)
        self.up_proj = nnx.Linear(features, inner, use_bias=False, rngs=rngs)
        self.down_proj = nnx.Linear(inner, features, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class LinenBlock(nn.Module):
    implementation: str | None = None

    @nn.compact
    def __call__(self, x):
        library = OURS["linen"] if self.implementation else STOCK["linen"]
        options = {"implementation": self.implementation} if self.implementation else {}
        x = library.LayerNorm(**options)(library.RMSNorm(**options)(x))
        x = library.GroupNorm(3, **options)(x)
        if self.implementation:
            x = library.GatedMLP(12, 20, **options, name="mlp")(x)
            return library.LMHead(7, name="lm_head")(x)
        return nn.Dense(7, use_bias=False, name="lm_head")(LinenMLP(name="mlp")(x))


class LinenMLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        gate = nn.Dense(20, use_bias=False, name="gate_proj")(x)
        up = nn.Dense(20, use_bias=False, name="up_proj")(x)
        return nn.Dense(12, use_bias=False, name="down_proj")(jax.nn.silu(gate) * up)


def results(model):
    graph, state = nnx.split(model)
    return output_and_gradients(lambda state, x: nnx.merge(graph, state)(x), state, normal(X))


def trained_stock_model():
    model = NnxBlock()
    nnx.update(model, randomised(nnx.state(model)))
    return model


@pytest.mark.wide
def test_nnx_through_orbax(implementation, tmp_path):
    def load(source, implementation, folder):
        graph, abstract = nnx.split(nnx.eval_shape(lambda: NnxBlock(implementation)))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / folder, nnx.state(source))
            checkpointer.wait_until_finished()
            return nnx.merge(graph, checkpointer.restore(tmp_path / folder, abstract))

    stock = trained_stock_model()
    ours = load(stock, implementation, "stock")
    assert_close(results(ours), results(stock))
    assert_identical(nnx.state(load(ours, None, "ours")), nnx.state(stock))


def test_nnx_through_bytes():
    def load(source, target):
        saved = serialization.to_bytes(nnx.to_pure_dict(nnx.state(source)))
        nnx.update(target, serialization.from_bytes(nnx.to_pure_dict(nnx.state(target)), saved))
        return target

    assert_identical(nnx.state(NnxBlock("xla")), nnx.state(NnxBlock()))  # One seed, one start.
    stock = trained_stock_model()
    ours = load(stock, NnxBlock("xla"))
    assert_close(ours(normal(X)), stock(normal(X)))
    assert_identical(nnx.state(load(ours, NnxBlock())), nnx.state(stock))


def test_linen_through_bytes(implementation):
    x, stock, ours = normal(X), LinenBlock(), LinenBlock(implementation)
    stock_shapes, our_shapes = (
        jax.eval_shape(each.init, jax.random.key(0), x) for each in (stock, ours)
    )
    variables = randomised(stock_shapes)
    loaded = serialization.from_bytes(our_shapes, serialization.to_bytes(variables))
    assert_close(
        output_and_gradients(ours.apply, loaded, x), output_and_gradients(stock.apply, variables, x)
    )
    returned = serialization.from_bytes(stock_shapes, serialization.to_bytes(loaded))
    assert_identical(returned, variables)


def test_importing_needs_jax_alone_and_starts_no_backend():
    program = """if True:
        import sys, fusedjax
        assert "flax" not in sys.modules
        from fusedjax import nnx
        import fusedjax.linen
        from jax._src import xla_bridge
        assert "triton" not in sys.modules and not xla_bridge.backends_are_initialized()
        print(*nnx.__all__, "and", *fusedjax.linen.__all__)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    layers = "GatedMLP GroupNorm LMHead LayerNorm MixtureOfExperts RMSNorm attention_fn"
    assert (
        done.stdout.strip()
        == f"AdaptedLinear Adapter GatedDeltaNet {layers} swap_layers and {layers}"
    ), done.stderr
