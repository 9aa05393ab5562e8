"""A stored teacher keeps the mass of its other tokens, however small it is."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import Axes, Head, TopKTeacher, objectives
from tests.parallel.meshes import layout
from tests.parity import assert_close, assert_parity

HIDDEN = jnp.ones((1, 1))
PEAKED, FLAT = [30.0, 1, 0, 0], [0.0, 0, 0.5, 0]


def head_of(logits, **options):
    return Head(jnp.array([logits], jnp.float32), **options)


def reverse_kl(student, teacher, k):
    """Returns the divergence over the K + 1 buckets, and its gradient, in float64."""
    order = np.argsort(teacher)[::-1]
    log_q, log_p = (np.array(each) - np.logaddexp.reduce(each) for each in (student, teacher))
    gap = log_q - log_p
    gap[order[k:]] = np.logaddexp.reduce(log_q[order[k:]]) - np.logaddexp.reduce(log_p[order[k:]])
    loss = np.exp(log_q) @ gap
    return loss, np.exp(log_q) * (gap - loss)


def loss_and_gradient(api, student, stored, route="linear", **options):
    def loss(logits, stored):
        rest = stored, None, objectives.reverse_kl()
        if route == "logits":
            return api.distillation_loss(logits[None], *rest, **options)[0]
        return api.linear_distillation_loss(HIDDEN, Head(logits[None]), *rest, **options)[0]

    return jax.jit(jax.value_and_grad(loss))(jnp.array(student, jnp.float32), stored)


@pytest.mark.wide
@pytest.mark.parametrize("route", ["logits", "linear"])
@pytest.mark.parametrize(
    ("student", "teacher"),
    [
        (FLAT, PEAKED),
        (FLAT, [200.0, 199, 0, 0]),  # The tail is below float32's range.
        ([1e4, 1e4, 1e4 + 0.5, 1e4], [1e4 + 30, 1e4 + 29, 1e4, 1e4]),
    ],
)
def test_reverse_kl_to_a_peaked_teacher(api, route, student, teacher):
    stored = api.linear_top_k(HIDDEN, head_of(teacher), 2)
    assert_close(loss_and_gradient(api, student, stored, route), reverse_kl(student, teacher, 2))


@pytest.mark.wide
@pytest.mark.parametrize("top", [30.0, 200.0])
def test_forward_kl_from_a_peaked_student(api, top):
    teacher, student = np.array([2.0, 1, 0, 0]), np.array([top, 1, 0, 0])
    log_p, log_q = (each - np.logaddexp.reduce(each) for each in (teacher, student))
    stored = api.linear_top_k(HIDDEN, head_of(teacher), 2)

    def loss(logits):
        return api.distillation_loss(logits[None], stored, None, objectives.forward_kl())[0]

    # Each model is flat over the tail, so the bucket loses nothing.
    expected = np.exp(log_p) @ (log_p - log_q), np.exp(log_q) - np.exp(log_p)
    assert_close(jax.jit(jax.value_and_grad(loss))(student.astype(np.float32)), expected)


def test_on_a_split_vocabulary():
    axes = Axes(vocab="x", mesh=layout(Axes(vocab="x"), x=4).mesh("auto"))
    teacher, student = [30.0, 29, 0, 0, -1, 2], [0.0, 0, 0.5, 0, 1, 0]
    stored = fusedjax.linear_top_k(HIDDEN, head_of(teacher), 2, axes=axes)
    loss, gradient = reverse_kl(student, teacher, 2)
    actual = loss_and_gradient(fusedjax, [*student, 3, 3], stored, axes=axes)
    assert_close(actual, (loss, np.pad(gradient, (0, 2))))


@pytest.mark.wide
@pytest.mark.parametrize("route", ["logits", "linear"])
def test_a_larger_student_is_cut_to_the_teacher_s_vocabulary(route):
    stored = fusedjax.linear_top_k(HIDDEN, head_of(PEAKED), 2)
    loss, gradient = reverse_kl(FLAT, PEAKED, 2)
    actual = loss_and_gradient(fusedjax, [*FLAT, 3, 3], stored, route)
    assert_close(actual, (loss, np.pad(gradient, (0, 2))))


def test_one_dominant_token_s_tail_survives_in_the_two_arrays_alone():
    stored = fusedjax.linear_top_k(HIDDEN, head_of(PEAKED), 2)
    rebuilt = TopKTeacher(np.asarray(stored.log_probs), np.asarray(stored.indices))
    assert_close(loss_and_gradient(fusedjax, FLAT, rebuilt), reverse_kl(FLAT, PEAKED, 2))


@pytest.mark.slow
def test_entries_that_are_dropped_afterwards_join_the_tail():
    teacher = [3.0, 2, 1, 0]
    stored = fusedjax.linear_top_k(HIDDEN, head_of(teacher), 3)
    absent = dataclasses.replace(stored, indices=stored.indices.at[:, 2].set(-1))
    for shorter in (absent, jax.tree.map(lambda each: each[..., :2], stored)):
        assert_close(loss_and_gradient(fusedjax, FLAT, shorter), reverse_kl(FLAT, teacher, 2))


@pytest.mark.slow
def test_the_tail_outlives_log_probabilities_in_bfloat16():
    teacher = [30.0, 29.3, 0, 0]
    stored = fusedjax.linear_top_k(HIDDEN, head_of(teacher), 2)
    for gap in (-1, 1):  # Either rounding would fake a remainder, or hide it.
        log_probs = (stored.log_probs * (1 + gap * 2.0**-9)).astype(jnp.bfloat16)
        rounded = dataclasses.replace(stored, log_probs=log_probs)
        assert_close(loss_and_gradient(fusedjax, FLAT, rounded), reverse_kl(FLAT, teacher, 2), 6e-3)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["forward_kl", "reverse_kl", "jsd", "tvd"])
def test_the_reference_agrees(name):
    def call(lib, logits, hidden, kernel, where):
        stored = lib.linear_top_k(hidden, kernel, 5, temperature=0.5, where=where)
        objective = getattr(lib.objectives, name)(temperature=0.5)
        return lib.distillation_loss(logits, stored, None, objective)[0], stored.tail_log_prob

    rng = np.random.default_rng(0)
    logits, hidden, kernel = (
        rng.standard_normal(shape, np.float32) for shape in [(6, 40), (6, 8), (8, 37)]
    )
    constants = {"hidden": 5 * hidden, "kernel": kernel, "where": np.arange(6) != 2}
    assert_parity(fusedjax, call, {"logits": logits}, constants)


@pytest.mark.wide
def test_a_teacher_stored_without_its_tail_still_opens(api):
    """These arrays and this loss are from before `linear_top_k` gave a tail."""
    arrays = {"log_probs": np.array([[0, -29]], np.float32), "indices": np.array([[0, 1]])}
    rebuilt = TopKTeacher(*arrays.values(), 1.0)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(rebuilt)]
    assert paths == [".log_probs", ".indices"]
    pickled = object.__new__(TopKTeacher)
    vars(pickled).update(arrays, temperature=1.0, _has_leaf=False)
    for stored in (rebuilt, pickle.loads(pickle.dumps(pickled))):
        sliced = jax.tree.map(lambda each: each[:1], stored)
        assert_close(loss_and_gradient(api, FLAT, sliced)[0], 14.340245)
