"""What commit 4c0620f saved still opens. `samples.py` wrote `version_1` at that commit."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import models
from tests.formats import samples

pytestmark = pytest.mark.usefixtures("quick_cpu_compilation")

SAVED = Path(__file__).parent / "version_1"
RESULTS = json.loads((SAVED / "results.json").read_text())
SHAPES = json.loads((SAVED / "shapes.json").read_text())


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_checkpoint_gives_the_same_model_and_takes_a_new_save(name, tmp_path):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    folder = shutil.copytree(SAVED / name, tmp_path / name)
    model = models.from_pretrained(folder, dtype=jnp.float32)
    assert samples.parameter_shapes(model) == SHAPES[name]
    np.testing.assert_allclose(samples.log_probs(model), RESULTS[name], rtol=1e-5)

    models.save_pretrained(model, folder)
    new, old = (load_file(each / "model.safetensors") for each in (folder, SAVED / name))
    np.testing.assert_equal(new, old)
    assert models.from_pretrained(folder).config == model.config


def test_the_layers_parameters_keep_their_names_and_shapes():
    old = {name: each for name, each in SHAPES.items() if name.startswith(("nnx.", "linen."))}
    new = samples.layer_shapes()
    assert len(old) == 11
    assert {name: new[name] for name in old} == old


def test_a_teachers_arrays_give_the_same_loss():
    with np.load(SAVED / "teacher.npz") as arrays:
        teacher = fusedjax.TopKTeacher(
            arrays["log_probs"], arrays["indices"], float(arrays["temperature"])
        )
    assert samples.distillation_loss(teacher) == pytest.approx(RESULTS["teacher"], rel=1e-5)
