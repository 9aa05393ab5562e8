"""What the compiled program sends between devices, and what each device holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import Axes, Head, Teacher, objectives
from tests.losses.post_training.losses import rollout_of
from tests.parallel.collectives import collectives
from tests.parallel.meshes import LAYOUTS, layout, needs_eight_devices, program
from tests.parity import Api

pytestmark = needs_eight_devices

BATCH, LENGTH, FEATURES, VOCAB, CHUNK = 8, 40, 24, 4096, 16
LETTERS = {"hidden": "bs.", "kernel": "fv", "labels": "bs"}


def cross_entropy(api, axes, hidden, kernel, labels):
    return api.linear_cross_entropy(hidden, kernel, labels, chunk_size=CHUNK, axes=axes)


def log_probs(api, axes, hidden, kernel, labels):
    options = {"return_entropy": True, "chunk_size": CHUNK, "axes": axes}
    return sum(api.linear_log_probs(hidden, kernel, labels, **options)).sum()


def gspo(api, axes, hidden, kernel, labels):
    rest = (Head.tied(kernel.T), labels, rollout_of(labels), objectives.gspo())
    return api.linear_policy_loss(hidden, *rest, chunk_size=LENGTH, axes=axes)[0]


def jsd(api, axes, hidden, kernel, labels):
    # A narrower teacher of the same layout, which costs no collective to make.
    teacher = Teacher(hidden, Head(kernel, scale=0.5, vocab_size=VOCAB - 9))
    rest = (teacher, labels, objectives.jsd())
    return api.linear_distillation_loss(hidden, kernel, *rest, chunk_size=CHUNK, axes=axes)[0]


def lowered(api, loss, way, where, dtype=jnp.float32, vocab=VOCAB):
    shapes = {
        "hidden": ((BATCH, LENGTH, FEATURES), dtype),
        "kernel": ((FEATURES, vocab), jnp.float32),
        "labels": ((BATCH, LENGTH), jnp.int32),
    }
    shardings = {
        name: jax.NamedSharding(where.mesh(way), where.spec(LETTERS[name])) for name in shapes
    }
    arrays = [jax.ShapeDtypeStruct(*shapes[name], sharding=shardings[name]) for name in shapes]
    function = program(functools.partial(loss, api), way, where, LETTERS, "")
    differentiate = jax.value_and_grad(
        lambda *each: function(dict(zip(shapes, each, strict=True))), (0, 1)
    )
    outputs = (None, (shardings["hidden"], shardings["kernel"]))
    return jax.jit(differentiate, out_shardings=outputs).lower(*arrays)


def sent(*args, **options):
    return collectives(lowered(*args, **options).compile())


@pytest.mark.wide
@pytest.mark.parametrize(
    ("loss", "name", "way", "expected"),
    [
        (cross_entropy, "data", "auto", ["all-reduce"]),
        (cross_entropy, "fsdp", "explicit", ["all-gather", "reduce-scatter"]),
        (log_probs, "fsdp_of_vocab", "auto", ["all-gather", "reduce-scatter"]),
        (log_probs, "sequence", "explicit", ["all-reduce"]),
        (gspo, "sequence", "auto", ["all-reduce"]),
    ],
)
def test_split_tokens_send_the_kernel_and_its_gradient_once(api, loss, name, way, expected):
    found = sent(api, loss, way, LAYOUTS[name])
    assert not [each for each in found if each.is_in_loop]
    # Anything larger than one number a token.
    large = [each for each in found if each.size > BATCH * LENGTH]
    assert sorted(each.kind for each in large) == expected
    assert {each.size for each in large} <= {FEATURES * VOCAB, FEATURES * VOCAB // 8}


def test_replicas_add_up_their_gradient_after_it_is_scattered():
    where = layout(Axes(batch=("x", "y"), features="y"), x=2, y=4)
    found = sent(Api("xla"), cross_entropy, "manual", where)
    kernel = FEATURES * VOCAB
    assert sorted((each.kind, each.size) for each in found if each.size > 1) == [
        ("all-gather", kernel),
        ("all-reduce", kernel // 4),
        ("reduce-scatter", kernel // 4),
    ]


def test_float32_weights_are_gathered_in_the_matmul_s_dtype_and_their_gradient_is_not():
    # XLA's CPU compiler widens bfloat16 again, so this reads the program before it.
    text = lowered(Api("xla"), cross_entropy, "auto", LAYOUTS["fsdp"], jnp.bfloat16).as_text("hlo")
    assert f"bf16[{FEATURES},{VOCAB}]{{1,0}} all-gather(" in text
    assert f"f32[{FEATURES // 8},{VOCAB}]{{1,0}} reduce-scatter(" in text


@pytest.mark.wide
@pytest.mark.parametrize(
    ("loss", "way"), [(cross_entropy, "explicit"), (log_probs, "auto"), (jsd, "manual")]
)
def test_a_split_vocabulary_sends_statistics_and_the_hidden_states_gradient(api, loss, way):
    found = sent(api, loss, way, LAYOUTS["vocab"])
    assert {each.kind for each in found} == {"all-reduce"}
    assert {each.shape for each in found if each.is_in_loop} == {(CHUNK,)}
    assert [each.size for each in found if each.shape != (CHUNK,)] == [BATCH * LENGTH * FEATURES]


@pytest.mark.wide
@pytest.mark.parametrize("loss", [cross_entropy, log_probs])
def test_each_device_s_memory_falls_with_the_shards_of_the_vocabulary(loss):
    def memory(shards):
        where = layout(Axes(vocab="x"), x=shards)
        analysis = (
            lowered(Api("xla"), loss, "auto", where, vocab=16_384).compile().memory_analysis()
        )
        held = analysis.argument_size_in_bytes, analysis.output_size_in_bytes
        return np.array([*held, analysis.temp_size_in_bytes])

    assert (memory(8) < memory(2) / 3.5).all()


@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_split_logits_stay_where_they_are(api, way):
    where = LAYOUTS["all"]
    logits, labels = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(where.mesh(way), spec))
        for shape, dtype, spec in (
            ((BATCH, LENGTH, VOCAB), jnp.float32, where.spec("bsV")),
            ((BATCH, LENGTH), jnp.int32, where.spec("bs")),
        )
    )
    loss = functools.partial(api.cross_entropy, axes=where.axes)
    found = collectives(jax.jit(jax.grad(loss)).lower(logits, labels).compile())
    assert max(each.size for each in found) == BATCH * LENGTH // 4
