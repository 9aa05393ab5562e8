"""Inputs that go wrong only once they are split."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import Axes, Head, Rollout, Teacher, objectives
from tests.losses.head.problems import ROUTES, make_problem, picked_log_softmax
from tests.losses.head.transformations import TRANSFORMS
from tests.parallel.losses import CASES, LETTERS, all_arrays
from tests.parallel.meshes import LAYOUTS, WAYS, layout, needs_eight_devices, place, program, run
from tests.parity import Api, assert_close, assert_parity

XLA = Api("xla")
OUR_ROUTES = [name for name in ROUTES if name != "own_loss"]


def on_vocab_shards(shards):
    where = layout(Axes(vocab="x"), x=shards)
    return Axes(vocab="x", mesh=where.mesh("auto"))


@pytest.mark.wide
@pytest.mark.parametrize("devices", [1, 2, 8])
def test_no_gradient_is_scaled_by_the_number_of_devices(api, devices):
    """The reference is float64's, and the first shard is all padding."""
    inputs, constants = make_problem(shape=(8, 5), features=16, vocab=40)
    constants["labels"][:4] = -100
    mesh = layout(Axes(), x=devices).mesh("auto")

    def call(lib, hidden, kernel, bias, labels, where):
        axes = {"axes": Axes(batch="x", vocab="x", mesh=mesh)} if lib.xp is jnp else {}
        return lib.linear_cross_entropy(hidden, lib.Head(kernel, bias), labels, where=where, **axes)

    assert_parity(api, call, inputs, constants)


@pytest.mark.parametrize("way", WAYS)
def test_no_token_is_lost_at_a_seam(way):
    def shift(axes, labels, segments, where, noise, rows):
        rollout = Rollout(where, rows, noise, sampler_ratio=-noise).shift(axes=axes)
        ids = fusedjax.shift_labels(labels, segment_ids=segments, where=where, axes=axes)
        return (ids, rollout.mask, rollout.old_log_probs, rollout.sampler_ratio), rollout.advantages

    # One token of a row on each device, where a field has the shape of one value a row.
    names = ("labels", "segments", "where", "noise")
    arrays = {name: all_arrays()[name][:, :8] for name in names} | {"rows": all_arrays()["rows"]}
    where = LAYOUTS["sequence"]
    split = jax.jit(program(shift, way, where, LETTERS, ("bs", "b")))
    actual = split(place(arrays, way, where, LETTERS))
    jax.tree.map(np.testing.assert_array_equal, actual, shift(None, **arrays))


@pytest.mark.wide
@pytest.mark.parametrize("route", OUR_ROUTES)
def test_logits_that_lie_far_apart_on_different_shards(api, route):
    """The label is 200 below another shard's logit, one shard is banned, and one is padding."""
    logits = jnp.array([[-300.0, -301, -100, -400, -jnp.inf, -jnp.inf, jnp.nan, jnp.nan]])
    if route == "stored_logits":  # Smoothing makes a banned logit's loss infinite.
        logits = jnp.maximum(logits, -1e4)

    def loss(bias):
        head = Head(jnp.zeros((1, 8)), bias, vocab_size=6, axes=on_vocab_shards(4))
        return ROUTES[route](api, jnp.ones((1, 1)), head, jnp.array([0]))

    value, gradient = jax.jit(jax.value_and_grad(loss))(logits[0])
    assert_close((value, gradient), (200, np.array([-1, 0, 1, 0, 0, 0, 0, 0])))


def test_a_divergence_with_a_banned_shard(api):
    def loss(bias, axes):
        teacher = Teacher(jnp.ones((1, 1)), Head(jnp.arange(4.0)[None], bias - 300))
        rest = (Head(jnp.zeros((1, 4)), bias), teacher, None, objectives.reverse_kl())
        return api.linear_distillation_loss(jnp.ones((1, 1)), *rest, axes=axes)[0]

    bias = jnp.array([-jnp.inf, -jnp.inf, -200.0, -200.0])
    differentiate = jax.jit(jax.value_and_grad(loss))
    assert_close(differentiate(bias, on_vocab_shards(2)), differentiate(bias, None))


