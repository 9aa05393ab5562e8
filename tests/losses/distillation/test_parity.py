"""Distillation losses, their metrics and their gradients against the float64 reference."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import torch_ref
from tests.losses.distillation.problems import (
    OBJECTIVES,
    WITH_LABELS,
    as_logits,
    make_distillation_problem,
    make_objective,
)
from tests.losses.head.problems import make_head
from tests.parity import Api, assert_close, assert_parity

TERMS = pytest.mark.parametrize("terms", [{}, WITH_LABELS], ids=["soft", "both"])
# The widths differ by more than a tile, and then by less. XLA has no tiles.
VOCABULARIES = [
    ("xla", 531, 200),
    ("xla", 200, 531),
    ("triton", 531, 200),
    ("triton", 200, 531),
    ("triton", 259, 256),
    ("triton", 256, 259),
]


def logits_call(name, **terms):
    def call(lib, logits, teacher, labels, where):
        objective = make_objective(lib, name, **terms)
        return lib.distillation_loss(logits, teacher, labels, objective, where=where)

    return call


def linear_call(name, head=(), teacher_head=(), chunk_size=32, **terms):
    def call(lib, hidden, kernel, bias, teacher, labels, where):
        own = make_head(lib, kernel, bias, **dict(head))
        other = make_head(lib, teacher["kernel"], teacher["bias"], **dict(teacher_head))
        rest = (lib.Teacher(teacher["hidden"], other), labels, make_objective(lib, name, **terms))
        return lib.linear_distillation_loss(hidden, own, *rest, where=where, chunk_size=chunk_size)

    return call


@pytest.mark.wide
@TERMS
@pytest.mark.parametrize("name", OBJECTIVES)
def test_distillation_loss(api, name, terms):
    assert_parity(api, logits_call(name, **terms), *as_logits(make_distillation_problem()))


@pytest.mark.wide(6)
@TERMS
@pytest.mark.parametrize("name", OBJECTIVES)
def test_linear_distillation_loss(api, name, terms):
    assert_parity(api, linear_call(name, **terms), *make_distillation_problem())


@pytest.mark.wide
@TERMS
@pytest.mark.parametrize(("api", "vocab", "teacher_vocab"), VOCABULARIES, indirect=["api"])
def test_unequal_vocabularies(api, vocab, teacher_vocab, terms):
    problem = make_distillation_problem(vocab=vocab, teacher_vocab=teacher_vocab)
    assert_parity(api, linear_call("jsd", **terms | {"temperature": 0.8}), *problem)
    assert_parity(api, logits_call("jsd", **terms), *as_logits(problem))


@pytest.mark.wide
@TERMS
@pytest.mark.parametrize("name", ["reverse_kl", "cosine"])
def test_every_option_of_both_heads(api, name, terms):
    head = {"tied": True, "scale": 1.3, "softcap": 6.0, "vocab_size": 290}
    teacher_head = {"scale": 0.7, "softcap": 9.0, "vocab_size": 280}
    call = linear_call(name, head, teacher_head, **terms | {"temperature": 1.7})
    assert_parity(api, call, *make_distillation_problem(padding=10))


@pytest.mark.wide
@TERMS
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bits(api, dtype, terms):
    problem = make_distillation_problem(dtype)
    assert_parity(api, linear_call("jsd", **terms), *problem, output_tolerance=1e-4)
    assert_parity(api, logits_call("jsd", **terms), *as_logits(problem), output_tolerance=1e-5)


def test_float64_stays_float64():
    with jax.enable_x64(True):
        problem = make_distillation_problem(np.float64)
        results = assert_parity(Api(None), linear_call("jsd", **WITH_LABELS), *problem)
    assert results["output"][0].dtype == np.float64


@pytest.mark.wide
def test_the_hard_term_alone(api):
    problem, terms = make_distillation_problem(), {"hard_weight": 0.5, "soft_weight": 0}
    results = assert_parity(api, linear_call("jsd", **terms), *problem)
    assert set(results["output"][1]) == {"hard_loss"}
    assert_parity(api, logits_call("jsd", **terms), *as_logits(problem))


@pytest.mark.wide
@pytest.mark.parametrize("name", ["jsd", "own"])
def test_weights_and_closed_over_arrays_get_their_gradients(api, name):
    def call(lib, numbers, **arrays):
        terms = {"hard_weight": numbers[0], "soft_weight": numbers[1]}
        if name == "own":
            terms["divergence_fn"] = lambda own, other: ((own - numbers[2] * other) ** 2).mean(-1)
        return linear_call(name, **terms)(lib, **arrays)

    inputs, constants = make_distillation_problem()
    assert_parity(api, call, inputs | {"numbers": np.array([0.3, 2, 0.5], np.float32)}, constants)


def test_the_teacher_gets_no_gradient(api):
    def call(lib, teacher_hidden, teacher_kernel, teacher, **arrays):
        teacher = teacher | {"hidden": teacher_hidden, "kernel": teacher_kernel}
        return linear_call("jsd")(lib, teacher=teacher, **arrays)

    inputs, constants = make_distillation_problem()
    inputs |= {f"teacher_{name}": constants["teacher"][name] for name in ("hidden", "kernel")}
    assert not assert_parity(api, call, inputs, constants)["gradient"]["teacher_kernel"].any()


@pytest.mark.slow
@hypothesis.given(
    tokens=st.integers(1, 40),
    vocab=st.integers(2, 400),
    teacher_vocab=st.integers(2, 400),
    chunk=st.integers(1, 40),
    terms=st.sampled_from([{}, WITH_LABELS]),
)
def test_any_shape_and_chunk(api, tokens, vocab, teacher_vocab, chunk, terms):
    problem = make_distillation_problem(vocab=vocab, teacher_vocab=teacher_vocab, shape=(tokens,))
    assert_parity(api, linear_call("forward_kl", chunk_size=chunk, **terms), *problem)


def stored_teacher(constants, k, temperature):
    hidden, kernel, bias = (torch.tensor(each).double() for each in constants["teacher"].values())
    options = {"temperature": temperature, "where": torch.tensor(constants["where"])}
    stored = torch_ref.linear_top_k(hidden, torch_ref.Head(kernel, bias), k, **options)
    return stored.log_probs.numpy().astype(np.float32), stored.indices.numpy().astype(np.int32)


@pytest.mark.wide
@pytest.mark.parametrize("k", [1, 7, 300])
def test_linear_top_k(api, k):
    _, constants = make_distillation_problem()
    hidden, kernel, bias = constants["teacher"].values()
    options = {"temperature": 1.7, "where": constants["where"], "chunk_size": 32}
    stored = api.linear_top_k(hidden, api.Head(kernel, bias), k, **options)
    log_probs, indices = stored_teacher(constants, k, 1.7)
    assert_close(stored.log_probs, log_probs)
    assert (stored.indices == indices).mean() > 0.999  # Rounding may swap two that nearly tie.
    assert stored.temperature == 1.7


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "k", "vocab"),
    [(name, 7, 300) for name in OBJECTIVES if name != "cosine"]
    + [("reverse_kl", 300, 300), ("jsd", 7, 250)],
)
def test_a_top_k_teacher(api, name, k, vocab):
    def call(lib, hidden, kernel, bias, stored, labels, where):
        rest = (lib.TopKTeacher(*stored, 1.7), labels, make_objective(lib, name, **WITH_LABELS))
        head, options = lib.Head(kernel, bias), {"where": where}
        linear = lib.linear_distillation_loss(hidden, head, *rest, chunk_size=32, **options)
        return linear, lib.distillation_loss(hidden @ kernel + bias[None, None], *rest, **options)

    inputs, constants = make_distillation_problem(vocab=vocab)
    log_probs, indices = stored_teacher(constants, k, 1.7)
    log_probs[~constants["where"]] = np.nan
    if name == "tvd":
        indices[0, ::2, 3:] = -1
    del constants["teacher"]
    assert_parity(api, call, inputs, constants | {"stored": (log_probs, indices)})
