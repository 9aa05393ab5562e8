import json
import os
import pickle
import shutil
import stat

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
from tests.models.qwen3_5.helpers import MULTIMODAL, TEXT

pytestmark = pytest.mark.filterwarnings("ignore:Moving .*replaced-")

SHARD_BYTES = {"single": 2**30, "sharded": 20_000}


def save(model, folder, layout, monkeypatch):
    monkeypatch.setattr(writing, "MAX_SHARD_BYTES", SHARD_BYTES[layout])
    models.save_pretrained(model, folder)


def with_files(model, folder, files):
    models.save_pretrained(model, folder)
    write(folder, files)
    return models.from_pretrained(folder)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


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
    stale += "hf_token.txt", "train.jsonl", "modules.json"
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
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"Kept your tokenizer\.json") as caught:
            models.save_pretrained(models.from_pretrained(source), target)
        assert caught[0].filename == __file__
        assert (target / "tokenizer.json").read_text() == "extended"
        assert not (target / "vocab.json").exists()


OLD = dict.fromkeys(
    ("generation_config.json", "chat_template.jinja", "processor_config.json", "vocab.json"), b"old"
)
NEW = {"tokenizer.json": b"new", "generation_config.json": b"new"}


@pytest.mark.parametrize(("own", "left"), [(NEW, NEW), ({}, {"vocab.json": b"old"})])
def test_an_older_checkpoints_settings_are_set_aside(own, left, tmp_path):
    folder = tmp_path / "run"
    models.save_pretrained(with_files(tiny_model(run=1), tmp_path / "old", OLD), folder)
    mine = dict.fromkeys(("chat_template.jinja.bak", "chat_template.py", "tokenizer_old.json"), b"")
    write(folder, mine)
    with pytest.warns(UserWarning, match=r"Moving chat_template\.jinja, gen.*replaced-1") as caught:
        models.save_pretrained(with_files(tiny_model(seed=1), tmp_path / "new", own), folder)
    assert caught[0].filename == __file__
    rest = contents(folder)
    del rest["config.json"], rest["model.safetensors"], rest["replaced-1"]
    assert rest == left | mine
    assert contents(folder / "replaced-1") == dict(OLD.items() - left.items())


def test_a_config_that_an_earlier_save_wrote_does_not_vouch_for_the_settings(tmp_path):
    model, folder = with_files(tiny_model(), tmp_path / "source", NEW), tmp_path / "run"
    models.save_pretrained(model, folder)
    assert "fusedjax" not in (folder / "config.json").read_text()
    write(folder, OLD)
    models.save_pretrained(model, folder)
    assert dict(models.from_pretrained(folder).origin.companions) == NEW


def test_a_loop_that_saves_a_tokenizer_too_sets_each_version_aside_once(tmp_path):
    model = with_files(tiny_model(), tmp_path, NEW)
    names = "tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"
    for version in (b"1", b"1", b"1", b"2", b"2", b"1"):
        write(tmp_path, dict.fromkeys(names, version))
        models.save_pretrained(model, tmp_path)
    assert len(list(tmp_path.glob("replaced-*"))) == 2
    for version in "12":
        assert {(tmp_path / f"replaced-{version}" / name).read_text() for name in names} == {
            version
        }


@pytest.mark.filterwarnings("error")
def test_a_model_with_no_tokenizer_leaves_the_one_added_to_its_save(tmp_path):
    mine = {"chat_template.jinja": b"mine", "tokenizer.json": b"mine"}
    with_files(tiny_model(), tmp_path, mine)
    models.save_pretrained(tiny_model(), tmp_path)
    assert mine.items() <= contents(tmp_path).items()


def test_side_files_are_carried_unless_they_copy_the_model(tmp_path):
    def file(tensor):
        return safetensors.numpy.save({tensor: np.ones(3)})

    side = {"mtp.safetensors": file("mtp.norm.weight"), "value_head.safetensors": file("v_head.w")}
    stale = {"ema.safetensors": file("model.norm.weight"), "optimizer.safetensors": file("step")}
    model, target = with_files(tiny_model(), tmp_path / "source", side | stale), tmp_path / "run"
    shutil.rmtree(tmp_path / "source")
    models.save_pretrained(model, target)
    assert side.items() <= contents(target).items()
    assert not stale.keys() & contents(target).keys()
    write(target, {"value_head.safetensors": b"trained"})
    models.save_pretrained(model, target)
    assert contents(target)["value_head.safetensors"] == b"trained"


@pytest.mark.parametrize("moved", [0, 1])
def test_a_stopped_save_does_not_hide_files_copied_in_later(moved, tmp_path, monkeypatch):
    old, folder, calls, replace = tiny_model(), tmp_path / "run", iter(range(9)), os.replace
    models.save_pretrained(old, folder)
    backup = shutil.copytree(folder, tmp_path / "backup")

    def stopping(source, target):
        if next(calls) > moved:
            raise OSError("Stopped")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stopping)
        with pytest.raises(OSError, match="Stopped"):
            models.save_pretrained(tiny_model(seed=1), folder)
    copy = shutil.copy2 if moved else shutil.copy
    shutil.copytree(backup, folder, copy_function=copy, dirs_exist_ok=True)
    for call in (models.from_pretrained, lambda folder: models.save_pretrained(old, folder)):
        with pytest.raises(FileExistsError, match=r"changed: model\.safetensors.*fusedjax-saved"):
            call(folder)
    shutil.rmtree(folder / ".fusedjax-saved")
    assert same_weights(models.from_pretrained(folder), old)


def test_folders_are_flushed_around_every_rename(tmp_path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(stat.S_ISDIR(os.fstat(fd).st_mode)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    models.save_pretrained(tiny_model(), tmp_path)
    renames = [at for at, event in enumerate(events) if event == "rename"]
    assert renames
    assert all(events[at - 1] is events[at + 1] is True for at in renames)


def test_a_config_that_the_tensors_overruled_twice_can_be_saved_again(tmp_path):
    text = TEXT | {"tie_word_embeddings": True}
    settings = MULTIMODAL | {"text_config": text, "tie_word_embeddings": False}
    tied = settings | {"tie_word_embeddings": True, "language_model_only": True}
    files = {"config.json": json.dumps(settings).encode()}
    model = with_files(tiny_model(**tied), tmp_path / "source", files)
    for _ in range(2):
        models.save_pretrained(model, tmp_path / "run")
    assert same_weights(models.from_pretrained(tmp_path / "run"), model)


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


@pytest.mark.slow
@pytest.mark.parametrize("new_layout", SHARD_BYTES)
@pytest.mark.parametrize("old_layout", SHARD_BYTES)
def test_an_overwritten_checkpoint_is_whole_at_every_moment(
    old_layout, new_layout, tmp_path, monkeypatch
):
    old = with_files(tiny_model(seed=0), tmp_path / "old", {"chat_template.jinja": b"old"})
    new, folder = with_files(tiny_model(seed=1), tmp_path / "new", NEW), tmp_path / "checkpoint"
    save(old, folder, old_layout, monkeypatch)
    others = {"notes.md": b"mine", "optimizer.safetensors": b"mine too"}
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
        assert set(model.origin.companions) == {*want.origin.companions, ("notes.md", b"mine")}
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
        assert contents(finished / "replaced-1") == {"chat_template.jinja": b"old"}
        assert len(contents(finished)) == len(contents(tmp_path / "fresh")) + len(others) + 1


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


@pytest.mark.wide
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
