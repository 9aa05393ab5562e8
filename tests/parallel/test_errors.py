"""What cannot be split says so, and what must be guessed warns once."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import fusedjax
from fusedjax import Axes, Head, Teacher, objectives
from fusedjax.parallel import _placement
from tests.parallel.collectives import collectives
from tests.parallel.meshes import LAYOUTS, needs_eight_devices
from tests.parity import assert_close

pytestmark = needs_eight_devices

MESH = LAYOUTS["fsdp_and_vocab"].mesh  # x=2, y=4
WHOLE = P()
SHAPES = {"hidden": (4, 8, 6), "kernel": (6, 16), "labels": (4, 8)}


def arrays(way, hidden=WHOLE, kernel=WHOLE, labels=WHOLE, **shapes):
    specs = {"hidden": hidden, "kernel": kernel, "labels": labels}
    return [
        jax.device_put(
            jnp.ones(shapes.get(f"{name}_shape", shape), int if name == "labels" else float),
            jax.NamedSharding(MESH(way), specs[name]),
        )
        for name, shape in SHAPES.items()
    ]


def trace(*arrays, **options):
    return jax.eval_shape(lambda *each: fusedjax.linear_cross_entropy(*each, **options), *arrays)


def inside(function, *specs, **options):
    per_shard = jax.shard_map(function, mesh=MESH("auto"), in_specs=specs, out_specs=P(), **options)
    return jax.eval_shape(per_shard, *arrays("auto"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch": 2}, TypeError, "`batch` must be the name"),
        ({"vocab": ("x", "x")}, ValueError, "each mesh axis once"),
        ({"batch": "x", "sequence": "x"}, ValueError, "`batch` and `sequence`.*'x'"),
        ({"vocab": "x", "features": ("y", "x")}, ValueError, "`vocab` and `features`"),
        ({"mesh": (2, 4)}, TypeError, "`mesh` must be a mesh"),
    ],
)
def test_bad_axes(options, error, message):
    with pytest.raises(error, match=message):
        Axes(**options)


@pytest.mark.parametrize(
    ("shapes", "axes", "error", "message"),
    [
        ({}, "x", TypeError, "`axes` must be a `fusedjax.Axes`"),
        ({}, Axes(batch="data"), ValueError, r"\('x', 'y'\). Received 'data'"),
        ({}, Axes(batch=("x", "y")), ValueError, r"Axis 0 of `hidden`.* 8 devices.*Received 4"),
        ({}, Axes(features="y"), ValueError, r"features.* 4 devices along \('y',\). Received 6"),
        # Labels of a shard's size must not pass for each shard's.
        ({"labels_shape": (2, 8)}, Axes(batch="x"), ValueError, r"shape \(4, 8\). Received"),
        ({"kernel_shape": (4, 16)}, Axes(vocab="y"), ValueError, r"weights \(4, 16\)"),
    ],
)
def test_on_an_auto_mesh(shapes, axes, error, message):
    with pytest.raises(error, match=message):
        trace(*arrays("auto", **shapes), axes=axes)


def test_names_need_a_mesh():
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        trace(jnp.ones((2, 3)), jnp.ones((3, 4)), jnp.ones(2, int), axes=Axes(batch="x"))


def test_a_number_in_an_array_is_still_checked():
    hidden, kernel, labels = arrays("explicit", hidden=P("x"))
    with pytest.raises(ValueError, match="`temperature` must be finite and above 0"):
        fusedjax.linear_log_probs(hidden, kernel, labels, temperature=jnp.zeros(()))


def test_the_types_must_agree_with_axes_but_overrule_a_head_s():
    hidden, kernel, labels = arrays("explicit", hidden=P("x"), kernel=P(None, "y"))
    trace(hidden, kernel, labels, axes=Axes(batch="x", vocab="y"))
    trace(hidden, Head(kernel, axes=Axes(batch="y", vocab="x")), labels)
    with pytest.raises(ValueError, match=r"axis 0 along \('y',\), and the type along \('x',\)"):
        trace(hidden, kernel, labels, axes=Axes(batch="y"))
    with pytest.raises(ValueError, match=r"`features` along \('x',\), and the type along \(\)"):
        trace(hidden, kernel, labels, axes=Axes(features="x"))


def test_a_pair_stays_on_one_device():
    pairs = jax.device_put(jnp.ones((1, 2, 3)), jax.NamedSharding(MESH("explicit"), P(None, "x")))
    with pytest.raises(ValueError, match="keep each pair on one device"):
        jax.jit(fusedjax.preference_loss)(pairs, pairs, objectives.cpo())


def test_logits_must_divide():
    logits, _, labels = arrays("auto")
    with pytest.raises(ValueError, match=r"vocabulary.* 4 devices.*Received 6"):
        fusedjax.cross_entropy(logits, labels, axes=Axes(vocab="y"))


def test_a_closure_on_an_explicit_mesh_works_until_an_array_is_split():
    def loss(hidden, kernel):
        return fusedjax.linear_loss(lambda logits: logits @ kernel[0], hidden, kernel)

    with jax.set_mesh(MESH("explicit")):
        assert jax.jit(loss)(*arrays("explicit")[:2]) == 96
        with pytest.raises(NotImplementedError, match=r"closes over float32\[.*of your own"):
            jax.jit(loss)(*arrays("explicit", hidden=P("x"))[:2])


def test_inside_shard_map():
    def loss(**axes):
        return lambda *each: fusedjax.linear_cross_entropy(*each, axes=Axes(**axes))

    with pytest.raises(ValueError, match="check_vma=True"):
        inside(loss(batch="x"), P("x"), P(), P("x"), check_vma=False)
    with pytest.raises(ValueError, match=r"`labels` must be the same.*\('y',\)"):
        inside(loss(vocab="y"), P("y"), P(None, "y"), P("y"))
    with pytest.raises(ValueError, match=r"must come last.* as \('y', 'x'\)"):
        inside(loss(batch="x", vocab=("x", "y")), P("x"), P(None, ("x", "y")), P("x"))

    def too_many_tokens(hidden, kernel, labels):
        return loss(vocab="y")(hidden, Head(kernel, vocab_size=17), labels)

    with pytest.raises(ValueError, match="at most the 16 tokens"):
        inside(too_many_tokens, P(), P(None, "y"), P())


@pytest.mark.parametrize(
    ("teacher_kernel", "message"),
    [(lambda _: jnp.ones((6, 4)), "split as the student's"), (lambda own: own[:, :3], "4 columns")],
)
def test_inside_shard_map_a_teacher_is_split_as_its_student(teacher_kernel, message):
    def loss(hidden, kernel, labels):
        rest = (Teacher(hidden, teacher_kernel(kernel)), labels, objectives.jsd())
        return fusedjax.linear_distillation_loss(hidden, kernel, *rest, axes=Axes(vocab="y"))

    with pytest.raises(ValueError, match=message):
        inside(loss, P(), P(None, "y"), P())


@pytest.mark.parametrize(("batch", "length"), [(8, 5), (2, 12), (3, 5)])
def test_without_axes_an_auto_mesh_warns_once_and_gathers_no_tokens(batch, length):
    _placement._warn_once.cache_clear()
    shape, spec = (batch, length), {8: P(("x", "y")), 2: P("x", "y"), 3: P()}[batch]
    given = arrays("auto", spec, P("x", "y"), spec, hidden_shape=(*shape, 6), labels_shape=shape)
    both = jax.jit(lambda *each: [fusedjax.linear_cross_entropy(*each) for _ in range(2)])
    with pytest.warns(UserWarning, match=r"\('x', 'y'\).*gathers the head.*axes=") as record:
        compiled = both.lower(*given).compile()
    assert len(record) == 1
    assert_close(compiled(*given)[0], jnp.log(16))
    if batch != 3:
        assert {each.size for each in collectives(compiled)} <= {1, 24, 48, 96}
    _placement._warn_once.cache_clear()
    with warnings.catch_warnings(action="error"):
        trace(*given, axes=Axes())


def test_inside_a_shard_map_over_part_of_the_mesh():
    _placement._warn_once.cache_clear()
    specs = P("x"), P(), P("x")

    def loss(axes):
        return lambda *each: jax.lax.psum(fusedjax.linear_cross_entropy(*each, axes=axes), "x")

    with pytest.raises(NotImplementedError, match=r"split along \('y',\) too.*whole mesh"):
        inside(loss(Axes(vocab="y")), *specs, axis_names={"x"})
    with pytest.warns(UserWarning, match=r"\('y',\).*gathers its inputs.*whole mesh"):
        inside(loss(None), *specs, axis_names={"x"})


def test_layers():
    x = arrays("explicit", hidden=P(None, None, "x"))[0]
    with pytest.raises(ValueError, match=r'"triton" needs axes \(2,\).*6@x'):
        fusedjax.rms_norm(x, None, implementation="triton")
    with pytest.raises(ValueError, match="only `batch` may split"):
        fusedjax.group_norm(x, None, None, num_groups=2, axes=Axes(sequence="y"))


@pytest.mark.parametrize(
    "call",
    [
        lambda mask, axes: objectives.grpo().denominator(fusedjax.Rollout(mask[0], 1.0), axes=axes),
        lambda mask, axes: objectives.simpo().denominator(mask, axes=axes),
        lambda mask, axes: fusedjax.Rollout(mask[0], jnp.ones(2)).shift(axes=axes),
    ],
)
def test_a_mask_made_inside_shard_map_is_not_taken_for_the_whole(call):
    def per_shard(to_vary):
        call(jax.lax.pcast(jnp.ones((1, 2, 3), bool), to_vary, to="varying"), Axes(sequence="y"))

    def trace(to_vary):
        specs = {"in_specs": (), "out_specs": None}
        jax.eval_shape(jax.shard_map(lambda: per_shard(to_vary), mesh=MESH("manual"), **specs))

    trace("y")
    with pytest.raises(ValueError, match=r"does not along \('y',\).*pcast"):
        trace("x")