@pytest.mark.parametrize("label", [6, 8, 2**30])
def test_a_label_in_the_padding_or_past_it_gives_nan(api, label):
    head = Head(jnp.zeros((1, 8)), vocab_size=6, axes=on_vocab_shards(4))
    values = jax.jit(api.linear_log_probs)(jnp.ones((2, 1)), head, jnp.array([label, 5]))
    np.testing.assert_allclose(values, [np.nan, -np.log(6)], rtol=1e-6)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_activations_and_a_vocabulary_that_does_not_divide(api, dtype):
    inputs, constants = make_problem(shape=(4, 6), features=16, vocab=53)
    inputs["hidden"] = inputs["hidden"].astype(dtype)
    where = LAYOUTS["fsdp_and_vocab"]

    def call(lib, hidden, kernel, bias, labels, **options):
        if lib.xp is jnp:
            options["axes"] = Axes(batch="x", features="x", vocab="y", mesh=where.mesh("auto"))
        head = lib.Head(kernel, bias)
        log_probs = lib.linear_log_probs(hidden, head, labels, **options)
        return lib.linear_cross_entropy(hidden, head, labels, **options), log_probs

    assert_parity(api, call, inputs, constants, tolerance=8e-3 if dtype == jnp.bfloat16 else 1e-3)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("way", "columns", "shards"), [("explicit", 64, 4), ("auto", 112, 4), ("auto", 64, 1)]
)
def test_a_teacher_with_other_columns(way, columns, shards):
    def distil(axes, hidden, kernel, logits, teacher_kernel, teacher_logits, labels):
        teacher, jsd = Teacher(hidden, teacher_kernel), objectives.jsd(hard_weight=0.3)
        return (
            fusedjax.linear_distillation_loss(hidden, kernel, teacher, labels, jsd, axes=axes),
            fusedjax.distillation_loss(logits, teacher_logits, labels, jsd, axes=axes),
        )

    arrays = all_arrays()
    inputs = {name: arrays[name] for name in ("hidden", "kernel", "logits")}
    constants = {
        f"teacher_{name}": np.tile(np.cos(3 * arrays[name]), 2)[..., :columns]
        for name in ("kernel", "logits")
    }
    problem = (distil, inputs, constants | {"labels": arrays["labels"]}, LETTERS, "")
    where = layout(LAYOUTS["fsdp_and_vocab"].axes, x=2, y=shards)
    assert_close(run(*problem, way, where), run(*problem))


def test_a_closed_over_array_gets_its_gradient_on_an_auto_mesh():
    def loss(axes, hidden, kernel, bias, labels):
        def loss_fn(logits, labels):
            return picked_log_softmax(logits * bias, labels)

        return fusedjax.linear_loss(loss_fn, hidden, kernel, labels, where=labels >= 0, axes=axes)

    inputs = {name: all_arrays()[name] for name in ("hidden", "kernel", "bias")}
    problem = (loss, inputs, {"labels": all_arrays()["labels"]}, LETTERS, "")
    assert_close(run(*problem, "auto", LAYOUTS["all"]), run(*problem))


@pytest.mark.wide
@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_transformations(transform):
    inputs, constants = make_problem(shape=(4, 12), features=16, vocab=50)
    arrays = inputs["hidden"], inputs["kernel"], constants["labels"]
    axes = Axes(batch="x", features="x", vocab="y", mesh=LAYOUTS["fsdp_and_vocab"].mesh("auto"))

    def result(axes):
        loss = functools.partial(XLA.linear_cross_entropy, chunk_size=4, axes=axes)
        return jax.jit(functools.partial(transform, loss))(*arrays)

    assert_close(result(axes), result(None))


@pytest.mark.wide
@pytest.mark.parametrize(("way", "has_context"), [("explicit", True), ("explicit", False)])
def test_eager_calls_with_some_arrays_on_no_mesh(way, has_context):
    arrays, where = all_arrays(), LAYOUTS["fsdp_and_vocab"]
    placed = place({name: arrays[name] for name in ("hidden", "kernel")}, way, where, LETTERS)

    def loss(hidden, kernel):
        options = {"where": arrays["where"].tolist(), "z_loss": jnp.asarray(0.1)}
        return fusedjax.linear_cross_entropy(hidden, kernel, arrays["labels"], **options)

    expected = jax.jit(loss)(arrays["hidden"], arrays["kernel"])
    with jax.set_mesh(where.mesh(way) if has_context else None):
        assert_close(loss(**placed), expected)


@needs_eight_devices
def test_the_gradient_inside_shard_map_is_the_global_one():
    case, where = CASES["cross_entropy"], LAYOUTS["fsdp_and_vocab"]

    def gradients(axes, labels, **inputs):
        return jax.grad(lambda inputs: case.call(XLA, axes, labels=labels, **inputs))(inputs)

    arrays = case.inputs | case.constants
    split = program(gradients, "manual", where, LETTERS, {"hidden": "bs.", "kernel": "fv"})
    actual = jax.jit(split)(place(arrays, "manual", where, LETTERS))
    assert_close(actual, jax.jit(gradients)(None, **arrays))


@needs_eight_devices
def test_an_axis_that_an_array_does_not_vary_along_does_not_split_it():
    case, where = CASES["cross_entropy"], LAYOUTS["all"]

    def total(axes, hidden, kernel, labels):
        return fusedjax.linear_cross_entropy(hidden, kernel, labels, reduction="sum", axes=axes)

    letters = {"hidden": "b", "labels": "b", "kernel": ""}
    problem = (total, case.inputs, case.constants, letters, "")
    assert_close(run(*problem, "manual", where), run(*problem))
