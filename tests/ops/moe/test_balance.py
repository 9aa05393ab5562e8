import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from fusedjax import Axes, expert_load, load_balancing_loss
from tests.parity import Api, assert_close, assert_parity

LOGITS = np.random.default_rng(0).standard_normal((3, 4, 6, 5), np.float32)
IDS = np.argsort(-LOGITS)[..., :2]
MASK = np.arange(6) < np.array([[6], [1], [0], [4]])
value_and_gradient = jax.value_and_grad(load_balancing_loss)


def test_it_is_transformers_loss_and_the_reference():
    layers = tuple(torch.tensor(LOGITS).flatten(1, 2))
    want = load_balancing_loss_func(layers, 5, 2, torch.tensor(MASK).int())
    assert_close(load_balancing_loss(LOGITS, IDS, where=MASK), want.numpy())

    def call(lib, logits, ids, where):
        return lib.load_balancing_loss(logits, ids, where=where)

    assert_parity(Api(None), call, {"logits": LOGITS}, {"ids": IDS, "where": MASK})


def test_padding_does_not_count_whatever_it_holds():
    logits, ids = np.where(MASK[..., None], LOGITS, np.nan), np.where(MASK[..., None], IDS, -1)
    assert_close(value_and_gradient(logits, ids), value_and_gradient(LOGITS, IDS, where=MASK))
    loss, gradient = value_and_gradient(logits, 0 * ids - 1)
    assert not loss
    assert not gradient.any()


def test_micro_batches_add_up():
    parts = [(LOGITS[:, at], IDS[:, at], MASK[at]) for at in (slice(1), slice(1, 4))]
    loads = [expert_load(ids, 5, where=mask) for _, ids, mask in parts]
    load = jax.tree.map(jnp.add, *loads)
    losses, gradients = zip(
        *(value_and_gradient(logits, ids, where=mask, load=load) for logits, ids, mask in parts),
        strict=True,
    )
    got = sum(losses), np.concatenate(gradients, 1)
    assert_close(got, value_and_gradient(LOGITS, IDS, where=MASK))


@pytest.mark.parametrize("is_manual", [False, True])
def test_shards_add_up(is_manual):
    def loss(logits, ids, mask):
        return load_balancing_loss(logits, ids, where=mask, axes=Axes(batch="a", sequence="b"))

    specs = jax.P(None, "a", "b"), jax.P(None, "a", "b"), jax.P("a", "b")
    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), devices=jax.devices("cpu"))):
        split = jax.shard_map(loss, in_specs=specs, out_specs=jax.P()) if is_manual else loss
        got = jax.jit(jax.value_and_grad(split))(*jax.device_put((LOGITS, IDS, MASK), specs))
    assert_close(got, value_and_gradient(LOGITS, IDS, where=MASK))


def test_bad_inputs():
    with pytest.raises(ValueError, match="below the number of experts, 5"):
        load_balancing_loss(LOGITS, IDS + 1)
    assert np.isnan(jax.jit(load_balancing_loss)(LOGITS, IDS + 1))
    with pytest.raises(ValueError, match="what `expert_load` returns"):
        load_balancing_loss(LOGITS, IDS, load=np.ones(5))
    with pytest.raises(ValueError, match="one entry for each token"):
        load_balancing_loss(LOGITS, IDS, where=MASK.T)
