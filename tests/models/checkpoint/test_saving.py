import json
import os
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from fusedjax import models
from fusedjax.models._checkpoint import writing
from tests.models.helpers import same_weights, tiny_model

SHARD_BYTES = {"single": 2**30, "sharded": 20_000}


def save(model, folder, layout, monkeypatch):
    monkeypatch.setattr(writing, "MAX_SHARD_BYTES", SHARD_BYTES[layout])
    models.save_pretrained(model, folder)


def with_files(model, folder, files):
    models.save_pretrained(model, folder)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return models.from_pretrained(folder)


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.bfloat16])
def test_a_round_trip_changes_no_bit(param_dtype, tmp_path):
    model, folder = tiny_model(param_dtype=param_dtype, torch_dtype="float16"), tmp_path / "a" / "b"
    models.save_pretrained(model, folder)
    assert same_weights(models.from_pretrained(folder, param_dtype=param_dtype), model)
    config = json.loads((folder / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == jnp.dtype(param_dtype).name
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode


def test_the_tokenizer_and_unknown_keys_outlive_their_folder(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    models.save_pretrained(tiny_model(notes={"run": 3}), source)
    (source / "additional_chat_templates").mkdir()
    names = "tokenizer.json", "generation_config.json", "additional_chat_templates/tools.jinja"
    names += "preprocessor_config.json", "video_preprocessor_config.json", "LICENSE", "README.md"
    stale = "optimizer.pt", "trainer_state.json", "consolidated.safetensors", ".env"
    for name in names + stale:
        (source / name).write_text(name)
    model = jax.jit(lambda model: model)(models.from_pretrained(source))
    shutil.rmtree(source)

    models.save_pretrained(model, target)
    assert tuple((target / name).read_text() for name in names) == names
    assert not any((target / name).exists() for name in stale)
    assert json.loads((target / "config.json").read_text())["notes"] == {"run": 3}


def test_a_users_own_tokenizer_is_neither_replaced_nor_mixed(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    models.save_pretrained(tiny_model(), source)
    (source / "tokenizer.json").write_text("original")
    (source / "vocab.json").write_text("original")
    target.mkdir()
    (target / "tokenizer.json").write_text("extended")
    with pytest.warns(UserWarning, match=r"Kept the tokenizer.*tokenizer\.json"):
        models.save_pretrained(models.from_pretrained(source), target)
    assert (target / "tokenizer.json").read_text() == "extended"
    assert not (target / "vocab.json").exists()


OLD = dict.fromkeys(
    ("generation_config.json", "chat_template.jinja", "processor_config.json", "vocab.json"), b"old"
)
NEW = {"tokenizer.json": b"new", "generation_config.json": b"new"}


@pytest.mark.parametrize(("own", "left"), [(NEW, NEW), ({}, {"vocab.json": b"old"})])
def test_an_older_checkpoints_settings_do_not_outlive_it(own, left, tmp_path):
    folder = tmp_path / "run"
    models.save_pretrained(with_files(tiny_model(), tmp_path / "old", OLD), folder)
    (folder / "notes.txt").write_bytes(b"mine")
    models.save_pretrained(with_files(tiny_model(seed=1), tmp_path / "new", own), folder)
    assert dict(models.from_pretrained(folder).origin.companions) == left | {"notes.txt": b"mine"}


@pytest.mark.parametrize("target", ["source", "elsewhere"])
def test_a_users_changes_outlive_every_save_of_the_same_model(target, tmp_path):
    model, folder = with_files(tiny_model(), tmp_path / "source", NEW), tmp_path / target
    if target == "elsewhere":
        models.save_pretrained(model, folder)
    mine = dict.fromkeys((*NEW, "chat_template.jinja"), b"mine")
    for name, data in mine.items():
        (folder / name).write_bytes(data)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Kept the tokenizer") as caught:
            models.save_pretrained(model, folder)
        assert caught[0].filename == __file__
        assert mine.items() <= contents(folder).items()


@pytest.mark.parametrize("is_grafted", [False, True])
def test_unused_tensors_are_not_trained_and_outlive_their_folder(is_grafted, tmp_path, monkeypatch):
    source, plain = tmp_path / "source", tiny_model()
    models.save_pretrained(plain, source)
    unused = {"mtp.fc.weight": np.arange(6).reshape(2, 3).astype(jnp.bfloat16)}
    unused |= {"v_head.summary.weight": np.ones(5, np.float64), "step": np.array(7)}
    shards = {"model.safetensors": safetensors.numpy.load_file(source / "model.safetensors")}
    shards.setdefault("mtp.safetensors" if is_grafted else "model.safetensors", {}).update(unused)
    for name, tensors in shards.items():
        safetensors.numpy.save_file(tensors, source / name)
    weight_map = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    model = models.from_pretrained(source)
    assert jax.tree.structure(model) == jax.tree.structure(models.from_pretrained(source))
    shutil.rmtree(source)

    def count_arrays(model):
        return len(jax.tree.leaves((model, nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param))))

    assert count_arrays(model) == count_arrays(plain)
    save(pickle.loads(pickle.dumps(jax.jit(lambda m: m)(model))), source, "sharded", monkeypatch)
    saved = {}
    for file in source.glob("*.safetensors"):
        saved |= safetensors.numpy.load_file(file)
    for name, want in unused.items():
        np.testing.assert_array_equal(saved[name], want, strict=True)


def test_a_dtype_is_stored_and_named_unless_it_would_overflow(tmp_path):
    model = tiny_model()
    models.save_pretrained(model, tmp_path, dtype="float16")
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(
        saved["model.norm.weight"], np.asarray(model.norm.scale[...], np.float16), strict=True
    )
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"
    before = contents(tmp_path)
    model.norm.scale[...] *= 1e6
    with pytest.raises(ValueError, match=r"float16.*`norm.scale`"):
        models.save_pretrained(model, tmp_path, dtype="float16")
    with pytest.raises(TypeError, match="`dtype` must be"):
        models.save_pretrained(model, tmp_path, dtype="int8")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("new_layout", SHARD_BYTES)
@pytest.mark.parametrize("old_layout", SHARD_BYTES)
def test_an_overwritten_checkpoint_is_whole_at_every_moment(
    old_layout, new_layout, tmp_path, monkeypatch
):
    old = with_files(tiny_model(seed=0), tmp_path / "old", {"chat_template.jinja": b"old"})
    new, folder = with_files(tiny_model(seed=1), tmp_path / "new", NEW), tmp_path / "checkpoint"
    save(old, folder, old_layout, monkeypatch)
    others = {"notes.txt": b"mine", "optimizer.safetensors": b"mine too"}
    for name, data in others.items():
        (folder / name).write_bytes(data)
    moments = []

    def copying_first(operation):
        def wrapped(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return operation(*args, **kwargs)

        return wrapped

    # Each copy is what a process killed at that point would leave.
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying_first(os.replace))
        patch.setattr(os, "unlink", copying_first(os.unlink))
        save(new, folder, new_layout, monkeypatch)
    loaded = [models.from_pretrained(moment) for moment in (*moments, folder)]
    assert same_weights(loaded[0], old)
    assert same_weights(loaded[-1], new)
    for model in loaded:
        want = old if same_weights(model, old) else new
        assert same_weights(model, want)
        assert set(model.origin.companions) == {*want.origin.companions, ("notes.txt", b"mine")}
    # Other libraries do not look into hidden folders, and must find whole weights too.
    for moment in moments:
        visible = shutil.copytree(moment, f"{moment}-visible", ignore=shutil.ignore_patterns(".*"))
        model = models.from_pretrained(visible)
        assert same_weights(model, old) or same_weights(model, new)

    # A finished save leaves nothing stale, be it from an older save or from an interrupted one.
    save(new, tmp_path / "fresh", new_layout, monkeypatch)
    for interrupted in moments[:3]:
        save(new, interrupted, new_layout, monkeypatch)
    for finished in (folder, *moments[:3]):
        assert others.items() <= contents(finished).items()
        assert len(contents(finished)) == len(contents(tmp_path / "fresh")) + len(others)


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    models.save_pretrained(tiny_model(seed=0), tmp_path)
    before = contents(tmp_path)

    def fail(arrays, file, metadata):
        file.write_bytes(b"half")
        raise safetensors.SafetensorError("I/O error: No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        models.save_pretrained(tiny_model(seed=1), tmp_path)
    assert contents(tmp_path) == before


def test_another_model_or_an_unrelated_config_is_not_overwritten(tmp_path):
    models.save_pretrained(tiny_model(rope_theta=500.0), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="differs in intermediate_size, rotary"):
        models.save_pretrained(tiny_model(intermediate_size=8), tmp_path)
    assert contents(tmp_path) == before

    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    with pytest.raises(FileExistsError, match="not the config of a supported model"):
        models.save_pretrained(tiny_model(), tmp_path)


def linear(in_features, out_features, use_bias=False):
    return nnx.Linear(in_features, out_features, use_bias=use_bias, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "value_head", linear(24, 1)), "no place.*value_head.kernel"),
        (lambda m: setattr(m, "lm_head", linear(24, 131, True)), "no place.*lm_head.bias"),
        (lambda m: setattr(m, "lm_head", linear(24, 140)), r"`lm_head.kernel`.*\(24, 140\)"),
        (lambda m: setattr(m.layers[0], "mlp", linear(24, 24)), "`layers.0.mlp`.*Linear"),
        (lambda m: m.layers.pop(), "`layers`.*0"),
        (lambda m: m.layers.append(m.layers[0]), "`layers`.*2"),
    ],
)
def test_a_model_that_its_config_no_longer_describes_is_refused(change, message, tmp_path):
    model = tiny_model()
    change(model)
    with pytest.raises(ValueError, match=message):
        models.save_pretrained(model, tmp_path)
    assert not contents(tmp_path)


def test_arguments_in_the_wrong_order(tmp_path):
    with pytest.raises(TypeError, match=r"save_pretrained\(model, folder\)"):
        models.save_pretrained(tmp_path, tiny_model())
