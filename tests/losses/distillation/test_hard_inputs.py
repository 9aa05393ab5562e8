"""Inputs on which distillation is known to go wrong, each with its right value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import Head, Teacher, TopKTeacher, objectives
from tests.losses.distillation.problems import make_distillation_problem
from tests.losses.distillation.test_parity import linear_call, logits_call
from tests.parity import Api, assert_close, assert_parity, run_both

LN_2 = np.log(2)
KERNEL_DIVERGENCES = [objectives.jsd, objectives.forward_kl, objectives.reverse_kl, objectives.tvd]


@functools.cache
def differentiated(route, implementation):
    """Tests that differ only in their numbers share a compiled program."""
    api = Api(implementation)

    def loss(student, teacher, labels, objective):
        if route == "logits":
            return api.distillation_loss(student[None], teacher[None], labels, objective)
        own, other = (Head(jnp.zeros((1, each.size)), each) for each in (student, teacher))
        hidden = jnp.ones((1, 1))
        return api.linear_distillation_loss(hidden, own, Teacher(hidden, other), labels, objective)

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


@pytest.fixture(params=["logits", "linear"])
def run(request, api):
    """Returns the loss, metrics and gradient for one token's logits."""
    differentiate = differentiated(request.param, api.implementation)

    def run(objective, student, teacher, label=None):
        arrays = [jnp.array(each, jnp.float32) for each in (student, teacher)]
        labels = None if label is None else jnp.array([label])
        (value, metrics), gradient = differentiate(*arrays, labels, objective)
        return float(value), jax.tree.map(float, metrics), gradient.tolist()

    return run


def near(expected):
    return pytest.approx(expected, abs=1e-6)


def test_ignored_tokens_count_in_neither_term(api):
    labels, objective = jnp.array([0, -100]), objectives.jsd(hard_weight=0.5)
    student, teacher = jnp.zeros((2, 2)), jnp.array([[0.0, 0], [9, 0]])
    for loss, metrics in (
        api.distillation_loss(student, teacher, labels, objective),
        api.linear_distillation_loss(
            student, jnp.eye(2), Teacher(teacher, jnp.eye(2)), labels, objective
        ),
    ):
        assert jax.tree.map(float, metrics) == near({"hard_loss": LN_2, "soft_loss": 0})
        assert float(loss) == near(LN_2 / 2)


@pytest.mark.wide
def test_the_larger_vocabulary_is_cut(run):
    assert run(objectives.jsd(), [-5, -5], [-5, -5, 3]) == (near(0), near({"soft_loss": 0}), [0, 0])
    _, metrics, _ = run(objectives.jsd(hard_weight=1.0), [0, 0, LN_2], [-5, -5], label=2)
    assert metrics == near({"hard_loss": LN_2, "soft_loss": 0})


@pytest.mark.wide
def test_a_token_that_the_teacher_bans(run):
    loss, _, gradient = run(objectives.forward_kl(), [0, 0], [0, -np.inf])
    assert (loss, gradient) == (near(LN_2), near([-0.5, 0.5]))
    assert np.isfinite(run(objectives.jsd(), [0, 0], [0, -np.inf])[2]).all()


@pytest.mark.wide
@pytest.mark.parametrize("make", [*KERNEL_DIVERGENCES, objectives.cosine])
def test_tokens_that_both_ban_change_nothing(run, make):
    banned, objective = [-np.inf] * 200, make(hard_weight=0.5, temperature=2.0)
    loss, _, gradient = run(objective, [*banned, 1, 3], [*banned, 2, 1], label=200)
    expected, _, expected_gradient = run(objective, [1, 3], [2, 1], label=0)
    assert (loss, gradient) == (near(expected), near([0] * 200 + expected_gradient))


def test_an_infinite_term_that_is_scheduled_to_zero_is_off(run):
    objective = objectives.reverse_kl(hard_weight=1.0, soft_weight=jnp.zeros(()))
    loss, metrics, gradient = run(objective, [0, 0], [0, -np.inf], label=0)
    assert (loss, metrics["soft_loss"], gradient) == (near(LN_2), np.inf, near([-0.5, 0.5]))


def test_disjoint_models_and_huge_logits(run):
    student, teacher = [10_000, 10_300], [10_300, 10_000]
    assert run(objectives.jsd(), student, teacher)[0] == near(LN_2)
    assert run(objectives.forward_kl(), student, teacher)[::2] == (near(300), near([-1, 1]))


@pytest.mark.wide(4)
@pytest.mark.parametrize("make", KERNEL_DIVERGENCES)
def test_a_nan_from_the_teacher_shows(run, make):
    loss, _, gradient = run(make(), [0, 0], [0, np.nan])
    assert np.isnan([loss, *gradient]).all()


@pytest.mark.parametrize("hard_weight", [None, 1.0])
def test_a_label_past_the_vocabulary_gives_nan(run, hard_weight):
    assert np.isnan(run(objectives.jsd(hard_weight=hard_weight), [0, 0], [0, 0], label=2)[0])


@pytest.mark.wide
def test_cosine_moves_a_student_whose_logits_are_zero(run):
    loss, _, gradient = run(objectives.cosine(), [0, 0], [1, 0])
    assert loss == 1
    assert -np.inf < gradient[0] < 0


def biased_exp2(x):
    return (np.exp2(x.astype(np.float64)) * np.where(x == 0, 1, 1 - 8e-8)).astype(x.dtype)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["jsd", "forward_kl", "reverse_kl"])
