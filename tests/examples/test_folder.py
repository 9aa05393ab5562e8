"""What a run writes in its output folder, and what it refuses to replace there."""

import shutil
import types
from datetime import datetime

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from common.options import Mistake
from common.run import Run
from fusedjax import models


@pytest.fixture
def start(checkpoint, tmp_path):
    """Gives what starts a run of adapters on a base in bfloat16, as a GPU holds it."""
    base, data = shutil.copytree(checkpoint, tmp_path / "base"), tmp_path / "rows.jsonl"
    data.touch()
    flags = {"model": str(base), "data": data, "output": tmp_path, "today": datetime(2001, 2, 3)}
    args = types.SimpleNamespace(**flags, lora_rank=2, merge=True, save_every=1)

    def start():
        model = models.from_pretrained(base, param_dtype=jnp.bfloat16)
        models.add_lora(model, rank=2, targets=["q_proj"], rngs=nnx.Rngs(0))
        return Run(args, 1, model, nnx.Optimizer(model, optax.sgd(1), wrt=nnx.LoRAParam))

    return start


def test_a_merge_keeps_an_update_that_bfloat16_cannot_hold(start, tmp_path):
    run = start()
    for _, factor in nnx.to_flat_state(nnx.state(run.model, nnx.LoRAParam)):
        factor[...] = jnp.full_like(factor[...], 1e-3)
    run.finish(None)
    base, merged = (
        models.from_pretrained(tmp_path / name, param_dtype=dtype).layers[0].self_attn.q_proj.kernel
        for name, dtype in (("base", jnp.bfloat16), ("merged", jnp.float32))
    )
    update = merged[...] - base[...]
    assert update.min() > 1e-7
    np.testing.assert_allclose(update, update.mean(), rtol=0.1)


@pytest.mark.parametrize("name", ["model", "merged", "checkpoints/0", "checkpoints/500"])
def test_a_new_run_replaces_nothing(start, name, tmp_path):
    (tmp_path / name).mkdir(parents=True)
    (tmp_path / name / "model.pt").touch()
    with pytest.raises(Mistake, match=f"{name} exists"):
        start()
    assert (tmp_path / name / "model.pt").exists()


def test_a_run_goes_on_only_from_the_same_base(start, tmp_path):
    assert [*start().steps()] == [0]
    assert (tmp_path / "started.txt").read_text() == "2001-02-03T00:00:00"
    assert start().done == 1
    model = models.from_pretrained(tmp_path / "base")
    model.norm.scale[...] *= 2
    models.save_pretrained(model, tmp_path / "base")
    with pytest.raises(Mistake, match="the model's hash was"):
        start()
