"""`GatedMLP` with an adapter on its last projection, whose kernels keep no gated product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from fusedjax.nnx import AdaptedLinear, Adapter, GatedMLP
from fusedjax.ops.gated.api import Gated
from fusedjax.ops.linear import gated_passes
from tests.models.meshes import AXES, make_mesh, needs_eight_devices
from tests.parity import assert_close, assert_parity, assert_stacked_parity

TOKENS = 2, 131


@pytest.fixture
def api(name_implementation):
    return name_implementation("triton")


def problem(tokens=TOKENS, features=24, width=72, rank=5, dtype=np.float32):
    shapes = {"gate": (features, width), "up": (features, width), "down": (width, features)}
    shapes |= {"lora_a": (width, rank), "lora_b": (rank, features), "bias": (features,)}
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(x) / x[0] ** 0.5 for name, x in shapes.items()}
    arrays["x"] = rng.standard_normal((*tokens, features))
    return {name: each.astype(dtype) for name, each in arrays.items()}


def mlp(lib, x, gate, up, down, lora_a, lora_b, bias, activation="silu", quantize=None, **options):
    if lib.xp is not jnp:
        product = (lib.swiglu if activation == "silu" else lib.geglu)(x @ gate, x @ up)
        weights = lib.quantize_nf4(down) if quantize else down
        return lib.lora_matmul(product, weights, lora_a, lora_b, scale=0.5) + bias
    shared = {"implementation": lib.implementation, "axes": options.pop("axes", None)}
    rngs, rank, dropout = nnx.Rngs(0), len(lora_b), options.pop("dropout", 0.0)
    layer = GatedMLP(*gate.shape, activation=activation, **options, **shared, rngs=rngs)
    lora = Adapter(down.shape, rank, alpha=rank / 2, dropout=dropout, rngs=rngs)
    lora.lora_a, lora.lora_b = nnx.LoRAParam(lora_a), nnx.LoRAParam(lora_b)
    projections = layer.gate_proj, layer.up_proj, layer.down_proj
    for projection, weights in zip(projections, (gate, up, down), strict=True):
        projection.kernel = nnx.Param(weights)
    layer.down_proj.bias = nnx.data(nnx.Param(bias))
    layer.down_proj = AdaptedLinear(layer.down_proj, lora=lora, quantize=quantize, **shared)
    return layer(x)


@pytest.mark.wide(3)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"features": 45, "width": 131, "rank": 17}, {"activation": "gelu"}),
        ({"tokens": (3,)}, {}),
        ({"dtype": jnp.bfloat16}, {"chunk_size": 100}),
        ({"rank": 80}, {}),
        pytest.param(
            {"tokens": (3000,), "features": 512, "width": 1408, "dtype": jnp.bfloat16},
            {},
            marks=pytest.mark.gpu,
        ),
        pytest.param(
            {"tokens": (1001,), "features": 333, "width": 1001, "rank": 64, "dtype": jnp.bfloat16},
            {"activation": "gelu"},
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["odd", "few", "chunks", "high rank", "real tiles", "odd real tiles"],
)
def test_values_and_gradients(api, sizes, options):
    inputs = problem(**sizes)
    # On a CPU, XLA sums a bias's gradient in bfloat16, as it does for `nnx.Linear`.
    frozen = {"bias": inputs.pop("bias")} if "dtype" in sizes else {}
    assert_parity(api, lambda lib, **each: mlp(lib, **each, **options), inputs, frozen)


def test_on_4_bit_weights(api):
    inputs = problem(width=128)
    frozen = {name: inputs.pop(name) for name in ("gate", "up", "down")}
    assert_parity(api, lambda lib, **each: mlp(lib, **each, quantize="nf4"), inputs, frozen)


@pytest.mark.wide(2)
@pytest.mark.parametrize("transform", ["vmap", "scan and checkpoint"])
def test_stacked_layers_under_transformations(api, transform):
    """The backward kernel overwrites `gate` and `up`, which a loop reads as slices."""
    stacked = {name: np.stack([each, each[::-1]]) for name, each in problem((320,)).items()}
    assert_stacked_parity(api, mlp, stacked, transform)


def test_only_the_two_halves_are_kept_and_they_serve_twice(api):
    output, pull_back = jax.vjp(lambda each: mlp(api, **each), problem())
    kept = [each.size for each in jax.tree.leaves(pull_back)]
    assert kept.count(np.prod(TOKENS) * 72) == 2
    first, (second, third) = (
        pull_back(output),
        jax.jit(lambda f, y: (f(y), f(-y)))(pull_back, output),
    )
    assert_close([second, jax.tree.map(jnp.negative, third)], [first, first])


def test_a_recomputed_layer_makes_the_product_only_once(api, monkeypatch):
    calls, forward = [], Gated.forward

    def counted(*arguments):
        product, _ = forward(*arguments)
        return jax.pure_callback(lambda x: calls.append(x) or x, product, product), None

    monkeypatch.setattr(Gated, "forward", counted)
    inputs = problem()
    frozen = {"down": inputs.pop("down")}
    loss = jax.checkpoint(lambda each: mlp(api, **each, **frozen).sum())
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(inputs))
    gated_passes.apply.clear_cache()
    assert len(calls) == 1


def test_dropout_still_reaches_the_adapter(api):
    inputs = problem()
    assert not np.allclose(mlp(api, **inputs, dropout=0.5), mlp(api, **inputs), atol=1e-2)


@needs_eight_devices
@pytest.mark.wide
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh(api, kind):
    inputs = problem((4, 6), width=16)
    specs = {"x": P(("data", "fsdp"), "sequence"), "down": P(None, "fsdp")}

    def loss(inputs, **options):
        return jnp.sin(mlp(api, **inputs, **options)).sum()

    expected = jax.jit(jax.grad(loss))(inputs)
    with jax.set_mesh(make_mesh(kind, fsdp=2, sequence=2)):
        split = {name: jax.device_put(x, specs.get(name, P())) for name, x in inputs.items()}
        assert_close(jax.jit(jax.grad(lambda each: loss(each, axes=AXES)))(split), expected)
