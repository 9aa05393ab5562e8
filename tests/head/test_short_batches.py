"""A short bfloat16 batch keeps its scores' gradient, in place of a sum of the weights' size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax._core import hardware
from fusedjax._core.implementation import Choice
from fusedjax.losses import cross_entropy
from tests.head.problems import make_head, make_problem
from tests.head.test_work import equations
from tests.parallel.meshes import LAYOUTS, run
from tests.parity import TOLERANCES, Api, assert_close, assert_parity

FEATURES = 72


@pytest.fixture
def triton(name_implementation):
    return name_implementation("triton")


def short_problem(**sizes):
    return make_problem(jnp.bfloat16, features=FEATURES, **sizes)


def loss(lib, hidden, kernel, bias, head=(), **options):
    return lib.linear_cross_entropy(hidden, make_head(lib, kernel, bias, **dict(head)), **options)


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (jnp.bfloat16, (3, 37), {}),
        (jnp.bfloat16, (130,), {"head": {"tied": True, "scale": 1.7}, "reduction": "sum"}),
        (np.float32, (3, 37), {"label_smoothing": 0.1}),
    ],
)
def test_values_and_gradients(triton, dtype, shape, options):
    inputs, constants = short_problem(shape=shape, vocab=1501)
    inputs["kernel"] = inputs["kernel"].astype(dtype)
    inputs["hidden"][~constants["where"]] = np.nan
    assert_parity(triton, lambda lib, **arrays: loss(lib, **arrays, **options), inputs, constants)


def test_each_tokens_own_loss(triton):
    def call(lib, hidden, kernel, bias, labels, where):
        def square(logits):
            return (logits**2).mean(-1)

        return lib.linear_loss(
            square, hidden, lib.Head(kernel, bias), where=where, reduction="none"
        )

    assert_parity(triton, call, *short_problem())


def test_no_counted_token_gives_zeros(triton):
    inputs, constants = short_problem()
    inputs["hidden"][:] = np.nan
    constants["where"] = np.zeros_like(constants["where"])
    gradients = jax.grad(lambda inputs: loss(triton, **inputs, **constants))(inputs)
    assert not any(each.any() for each in gradients.values())


@pytest.mark.parametrize(
    ("tokens", "chunk_size", "is_short"), [(112, None, True), (113, None, False), (112, 56, False)]
)
def test_only_longer_batches_have_a_float32_sum(triton, tokens, chunk_size, is_short):
    inputs, constants = short_problem(shape=(tokens,), vocab=512)
    differentiate = jax.grad(lambda x: loss(triton, **x, **constants, chunk_size=chunk_size))
    program = equations(jax.make_jaxpr(differentiate)(inputs).jaxpr)
    types = {out.aval.str_short() for each in program for out in each.outvars}
    assert (f"float32[{FEATURES},512]" not in types) == is_short


def test_each_example_of_a_vmap(triton):
    inputs, constants = short_problem()

    def call(lib, hidden, kernel, bias, labels, where):
        def of_row(hidden, labels, where):
            return loss(lib, hidden, kernel, bias, labels=labels, where=where)

        if lib is triton:
            return jax.vmap(of_row)(hidden, labels, where)
        return lib.xp.stack([*map(of_row, hidden, labels, where)])

    assert_parity(triton, call, inputs, constants)


@pytest.mark.parametrize("way", ["explicit", "manual"])
def test_on_a_mesh(triton, way):
    inputs, constants = short_problem(shape=(4, 12), vocab=532)
    letters = {"hidden": "bs.", "kernel": "fv", "bias": "v", "labels": "bs", "where": "bs"}

    def call(axes, hidden, kernel, bias, **rest):
        return triton.linear_cross_entropy(hidden, fusedjax.Head(kernel, bias), axes=axes, **rest)

    whole, split = (
        run(call, inputs, constants, letters, "", *mesh)
        for mesh in ((None, None), (way, LAYOUTS["all"]))
    )
    assert_close(split, jax.device_get(whole), TOLERANCES["bfloat16"])


def test_xla_stands_in_on_a_cpu(monkeypatch):
    choice = Choice(hardware.find_gpu() or hardware.INTERPRETER, "a test says so")
    monkeypatch.setattr(cross_entropy, "choose", lambda *args, **options: choice)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_parity(Api(None), loss, *short_problem())
