"""A short bfloat16 batch keeps its scores' gradient, in place of a sum of the weights' size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax._runtime import hardware
from fusedjax._runtime.implementation import Choice
from fusedjax.losses import cross_entropy
from tests.losses.head.problems import make_head, make_problem
from tests.losses.head.test_work import equations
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


@pytest.mark.wide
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


def log_probs(lib, hidden, kernel, bias, head=(), **options):
    return lib.linear_log_probs(hidden, make_head(lib, kernel, bias, **dict(head)), **options)


def summed_log_probs(lib, **arguments):
    return log_probs(lib, **arguments).sum()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("frozen", "shape", "head", "options"),
    [
        (None, (3, 37), {}, {"return_entropy": True, "temperature": 0.7}),
        (None, (130,), {"tied": True, "softcap": 9.0, "vocab_size": 1490}, {}),
        ("kernel", (3, 37), {}, {}),
        ("hidden", (3, 37), {}, {}),
    ],
)
def test_log_probs(triton, frozen, shape, head, options):
    inputs, constants = short_problem(shape=shape, vocab=1501, padding=11)
    inputs["hidden"][~constants["where"]] = np.nan
    if frozen:
        constants[frozen] = inputs.pop(frozen)
    call = functools.partial(log_probs, head=head, **options)
    assert_parity(triton, call, inputs, constants)


@pytest.mark.parametrize(
    ("tokens", "chunk_size", "is_short"),
    [(1024, 1024, True), (1025, 1025, False), (64, 32, False)],
)
def test_log_probs_take_the_whole_vocabulary_only_if_short(triton, tokens, chunk_size, is_short):
    vocab = 2**18
    hidden = jax.ShapeDtypeStruct((tokens, FEATURES), jnp.bfloat16)
    kernel = jax.ShapeDtypeStruct((FEATURES, vocab), jnp.bfloat16)

    def total(hidden, kernel):
        labels = jnp.zeros(tokens, int)
        return triton.linear_log_probs(hidden, kernel, labels, chunk_size=chunk_size).sum()

    program = equations(jax.make_jaxpr(jax.grad(total, (0, 1)))(hidden, kernel).jaxpr)
    shapes = {getattr(out.aval, "shape", None) for each in program for out in each.outvars}
    assert ((chunk_size, vocab) in shapes) == is_short


@pytest.mark.parametrize("loss", [loss, summed_log_probs])
def test_no_counted_token_gives_zeros(triton, loss):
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


@pytest.mark.wide
@pytest.mark.parametrize("loss", [loss, log_probs])
def test_each_example_of_a_vmap(triton, loss):
    inputs, constants = short_problem()

    def call(lib, hidden, kernel, bias, labels, where):
        def of_row(hidden, labels, where):
            return loss(lib, hidden, kernel, bias, labels=labels, where=where)

        if lib is triton:
            return jax.vmap(of_row)(hidden, labels, where)
        return lib.xp.stack([*map(of_row, hidden, labels, where)])

    assert_parity(triton, call, inputs, constants)


@pytest.mark.wide
@pytest.mark.parametrize("way", ["explicit", "manual"])
@pytest.mark.parametrize(("loss", "result"), [(loss, ""), (log_probs, "bs")])
def test_on_a_mesh(triton, way, loss, result):
    inputs, constants = short_problem(shape=(4, 12), vocab=532, padding=40)
    letters = {"hidden": "bs.", "kernel": "fv", "bias": "v", "labels": "bs", "where": "bs"}

    def call(axes, **arrays):
        return loss(triton, head={"vocab_size": 492}, axes=axes, **arrays)

    whole, split = (
        run(call, inputs, constants, letters, result, *mesh)
        for mesh in ((None, None), (way, LAYOUTS["all"]))
    )
    assert_close(split, jax.device_get(whole), TOLERANCES["bfloat16"])


def test_xla_stands_in_on_a_cpu(monkeypatch):
    choice = Choice(hardware.find_gpu() or hardware.INTERPRETER, "a test says so")
    monkeypatch.setattr(cross_entropy, "choose", lambda *args, **options: choice)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_parity(Api(None), loss, *short_problem())