def test_a_student_near_its_teacher_keeps_its_digits(api, name, monkeypatch):
    """The divergence is about 1e-3, and a normaliser's rounding alone is 1e-7 of each row."""
    if api.implementation == "triton":
        # A GPU's exponential is biased in its last place. The interpreter's is made so too.
        monkeypatch.setattr(
            "triton.runtime.interpreter.InterpreterBuilder.create_exp2",
            lambda builder, exponents: builder.unary_op(exponents, biased_exp2),
        )
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((64, 500), np.float32)
    teacher = logits + 0.1 * rng.standard_normal(logits.shape, np.float32)
    constants = {"teacher": teacher, "labels": np.zeros(64, np.int32), "where": np.ones(64, bool)}
    assert_parity(api, logits_call(name), {"logits": logits}, constants, tolerance=2e-5)


@pytest.mark.wide
def test_small_float16_gradients_do_not_flush(api):
    def call(lib, **arrays):
        return linear_call("jsd", chunk_size=None, soft_weight=2.0**-20)(lib, **arrays)[0] * 2.0**20

    sizes = {"vocab": 4000, "teacher_vocab": 4000, "shape": (16,)}
    inputs, constants = make_distillation_problem(np.float16, **sizes)
    inputs["kernel"] = inputs["kernel"].astype(np.float32)
    actual, expected = run_both(api, call, inputs, constants)
    assert_close(actual["gradient"], expected["gradient"], 2e-3)


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
@pytest.mark.parametrize("make", [objectives.jsd, objectives.cosine])
def test_no_counted_token_gives_zero(api, shape, make):
    def loss(hidden, kernel):
        rest = jnp.full(shape, -100), make(hard_weight=1.0)
        linear = api.linear_distillation_loss(hidden, kernel, Teacher(hidden, kernel), *rest)
        return linear[0] + api.distillation_loss(hidden, hidden, *rest)[0], linear[1]

    differentiate = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
    results = differentiate(jnp.full((*shape, 4), jnp.nan), jnp.ones((4, 5)))
    assert not any(np.any(each) for each in jax.tree.leaves(results))


def test_a_stored_teacher_whose_mass_rounds_to_one():
    stored = TopKTeacher(jnp.zeros((1, 1)), jnp.zeros((1, 1), int))
    loss, _ = fusedjax.distillation_loss(jnp.zeros((1, 2)), stored, None, objectives.reverse_kl())
    assert float(loss) == pytest.approx(np.log(0.5) - np.log(2.0**-23) / 2, rel=1e-5)


def test_a_position_that_was_not_stored_teaches_nothing():
    hidden, kernel = jnp.eye(2), jnp.arange(18.0).reshape(2, 9) / 9
    stored = fusedjax.linear_top_k(hidden, kernel, 3, where=jnp.array([1, 0]))
    assert stored.indices[1].tolist() == [-1] * 3
    loss, _ = fusedjax.linear_distillation_loss(hidden, kernel, stored, None, objectives.jsd())
    assert float(loss) == near(0)


def test_logits_stored_in_place_of_log_probabilities_raise_or_give_nan():
    stored = TopKTeacher(jnp.array([[3.0, 2.0]]), jnp.array([[0, 1]]))
    arguments = jnp.zeros((1, 9)), stored, None, objectives.jsd()
    with pytest.raises(ValueError, match="must add up to at most 1"):
        fusedjax.distillation_loss(*arguments)
    assert jnp.isnan(jax.jit(fusedjax.distillation_loss)(*arguments)[0])


@pytest.mark.wide(3)
@pytest.mark.parametrize("mask", [-1e30, float(np.finfo(np.float32).min)])
def test_the_cosine_of_huge_logits(run, mask):
    loss, _, gradient = run(objectives.cosine(), [mask, mask / 2, 1], [mask, 0, 2])
    assert_close(loss, 1 - 2 / np.sqrt(5))
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("soft_weight", [None, 1.0])
def test_a_64_bit_label_does_not_wrap_round_to_a_valid_one(soft_weight):
    hidden, kernel = jnp.ones((1, 2)), jnp.ones((2, 3))
    objective = objectives.jsd(hard_weight=1.0, soft_weight=soft_weight)
    rest = Teacher(hidden, kernel), np.array([2**32 + 1]), objective
    with pytest.raises(ValueError, match="Received 4294967297"):
        fusedjax.linear_distillation_loss(hidden, kernel, *rest)


def test_top_k_never_picks_padding_over_a_banned_token(api):
    bias = jnp.full(131, -jnp.inf).at[130].set(0)
    stored = api.linear_top_k(jnp.ones((1, 1)), Head(jnp.zeros((1, 131)), bias), 5)
    assert stored.log_probs[0].tolist() == [0] + 4 * [-np.inf]
    assert stored.indices[0, 0] == stored.indices.max() == 130
    assert len(set(stored.indices[0].tolist())) == 5


def test_a_stored_teacher_can_be_sliced_and_keeps_its_temperature():
    hidden, kernel = jnp.ones((4, 2)), jnp.ones((2, 9))
    stored = jax.jit(lambda hidden: fusedjax.linear_top_k(hidden, kernel, 3, temperature=2))(hidden)
    first = jax.tree.map(lambda array: array[:1], stored)
    assert (first.indices.shape, first.temperature) == ((1, 3), 2)

    def loss(objective):
        return fusedjax.distillation_loss(jnp.zeros((1, 9)), first, None, objective)[0]

    assert float(jax.jit(loss)(objectives.jsd(temperature=2.0))) == near(0)
    assert jnp.isnan(jax.jit(loss)(objectives.jsd(temperature=1.0)))
