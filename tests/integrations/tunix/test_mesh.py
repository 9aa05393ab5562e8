"""On a mesh, the losses follow the model's sharding config, and split the logits."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh
from tunix.models.qwen3.model import ShardingConfig
from tunix.sft.peft_trainer import _default_loss_fn as stock_loss

from fusedjax import Axes
from fusedjax.integrations.tunix import head_of, make_grpo_loss, make_sft_loss
from tests.integrations.tunix.batches import rollouts, sft_batch
from tests.integrations.tunix.compare import assert_same, differentiate, gap, train
from tests.integrations.tunix.memory import as_the_learner_calls
from tests.integrations.tunix.models import tiny

# fusedjax warns when it has to guess how arrays are split.
pytestmark = pytest.mark.filterwarnings("error:fusedjax")


def make_mesh(**sizes):
    return Mesh(np.reshape(jax.devices()[:4], tuple(sizes.values())), tuple(sizes))


def place(model, mesh):
    state = nnx.state(model)
    nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
    return model


MESH = make_mesh(fsdp=2, tp=2)


@pytest.mark.parametrize("family", ["llama3", "gemma2"])
def test_the_head_has_the_configs_axes_however_the_mesh_is_entered(family):
    def roles(model):
        axes = head_of(model).axes
        return axes.batch, axes.sequence, axes.vocab, axes.features

    model, expected = tiny(family), (("fsdp",), (), ("tp",), ("fsdp",))
    assert head_of(model).axes is None
    with MESH:
        assert roles(model) == expected
    place(model, MESH)
    with jax.set_mesh(MESH):
        assert roles(model) == expected
    assert roles(model) == expected


def test_the_trainer_takes_the_stock_steps():
    with MESH:
        (steps, losses), (stock_steps, stock_losses) = (
            train(place(tiny("gemma2"), MESH), fn) for fn in (make_sft_loss(), stock_loss)
        )
    assert gap(steps, stock_steps) < 1e-5
    assert gap(losses, stock_losses) < 1e-5


def test_the_loss_and_gradients_are_the_stock_ones_under_set_mesh():
    with jax.set_mesh(MESH):
        assert_same(make_sft_loss(), stock_loss, place(tiny(), MESH), sft_batch())


def tiles(loss_fn, model, batch):
    """Returns the shapes of the logits that one device computes."""
    program = differentiate(loss_fn).lower(model, batch).as_text()
    products = re.findall(r"dot_general.* -> tensor<(\d+)x(51|101|202)xf32>", program)
    return {(int(rows), int(columns)) for rows, columns in products if rows not in ("8", "16")}


WITH_SP = ShardingConfig.get_default_sharding(enable_sp=True)


@pytest.mark.parametrize(
    ("mesh", "options", "rows", "axes", "tile"),
    [
        (MESH, {}, 4, None, (24, 101)),
        (MESH, {}, 3, None, (36, 101)),
        (MESH, {}, 4, Axes(batch=("fsdp", "tp")), (12, 202)),
        (make_mesh(fsdp=1, tp=4), {}, 4, None, (48, 51)),
        (make_mesh(dp=2, fsdp=2), {}, 4, None, (12, 202)),
        (make_mesh(sp=2, tp=2), {"shd_config": WITH_SP}, 3, None, (18, 101)),
    ],
    ids=["fsdp and tp", "odd rows", "overridden", "odd vocab", "an unnamed axis", "sequences"],
)
def test_each_device_computes_its_share_of_the_logits(mesh, options, rows, axes, tile):
    with mesh:
        assert tiles(make_sft_loss(axes=axes), tiny(**options), sft_batch(rows, 12)) == {tile}


@pytest.mark.parametrize(
    ("axes", "size", "tile"),
    [(None, 0, (14, 101)), (None, 3, (6, 101)), (Axes(batch="tp"), 0, (14, 202))],
    ids=["by the config", "within the trainer's size", "overridden"],
)
def test_so_it_does_for_grpo(axes, size, tile):
    loss_fn = as_the_learner_calls(make_grpo_loss(axes=axes), compute_logps_chunk_size=size)
    with MESH:
        assert tile in tiles(loss_fn, tiny(), {"train_example": rollouts()})


def test_axes_that_the_mesh_lacks_raise():
    with MESH, pytest.raises(ValueError, match=r"must name axes of the mesh.*'data'"):
        tiles(make_sft_loss(axes=Axes(batch="data")), tiny(), sft_batch())
