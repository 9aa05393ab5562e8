import json
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fusedjax import models
from fusedjax.models import families
from fusedjax.models._checkpoint import writing
from tests.models.helpers import TINY, same_weights, tiny_model

SERVED = ("owner/name", None), ("owner/tagged", "v2"), ("owner/cached", None)
EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def model():
    return tiny_model(tie_word_embeddings=True)


@pytest.fixture
def folder(model, tmp_path):
    models.save_pretrained(model, tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"Missing: {UP}"),
        ({f"{UP}_scale": np.ones(3)}, f"Unexpected: {UP}_scale"),
        ({UP.removeprefix("model."): np.ones((37, 24))}, f"stored once.*{UP}"),
        ({UP: np.ones((24, 37))}, rf"{UP} is \(24, 37\), not \(37, 24\)"),
        ({UP: np.ones((37, 24), np.int8)}, f"{UP} is I8"),
        ({"lm_head.weight": np.ones((130, 24))}, r"lm_head.weight is \(130, 24\)"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(folder)


def test_a_copy_of_a_tied_head_and_stored_rope_frequencies_load(model, folder):
    embedding = load_file(folder / "model.safetensors")[EMBEDDING]
    frequencies = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder, {"lm_head.weight": embedding, frequencies: np.ones(3)})
    assert same_weights(models.from_pretrained(folder), model)


def test_a_tied_table_stored_under_the_heads_name_loads(model, folder):
    embedding = load_file(folder / "model.safetensors")[EMBEDDING]
    edit_tensors(folder, {"lm_head.weight": embedding, EMBEDDING: None})
    assert same_weights(models.from_pretrained(folder), model)


def test_a_config_saved_by_notepad_loads(model, folder):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert same_weights(models.from_pretrained(str(folder)), model)


def test_parameters_take_the_dtype_asked_for(folder):
    loaded = models.from_pretrained(folder, param_dtype=jnp.bfloat16, dtype=jnp.float16)
    assert loaded.head.kernel.dtype == jnp.bfloat16
    assert loaded.dtype == jnp.float16


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=name):
        models.from_pretrained(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        models.from_pretrained(folder)


def test_a_repeated_or_missing_shard_is_named(model, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_SHARD_BYTES", 10_000)
    models.save_pretrained(model, tmp_path)
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(ValueError, match=f"one shard.*{second.name}"):
        models.from_pretrained(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        models.from_pretrained(tmp_path)


def test_a_path_that_is_no_folder(folder):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        models.from_pretrained(str(folder / "absent"))
    with pytest.raises(NotADirectoryError, match="the folder that holds it"):
        models.from_pretrained(folder / "model.safetensors")


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run", Path("gs://bucket/run")])
def test_a_url_does_not_become_a_local_folder(url, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"local path.*bucket"):
        models.save_pretrained(model, url)
    with pytest.raises(ValueError, match=r"local path.*bucket"):
        models.from_pretrained(url)
    assert not list(tmp_path.iterdir())


def test_an_adapter_is_neither_ignored_nor_saved_under(model, folder):
    (folder / "adapter_config.json").write_text("{}")
    for _ in ("beside the weights", "alone"):
        with pytest.raises(ValueError, match="PEFT adapter"):
            models.from_pretrained(folder)
        with pytest.raises(FileExistsError, match="PEFT adapter"):
            models.save_pretrained(model, folder)
        (folder / "config.json").unlink(missing_ok=True)


@pytest.mark.parametrize("name", ["num_hidden_layers", "vocab_size", "intermediate_size"])
def test_a_config_beyond_its_tensors_is_refused_before_building(name, folder, monkeypatch):
    (folder / "config.json").write_text(json.dumps(TINY | {name: 50_000}))
    monkeypatch.delattr(families, "build_abstract")
    with pytest.raises(ValueError, match=f"`{name}`.*Received 50000"):
        models.from_pretrained(folder)


def test_the_work_of_saving_and_loading_is_linear_in_the_layers(tmp_path):
    def count_calls(layers):
        model, calls = tiny_model(num_hidden_layers=layers), [0]

        def count(*_):
            calls[0] += 1

        sys.setprofile(count)
        try:
            models.save_pretrained(model, tmp_path / str(layers))
            models.from_pretrained(tmp_path / str(layers))
        finally:
            sys.setprofile(None)
        return calls[0]

    _, one, three, five = map(count_calls, (1, 1, 3, 5))  # The first fills JAX's caches.
    assert five - three < 1.03 * (three - one)


class TestHub:
    @pytest.fixture
    def cache(self, folder, tmp_path, monkeypatch):
        """Serves `folder` under those names, and returns the folder that downloads go to."""
        hub = pytest.importorskip("huggingface_hub")
        cache = tmp_path / "cache"
        cache.mkdir()

        def download(hub_id, allow_patterns, revision=None, local_files_only=False):
            if hub_id == "owner/cached" and "*.md" in allow_patterns:
                raise hub.errors.IncompleteSnapshotError("Offline, with no README.md", str(cache))
            if (hub_id, revision) not in SERVED:
                raise RuntimeError("404\nNot found")
            for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
                shutil.copy(file, cache)
            return str(cache)

        monkeypatch.setattr(hub, "snapshot_download", download)
        return cache

    def test_only_what_is_needed_is_downloaded(self, model, folder, cache):
        (folder / "consolidated.safetensors").touch()
        (folder / "pytorch_model.bin").touch()
        kept = {"tokenizer.json", "preprocessor_config.json", "LICENSE", "mtp.safetensors"}
        for name in kept:
            (folder / name).touch()
        assert same_weights(models.from_pretrained("owner/name"), model)
        downloaded = {file.name for file in cache.iterdir()}
        assert downloaded == {"config.json", "model.safetensors", *kept}

    def test_a_revision(self, model, folder, cache):
        assert same_weights(models.from_pretrained("owner/tagged", revision="v2"), model)
        with pytest.raises(OSError, match="the revision"):
            models.from_pretrained("owner/tagged", revision="v3")
        with pytest.raises(ValueError, match="`revision` is for a Hub id"):
            models.from_pretrained(folder, revision="v2")

    def test_a_cache_without_the_readme_is_enough_offline(self, model, cache):
        assert same_weights(models.from_pretrained("owner/cached"), model)

    def test_a_repository_with_only_pytorchs_format(self, model, folder, cache):
        torch = pytest.importorskip("torch")
        tensors = load_file(folder / "model.safetensors")
        torch.save({n: torch.tensor(t) for n, t in tensors.items()}, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        assert same_weights(models.from_pretrained("owner/name"), model)

    def test_an_unsupported_model_fails_before_its_weights_are_fetched(self, folder, cache):
        (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "gpt2"}))
        with pytest.raises(ValueError, match="gpt2"):
            models.from_pretrained("owner/name")
        assert not (cache / "model.safetensors").exists()

    def test_a_mistyped_folder_is_not_reported_as_the_hubs_fault_alone(self, cache):
        with pytest.raises(OSError, match=r"'runs/best' is not a folder here.*404 Not found"):
            models.from_pretrained("runs/best")
