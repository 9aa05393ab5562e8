"""When a layer leaves its kernels to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from fusedjax import Axes
from fusedjax._runtime import hardware, implementation
from fusedjax._runtime.implementation import Choice
from fusedjax.ops import _layer
from fusedjax.parallel._activations import Roles
from tests.ops.layers.problems import caller, compiled, make_problem
from tests.parity import Api, assert_close, assert_parity


@pytest.fixture
def chosen(monkeypatch):
    """Names the implementation for a call whose kernels are faster, on a machine with GPUs."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(hardware, "find_gpu", lambda: hardware.Gpu(90, 132))
    monkeypatch.setattr(implementation, "missing_package", lambda: None)

    def name(asked=None, devices=4, axes=None):
        monkeypatch.setattr(jax, "device_count", lambda: devices)
        x = jnp.zeros((4, 4))
        roles = Roles(1, whole=(1,))
        return _layer.ShardedChoice.of(asked, axes, jnp.bfloat16, [x], roles).choice.name

    return name


def test_without_a_mesh_the_default_needs_a_lone_device(chosen):
    assert [chosen(devices=1), chosen(), chosen("triton")] == ["triton", "xla", "triton"]
    assert chosen(axes=Axes()) == "triton"


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("sizes", "manual", "name"),
    [
        ((2, 2), set(), "xla"),
        ((1, 4), set(), "xla"),
        ((1, 1), set(), "triton"),
        ((2, 2), {"data"}, "xla"),
        ((4, 1), {"data"}, "triton"),
        ((2, 2), {"data", "model"}, "triton"),
    ],
)
def test_in_a_mesh_the_default_needs_to_know_every_split(chosen, kind, sizes, manual, name):
    names = []

    def record():
        names.append((chosen(), chosen(axes=Axes(heads="model"))))

    with jax.sharding.use_abstract_mesh(AbstractMesh(sizes, ("data", "model"), (kind, kind))):
        local = jax.shard_map(record, in_specs=(), out_specs=None, axis_names=manual)
        jax.eval_shape(local if manual else record)
    assert names == [(name if kind == AxisType.Auto else "triton", "triton")]


@pytest.fixture
def gpu_default(monkeypatch):
    """As the default on a machine with a GPU. Without one, the calls compile for the CPU."""
    choice = Choice(hardware.find_gpu() or hardware.INTERPRETER, "a test says so")
    monkeypatch.setattr(_layer, "choose", lambda *args, **options: choice)
    return Api("triton")


@pytest.fixture
def unnamed_kernels(gpu_default):
    with jax.default_device(jax.devices("cpu")[0]):
        yield gpu_default


@pytest.mark.parametrize("op", ["geglu", "add_rms_norm", "gated_rms_norm", "group_norm", "rope"])
def test_a_process_with_a_gpu_compiles_for_its_cpu(unnamed_kernels, op):
    problem = make_problem(op, residual=jnp.bfloat16)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    call = caller(op, **{"scaling": yarn, "rotary_dim": 12} if op == "rope" else {})
    assert_parity(unnamed_kernels, call, *problem, rounds_once=True)
    traced = compiled(unnamed_kernels, call).trace(*problem)
    assert "platform_index" in str(traced.jaxpr)
    lowered = traced.lower().as_text()
    assert "callback" not in lowered
    assert "triton" not in lowered


def test_that_fallback_sums_a_replicated_gradient_over_shards(unnamed_kernels):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("data",))

    def call(lib, x, scale, bias):
        if lib.xp is not jnp:
            return lib.layer_norm(x, scale, bias)
        specs = {"in_specs": (P("data"), P(), P()), "out_specs": P("data")}
        return jax.shard_map(lambda *each: lib.layer_norm(*each), mesh=mesh, **specs)(
            x, scale, bias
        )

    assert_parity(unnamed_kernels, call, *make_problem("layer_norm", shape=(8, 18)))


@pytest.mark.wide
@pytest.mark.parametrize("op", ["geglu", "add_rms_norm", "group_norm", "rope"])
def test_the_default_gives_second_derivatives(gpu_default, op):
    inputs, constants = make_problem(op)

    def second_derivatives(api):
        def loss(inputs):
            outputs = jax.tree.leaves(caller(op)(api, **inputs, **constants))
            return sum(jnp.sin(each).sum() for each in outputs)

        def penalty(inputs):
            return sum(jnp.square(each).sum() for each in jax.grad(loss)(inputs).values())

        return jax.jit(lambda at: (jax.grad(penalty)(at), jax.jvp(jax.grad(loss), (at,), (at,))))

    assert_close(*(second_derivatives(api)(inputs) for api in (gpu_default, Api("xla"))))


def test_the_default_takes_weakly_typed_arrays_at_their_dtype(gpu_default):
    x, weak = jnp.ones((2, 8), jnp.bfloat16), jnp.full((2, 8), 0.3)
    for api in (gpu_default, Api("xla")):
        assert api.swiglu(x, weak).dtype == api.add_rms_norm(x, weak, None)[1].dtype == jnp.float32


def test_a_symbolic_shape_goes_to_xla_unless_triton_is_named(request):
    def export(api):
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), jnp.float32)
        return jax.export.export(jax.jit(lambda x: api.rms_norm(x, None)))(shape)

    with pytest.raises(ValueError, match="symbolic"):
        export(Api("triton"))
    exported = export(request.getfixturevalue("gpu_default"))
    assert_close(exported.call(jnp.array([[1.0, 7.0]])), np.array([[0.2, 1.4]]))


@pytest.mark.parametrize("is_split", [True, False])
def test_the_default_maps_an_axis_that_an_explicit_mesh_splits(unnamed_kernels, is_split):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("data",), (AxisType.Explicit,))
    x = np.random.default_rng(0).standard_normal((4, 3, 8), np.float32)

    def both_passes(api):
        def loss(x, scale):
            return jnp.sin(jax.vmap(jax.vmap(lambda row: api.rms_norm(row, scale)))(x)).sum()

        with jax.set_mesh(mesh):
            arrays = jax.device_put((x, x[0, 0]), (P("data" if is_split else None), P()))
            traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*arrays)
            return traced.lower().compile()(*arrays), "platform_index" in str(traced.jaxpr)

    actual, may_take_kernels = both_passes(unnamed_kernels)
    assert_close(actual, both_passes(Api("xla"))[0])
    assert may_take_kernels != is_split
