"""A model is made, loaded and saved on a mesh, and is never whole on one device."""

import math

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fusedjax import Axes, models
from fusedjax.models._checkpoint.reading import StoredTensor
from tests.models.helpers import TINY, same_weights, tiny_model
from tests.models.meshes import AXES, make_mesh, needs_eight_devices, part_shape

pytestmark = needs_eight_devices

SIZES = {"vocab_size": 136, "intermediate_size": 40, "model_type": "qwen2"}
# What a device holds with fsdp=2 and tensor=4, which the two key heads do not divide.
PARTS = {
    "embed_tokens.embedding": (34, 12),
    "lm_head.kernel": (12, 34),
    "q_proj.kernel": (12, 6),
    "q_proj.bias": (6,),
    "k_proj.kernel": (12, 12),
    "k_proj.bias": (12,),
    "v_proj.kernel": (12, 12),
    "v_proj.bias": (12,),
    "o_proj.kernel": (6, 12),
    "gate_proj.kernel": (12, 10),
    "up_proj.kernel": (12, 10),
    "down_proj.kernel": (10, 12),
    "input_layernorm.scale": (24,),
    "post_attention_layernorm.scale": (24,),
    "norm.scale": (24,),
}


def parts(model):
    flat = nnx.to_flat_state(nnx.state(model))
    assert {len(value[...].sharding.device_set) for _, value in flat} == {8}
    return {".".join(path[-2:]): part_shape(value[...]) for path, value in flat}


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_loading_reads_each_part_once_and_saving_joins_them(kind, tmp_path, monkeypatch):
    models.save_pretrained(tiny_model(param_dtype=jnp.bfloat16, **SIZES), tmp_path / "first")
    want, reads, read = models.from_pretrained(tmp_path / "first"), [], StoredTensor.read

    def counted_read(tensor, *part):
        reads.append(read(tensor, *part))
        return reads[-1]

    monkeypatch.setattr(StoredTensor, "read", counted_read)
    with jax.set_mesh(make_mesh(kind, fsdp=2, tensor=4)):
        model = models.from_pretrained(tmp_path / "first", axes=AXES)
        assert model.axes == model.head.axes == AXES
        models.save_pretrained(model, tmp_path / "second")
    assert parts(model) == PARTS
    assert {each.size for each in reads} == set(map(math.prod, PARTS.values()))
    assert sum(each.size for each in reads) == sum(each.size for each in jax.tree.leaves(want))
    assert same_weights(model, want)
    assert same_weights(models.from_pretrained(tmp_path / "second"), want)


def test_a_new_model_has_the_weights_that_one_device_would_draw():
    # It is XLA's optimisations that could round them otherwise.
    jax.config.update("jax_disable_most_optimizations", False)
    mesh = make_mesh("Explicit", fsdp=2, tensor=4)
    axes = Axes(features="fsdp", heads="tensor", vocab="tensor", mesh=mesh)
    # Each shape is compiled, so there is only one. No other test has left it compiled without them.
    sizes = ("vocab_size", "hidden_size", "intermediate_size")
    config = TINY | dict.fromkeys(sizes, 104) | {"num_key_value_heads": 4}
    model = models.from_config(config, rngs=nnx.Rngs(3), axes=axes)
    assert [parts(model)[f"{name}_proj.kernel"] for name in ("up", "down")] == [(52, 26), (26, 52)]
    assert same_weights(model, models.from_config(config, rngs=nnx.Rngs(3)))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tensor": 8}, r"`num_attention_heads` .* 8 devices along \('tensor',\). Received 4"),
        ({"tensor": 2}, r"`intermediate_size` .* 2 devices along \('tensor',\). Received 37"),
        ({"fsdp": 5}, r"`hidden_size` .* 5 devices along \('fsdp',\). Received 24"),
    ],
)
def test_a_size_that_cannot_be_split_is_named(sizes, message, tmp_path):
    models.save_pretrained(tiny_model(), tmp_path)
    with jax.set_mesh(make_mesh("Auto", **sizes)):
        with pytest.raises(ValueError, match=message):
            models.from_pretrained(tmp_path, axes=AXES)
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda: models.from_config(TINY, rngs=nnx.Rngs(0), axes=AXES))


def test_axes_need_a_mesh_that_has_them(tmp_path):
    models.save_pretrained(tiny_model(), tmp_path)
    mesh = make_mesh("Auto", data=2)
    with pytest.raises(TypeError, match=r"`axes` must be a `fusedjax.Axes`"):
        models.from_config(TINY, rngs=nnx.Rngs(0), axes="data")
    with pytest.raises(ValueError, match=r"Call `jax.set_mesh\(mesh\)`"):
        models.from_pretrained(tmp_path, axes=AXES)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="Received 'model'"):
        models.from_pretrained(tmp_path, axes=Axes(heads="model"))
    with pytest.raises(ValueError, match="a mesh that has devices"):
        models.from_pretrained(tmp_path, axes=Axes(batch="data", mesh=mesh.abstract_mesh))
