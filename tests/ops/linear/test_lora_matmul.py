"""Projections with adapters, against the reference in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fusedjax
from tests.models.helpers import shapes_in
from tests.models.meshes import AXES, make_mesh, moved, needs_eight_devices
from tests.parity import assert_close, assert_parity, assert_stacked_parity

# The kernels take another path above 256 tokens.
FEW, MANY = (3,), (2, 131)


def problem(tokens, features=64, widths=(40,), ranks=(5,), dtype=np.float32):
    """A rank of 0 is no adapter."""
    rng, shapes = np.random.default_rng(0), {"x": (*tokens, features)}
    for at, (width, rank) in enumerate(zip(widths, ranks, strict=True)):
        shapes[f"w{at}"] = features, width
        if rank:
            shapes |= {f"a{at}": (features, rank), f"b{at}": (rank, width)}
    return {name: (rng.standard_normal(x) / 4).astype(dtype) for name, x in shapes.items()}


def together(lib, x, scale=0.5, **arrays):
    count = sum(name.startswith("w") for name in arrays)
    lists = ([arrays.pop(f"{kind}{at}", None) for at in range(count)] for kind in "wab")
    return lib.lora_matmul(x, *lists, scale=scale, **arrays)


@pytest.mark.wide(4)
@pytest.mark.parametrize("tokens", [FEW, MANY], ids=["few", "many"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"features": 45, "widths": (131, 7), "ranks": (1, 17)},
        {"widths": (24, 8, 16), "ranks": (4, 0, 16), "dtype": jnp.bfloat16},
        {"widths": (8,) * 6, "ranks": (2,) * 6},
        {"widths": (32,), "ranks": (80,), "dtype": np.float16},
    ],
    ids=["odd", "one without", "six", "high rank"],
)
def test_values_and_gradients(api, tokens, sizes):
    assert_parity(api, together, problem(tokens, **sizes), {})


@pytest.mark.wide(2)
@pytest.mark.parametrize("tokens", [FEW, MANY], ids=["few", "many"])
def test_float32_adapters_on_4_bit_weights(api, tokens):
    inputs = problem(tokens, 128, (72, 64), (4, 4))
    weights = {name: inputs.pop(name) for name in ("w0", "w1")}
    inputs["x"] = inputs["x"].astype(jnp.bfloat16)

    def call(lib, w0, w1, **arrays):
        return together(lib, w0=lib.quantize_nf4(w0), w1=lib.quantize_nf4(w1), **arrays)

    assert_parity(api, call, inputs, weights)


def test_an_update_too_small_for_the_weights_counts(api):
    x, kernel = jnp.ones((300, 64), jnp.bfloat16), jnp.tile(jnp.bfloat16([[1], [-1]]), (32, 8))
    y = api.lora_matmul(x, kernel, jnp.ones((64, 1)), jnp.full((1, 8), 2.0**-12))
    assert (y == 2.0**-6).all()


def test_dropout_is_one_mask_that_the_gradients_see_too(api):
    inputs, key = problem(MANY, 16, (8, 24), (3, 2)), jax.random.key(0)
    eye = jnp.eye(16)
    mask = api.lora_matmul(jnp.ones((*MANY, 16)), 0 * eye, eye, eye, dropout=0.25, key=key)
    assert sorted(np.unique(np.round(mask, 4))) == pytest.approx([0, 4 / 3], abs=1e-3)
    assert np.mean(mask == 0) == pytest.approx(0.25, abs=0.03)

    def call(lib, mask, x, **arrays):
        if lib.xp is jnp:
            return together(lib, x, **arrays, dropout=0.25, key=key)
        pairs = [[arrays[f"{kind}{at}"] for kind in "wab"] for at in range(2)]
        return [x @ w + 0.5 * (x * mask) @ a @ b for w, a, b in pairs]

    assert_parity(api, call, inputs, {"mask": np.where(mask == 0, 0, 4 / 3)})


def test_frozen_weights_cost_no_gradient_and_4_bits_are_all_that_is_kept(api):
    x, kernel, lora_a, lora_b = problem(MANY).values()
    packed = fusedjax.quantize_nf4(kernel)

    def passes(x, lora_a, lora_b):
        y, pull_back = jax.vjp(
            lambda *each: api.lora_matmul(each[0], packed, *each[1:]), x, lora_a, lora_b
        )
        assert kernel.shape not in [each.shape for each in jax.tree.leaves(pull_back)]
        return pull_back(y)

    jaxpr = jax.make_jaxpr(passes)(x, lora_a, lora_b)
    assert kernel.shape not in shapes_in(jaxpr.jaxpr, "dot_general")


@pytest.mark.wide(2)
@pytest.mark.parametrize("transform", ["vmap", "scan and checkpoint"])
def test_stacked_layers_under_transformations(api, transform):
    """On a GPU, XLA would fuse a kernel with the slices that such a loop reads and writes."""
    inputs = problem((320,), widths=(64,))
    stacked = {name: np.stack([each, each[::-1]]) for name, each in inputs.items()}
    assert_stacked_parity(api, lambda lib, **each: together(lib, **each)[0], stacked, transform)


@pytest.mark.parametrize("shape", [(0, 64, 8), (3, 0, 8), (3, 64, 0)])
def test_empty_arrays(api, shape):
    inputs = problem(shape[:1], shape[1], shape[2:])
    y, pull_back = jax.vjp(lambda each: together(api, **each)[0], inputs)
    assert y.shape == shape[::2]
    assert not any(np.any(each) for each in (y, *pull_back(y + 1)[0].values()))


@needs_eight_devices
@pytest.mark.wide(3)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("tensor", [1, 2])
def test_on_a_mesh(api, kind, tensor):
    inputs, mesh = problem((4, 6), widths=(8,)), make_mesh(kind, fsdp=2, sequence=2, tensor=tensor)
    specs = {"x": P(("data", "fsdp"), "sequence"), "w0": P("fsdp", "tensor")}

    def loss(inputs, **options):
        return jnp.sin(together(api, **inputs, **options)[0]).sum()

    expected = jax.grad(loss)(inputs)
    with jax.set_mesh(mesh):
        split = {name: jax.device_put(x, specs.get(name, P())) for name, x in inputs.items()}
        compiled = jax.jit(jax.grad(lambda each: loss(each, axes=AXES))).lower(split).compile()
        assert_close(compiled(split), expected)
    # Only an axis of tokens is a multiple of 3, and a device has 2 x 3 of them.
    gathered = [shape for shape in moved(compiled, "all-gather") if np.prod(shape) % 3 == 0]
    assert all(shape[:2] == (2, 3) for shape in gathered)


@needs_eight_devices
def test_inside_shard_map_the_adapters_gradients_are_summed(api):
    inputs, mesh = problem((8, 3)), make_mesh("Auto", data=4)
    specs = dict.fromkeys(inputs, P()) | {"x": P("data")}

    def call(each):
        return jnp.sin(together(api, **each)[0])

    split = jax.shard_map(call, mesh=mesh, in_specs=(specs,), out_specs=P("data"))
    assert_close(*(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(inputs) for f in (split, call)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel": np.ones((40, 64))}, ValueError, r"need `\.T`"),
        ({"lora_a": np.ones((5, 64))}, ValueError, "PEFT's factors"),
        ({"lora_b": None}, TypeError, "lora_b"),
        ({"kernel": [np.ones((64, 40))]}, ValueError, "must be as long"),
        ({"dropout": 0.1}, ValueError, "needs a `key`"),
        ({"dropout": 1}, ValueError, "below 1"),
        ({"scale": np.nan}, ValueError, "`scale` must be finite"),
    ],
)
def test_errors(changes, error, message):
    given = dict(zip(("x", "kernel", "lora_a", "lora_b"), problem(FEW).values(), strict=True))
    with pytest.raises(error, match=message):
        fusedjax.lora_matmul(**given | changes)
