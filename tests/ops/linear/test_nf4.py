"""4-bit weights, and the matmul for few rows that reads them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fusedjax
import torch_ref
from fusedjax._runtime.implementation import choose
from fusedjax.ops.linear import few_rows, nf4
from tests.models.meshes import make_mesh, needs_eight_devices
from tests.parity import TOLERANCES, assert_close, assert_parity


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_each_weight_goes_to_the_nearest_level_of_its_own_block():
    kernel = normal(3, 128, 5) * np.logspace(-6, 6, 5, dtype=np.float32)
    kernel[0, :64, 0] = 0
    expected = torch_ref.quantize_nf4(torch.from_numpy(kernel).double()).numpy()
    packed = fusedjax.quantize_nf4(kernel)
    np.testing.assert_allclose(packed.dequantize(), expected, rtol=1e-5)
    assert 8 * (packed.codes.nbytes + packed.scales.nbytes) == 4.5 * kernel.size


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_every_level_is_read_from_every_place_of_a_word(api, dtype):
    levels = np.random.default_rng(0).integers(16, size=(64, 256))
    weights = fusedjax.NF4.of_levels(levels, np.full((1, 256), 2.0, np.float32))
    found = api.nf4_matmul(jnp.eye(64, dtype=dtype), weights)
    np.testing.assert_array_equal(found, (2 * nf4.LEVELS[levels]).astype(dtype))


@pytest.mark.wide(4)
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("is_packed", [False, True], ids=["16 bits", "4 bits"])
@pytest.mark.parametrize(
    ("widths", "ranks"),
    [
        ((128, 64, 64), (16, 16, 16)),
        ((72, 8, 8), (16, 0, 32)),
        ((64, 64), (16, 16)),
        ((96, 96), (0, 0)),
        ((64, 64), (64, 64)),
    ],
    ids=["own ranks", "all ranks", "gate", "ragged gate", "gate of high rank"],
)
def test_projections_side_by_side(api, rows, is_packed, widths, ranks):
    """Two of them have a gate."""
    edges = (tuple(itertools.accumulate(each, initial=0)) for each in (widths, ranks))
    parts = few_rows.Parts(*edges, is_gated=len(widths) == 2)
    is_own = np.repeat(np.repeat(np.eye(len(widths)), ranks, 0), widths, 1)
    arrays = (
        normal(rows, 576) / 24,
        normal(576, sum(widths), seed=1),
        normal(576, sum(ranks), seed=2),
    )
    arrays += is_own * normal(*is_own.shape, seed=3) / 8, normal(sum(widths), seed=4)
    x, kernel, *factors, bias = (jnp.asarray(each, jnp.bfloat16) for each in arrays)
    weights = fusedjax.quantize_nf4(kernel) if is_packed else kernel
    given = few_rows.SideBySide(weights, *(factors if sum(ranks) else (None, None)), bias)
    found = few_rows.project(choose(api.implementation, x.dtype), parts, x, given)

    exact = x, weights.dequantize() if is_packed else kernel, *factors, bias
    x, kernel, first, second, bias = (np.asarray(each, np.float64) for each in exact)
    expected = x @ (kernel + first @ second) + bias
    if parts.is_gated:
        gate, up = np.split(expected, 2, 1)
        expected = gate / (1 + np.exp(-gate)) * up
    assert_close(found, expected, (1 + parts.is_gated) * TOLERANCES["bfloat16"])


@pytest.mark.wide(2)
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("is_packed", [False, True], ids=["16 bits", "4 bits"])
def test_experts_with_adapters(api, tokens, is_packed):
    shapes = {"x": (tokens, 64), "weights": (tokens, 2), "bias": (3, 128)}
    shapes |= {"a": (3, 64, 20), "b": (3, 20, 128), "c": (3, 64, 3), "d": (3, 3, 64)}
    inputs = {name: normal(*x, seed=at) / 4 for at, (name, x) in enumerate(shapes.items())}
    stacks = {"gate_up": normal(3, 64, 128) / 8, "down": normal(3, 64, 64, seed=9) / 8}
    constants = {"ids": np.random.default_rng(1).integers(-1, 3, (tokens, 2))}
    (constants if is_packed else inputs).update(stacks)

    def call(lib, x, weights, bias, a, b, c, d, ids, gate_up, down):
        both = map(lib.quantize_nf4, (gate_up, down)) if is_packed else (gate_up, down)
        options = {"gate_up_bias": bias, "gate_up_lora": (a, b), "down_lora": (c, d)}
        return lib.mixture_of_experts(x, *both, ids, weights, **options)

    found = assert_parity(api, call, inputs, constants)
    # With no gradient to keep anything for, one token takes a route of its own.
    assert_close(call(api, **inputs, **constants), found["output"])


@needs_eight_devices
def test_4_bit_experts_on_a_mesh_when_every_token_takes_one():
    """So many choices for one device take further rounds of the exchange."""
    stacks = jax.device_get([fusedjax.quantize_nf4(normal(4, 64, x) / 8) for x in (128, 64)])
    inputs = normal(64, 64), (normal(4, 64, 2) / 8, normal(4, 2, 128) / 8)
    routing = np.zeros((64, 2), np.int32), normal(64, 2)

    def gradients(axes):
        def loss(x, lora):
            y = fusedjax.mixture_of_experts(x, *stacks, *routing, gate_up_lora=lora, axes=axes)
            return jnp.sin(y).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(*inputs)

    expected = gradients(None)
    with jax.set_mesh(make_mesh("Auto", data=2)):
        assert_close(gradients(fusedjax.Axes(batch="data", experts="data")), expected)


def test_a_product_reads_both_its_operands_through_one_barrier():
    """On a GPU, XLA would otherwise unpack the weights of every layer at once, to read a prompt."""
    x, weights = normal(300, 64), fusedjax.quantize_nf4(normal(64, 8))
    program = jax.make_jaxpr(lambda *each: jnp.matmul(*nf4.operands(*each)))(x, weights)
    barrier, *_, product = program.eqns
    assert barrier.primitive.name == "optimization_barrier"
    assert len(barrier.invars) == 3
    assert product.invars[0] in barrier.outvars


def test_training_4_bit_weights_is_an_error():
    weights = fusedjax.quantize_nf4(normal(64, 2))

    def loss(scales):
        return fusedjax.nf4_matmul(normal(64), fusedjax.NF4(weights.codes, scales)).sum()

    with pytest.raises(TypeError, match="4-bit weights cannot be trained"):
        jax.grad(loss)(weights.scales)


def test_errors():
    with pytest.raises(ValueError, match="a multiple of 64"):
        fusedjax.quantize_nf4(normal(65, 64))
    with pytest.raises(TypeError, match="quantize_nf4"):
        fusedjax.nf4_matmul(normal(64), normal(64, 2))
    with pytest.raises(ValueError, match="must have uint16 codes"):
        fusedjax.nf4_matmul(normal(64), fusedjax.NF4(normal(16, 2), normal(1, 2)))
