"""The layers on a mesh give one device's results, and leave their tokens where they are."""

import jax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from fusedjax import Axes
from fusedjax.nnx import swap_layers
from fusedjax.ops._layer import ShardedChoice
from tests.flax_layers.helpers import OURS, as_function, both_frameworks, normal
from tests.models.meshes import AXES, make_mesh, moved, needs_eight_devices
from tests.parity import assert_close

KERNELS = {
    "gate_proj": P("fsdp", "tensor"),
    "up_proj": P("fsdp", "tensor"),
    "down_proj": P("tensor", "fsdp"),
}


def make(framework, name, *sizes, **options):
    if framework == "linen":
        return getattr(OURS["linen"], name)(*sizes[name != "GatedMLP" :], **options)
    return getattr(OURS["nnx"], name)(*sizes, **options, rngs=nnx.Rngs(0))


@pytest.mark.wide
@needs_eight_devices
@pytest.mark.parametrize(
    ("framework", "kind", "axes", "chunk_size"),
    [
        ("nnx", "Auto", AXES, None),
        ("nnx", "Explicit", None, 12),
        ("linen", "Auto", AXES, 12),
        ("linen", "Explicit", AXES, None),
    ],
)
def test_a_split_mlp_gathers_only_its_kernels(framework, kind, axes, chunk_size):
    # So few tokens that XLA, left to itself, would move them and not the kernels.
    x, cotangent = normal((2, 14, 64)), normal((2, 14, 64), seed=1)

    def step(apply):
        def run(parameters, x, cotangent):
            output, pull_back = jax.vjp(apply, parameters, x)
            return output, pull_back(cotangent)

        return jax.jit(run)

    plain, parameters = as_function(make(framework, "GatedMLP", 64, 96), x)
    want = step(plain)(parameters, x, cotangent)
    layer = make(framework, "GatedMLP", 64, 96, axes=axes, chunk_size=chunk_size)
    with jax.set_mesh(make_mesh(kind, fsdp=2, sequence=2, tensor=2)):
        inputs = jax.device_put((x, cotangent), P(AXES.batch, AXES.sequence))
        parameters = {name: jax.device_put(parameters[name], KERNELS[name]) for name in KERNELS}
        apply, _ = as_function(layer, inputs[0])
        compiled = step(apply).lower(parameters, *inputs).compile()
        assert_close(jax.device_get(compiled(parameters, *inputs)), want)
    assert {tuple(sorted(each)) for each in moved(compiled, "all-gather")} == {(48, 64)}
    assert not moved(compiled, "all-to-all") + moved(compiled, "collective-permute")


@needs_eight_devices
def test_inside_shard_map_an_mlp_refuses_to_leave_its_sum_undone():
    apply, parameters = as_function(make("nnx", "GatedMLP", 4, 6, axes=Axes(heads="tensor")), None)
    specs = {name: P(None, "tensor") for name in KERNELS} | {"down_proj": P("tensor")}
    with jax.set_mesh(make_mesh("Auto", tensor=2)):
        split = jax.shard_map(apply, in_specs=(specs, P()), out_specs=P("tensor"))
        with pytest.raises(ValueError, match="does not sum over `heads`"):
            jax.eval_shape(split, parameters, normal((2, 4)))


@needs_eight_devices
@both_frameworks
@pytest.mark.parametrize("sizes", [("RMSNorm", 6), ("LayerNorm", 6), ("GroupNorm", 6, 3)], ids=str)
def test_a_norm_runs_on_each_devices_rows(framework, sizes, monkeypatch):
    splits, run = [], ShardedChoice.run
    monkeypatch.setattr(
        ShardedChoice, "run", lambda choice, *a: splits.append(choice.split.dims) or run(choice, *a)
    )
    x = normal((4, 5, 6))
    with jax.set_mesh(make_mesh("Auto", data=4)):
        apply, parameters = as_function(make(framework, *sizes, axes=Axes(batch="data")), x)
        jax.eval_shape(apply, parameters, x)
    assert set(splits) == {(("data",), (), ())}


def test_a_head_and_swapped_norms_remember_axes():
    assert make("nnx", "LMHead", 4, 6, axes=AXES).head.axes == AXES
    layer, key = make("linen", "LMHead", 4, 6, axes=AXES), jax.random.key(0)
    assert layer.init_with_output(key, normal((2, 4)), method="head")[0].axes == AXES

    model = nnx.Sequential(nnx.RMSNorm(4, rngs=nnx.Rngs(0)), make("nnx", "LayerNorm", 4))
    swap_layers(model, axes=AXES)
    swap_layers(model, implementation="xla")
    assert [(each.axes, each.implementation) for each in model.layers] == [(AXES, "xla")] * 2


@both_frameworks
@pytest.mark.parametrize("sizes", [("RMSNorm", 6), ("GatedMLP", 6, 8), ("LMHead", 6, 8)], ids=str)
def test_a_name_is_not_axes(framework, sizes):
    with pytest.raises(TypeError, match=r"`axes` must be a `fusedjax.Axes`"):
        as_function(make(framework, *sizes, axes="data"), normal((2, 6)))
