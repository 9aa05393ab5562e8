"""Saving and loading adapters: what is kept, what is refused, a stopped save, and a mesh."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from safetensors.numpy import load_file

from fusedjax import Axes, linear_cross_entropy, models, shift_labels
from fusedjax.models._checkpoint import reading
from tests.models.checkpoint.adapters import (
    FAMILIES,
    TOKENS,
    assert_differ,
    assert_same_log_probs,
    base_model,
    load,
    log_probs,
    saved_base,
    with_lora,
)
from tests.models.helpers import by_name, same_weights
from tests.models.meshes import make_mesh, needs_eight_devices, part_shape

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def folder(tmp_path):
    """An adapter, whose base is in the folder `base` beside it."""
    models.save_adapter(with_lora(saved_base("llama", tmp_path / "base")), tmp_path / "adapter")
    return tmp_path / "adapter"


def settings_in(folder):
    return json.loads((folder / CONFIG).read_text())


def edit(folder, **settings):
    (folder / CONFIG).write_text(json.dumps(settings_in(folder) | settings))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_usual_adapter_has_the_usual_config(folder):
    projections = ["down", "gate", "k", "o", "q", "up", "v"]
    assert settings_in(folder) == {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str((folder.parent / "base").resolve()),
        "revision": None,
        "r": 3,
        "lora_alpha": 5,
        "lora_dropout": 0,
        "use_rslora": False,
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": [f"{each}_proj" for each in projections],
        "modules_to_save": None,
        "bias": "none",
        "inference_mode": True,
    }


def test_a_round_trip_changes_no_bit_and_dropout_waits_for_training(tmp_path):
    model = with_lora(base_model("llama"), dropout=0.5, rank_stabilized=True)
    models.save_adapter(model, tmp_path)
    models.load_adapter(loaded := base_model("llama"), tmp_path)
    assert same_weights(nnx.state(loaded, nnx.Param), nnx.state(model, nnx.Param))
    adapter = loaded.layers[1].mlp.up_proj.lora
    assert (adapter.alpha, adapter.rank_stabilized, adapter.rate) == (5, True, 0)
    loaded.train()
    assert adapter.rate == 0.5


def test_a_dropout_that_peft_cannot_hold_is_reported(tmp_path):
    with pytest.warns(UserWarning, match=r"`lora_dropout` as 0, not 0.1"):
        models.save_adapter(with_lora(base_model("mixtral"), dropout=0.1), tmp_path)
    assert settings_in(tmp_path)["lora_dropout"] == 0


def test_whole_modules_train_in_float32_and_leave_the_base_as_it_was(tmp_path):
    saved_base("tied", tmp_path / "base")
    model, base = (load(tmp_path / "base", param_dtype=jnp.bfloat16) for _ in range(2))
    whole = ["embed_tokens", "model.norm", "up_proj"]
    models.add_lora(model, rank=2, modules_to_save=whole, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.LoRAParam)
    before = by_name(nnx.state(model, nnx.LoRAParam))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        def loss(model):
            return linear_cross_entropy(model(TOKENS), model.head, shift_labels(TOKENS))

        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))
        return models.without_adapters(model)(TOKENS)

    np.testing.assert_allclose(step(model, optimizer), jax.jit(lambda m: m(TOKENS))(base), 1e-5)
    after = by_name(nnx.state(model, nnx.LoRAParam))
    names = {"embed_tokens.embedding", "norm.scale", "layers.0.mlp.up_proj.kernel"}
    assert {name for name in after if ".lora." not in name or "up_proj" in name} == names
    assert all(after[x].dtype == np.float32 and (after[x] != before[x]).any() for x in names)
    assert same_weights(models.without_adapters(model), base)
    models.save_pretrained(model, tmp_path / "merged")
    merged = load_file(tmp_path / "merged" / "model.safetensors")
    assert {each.dtype.name for each in merged.values()} == {"bfloat16"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modules_to_save": ["score"]}, ValueError, "'score', which matches none"),
        ({"modules_to_save": "lm_head"}, TypeError, "list of strings"),
        ({"modules_to_save": ["self_attn"]}, ValueError, "q_proj` has one"),
        ({"modules_to_save": ["mlp"]}, ValueError, "all in `modules_to_save`"),
        ({"modules_to_save": ["norm"], "rank": 0}, ValueError, "`rank`"),
    ],
)
def test_modules_that_cannot_train_whole(options, error, message):
    model, want = (with_lora(base_model("tied"), targets=["q_proj"]) for _ in range(2))
    with pytest.raises(error, match=message):
        models.add_lora(model, **{"rank": 2, "targets": ["up_proj"]} | options, rngs=nnx.Rngs(0))
    assert same_weights(model, want)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"intermediate_size": 36}, r"Wrong shape: .*mlp.down_proj.lora_A is \(3, 37\)"),
        ("llama", {"num_hidden_layers": 1}, r"No such projection: model\.layers\.1\."),
        ("llama", {"num_hidden_layers": 3}, r"Missing: model\.layers\.2\."),
        ("mixtral", {"num_hidden_layers": 2}, r"No such projection: model\.layers\.0\.mlp"),
    ],
)
def test_an_adapter_for_another_model_leaves_it_as_it_was(family, settings, message, folder):
    model, want = (base_model(family, **settings) for _ in range(2))
    with pytest.raises(ValueError, match=f"{message}.*names .*base' as its base"):
        models.load_adapter(model, folder)
    assert same_weights(model, want)
    assert nnx.graphdef(model) == nnx.graphdef(want)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, '`peft_type`.*"IA3"'),
        ({"task_type": "SEQ_CLS"}, '`task_type`.*"SEQ_CLS"'),
        ({"bias": "all"}, '`bias` must be "none"'),
        ({"layer_replication": [[0, 2]]}, "`layer_replication`"),
        ({"use_a_newer_method": True}, "`use_a_newer_method` must be unset"),
        ({"r": "3"}, "`r` must be a positive integer"),
        ({"r": 4}, r"Wrong shape.*not \(4, "),
        ({"alpha_pattern": {"(": 2}}, "`alpha_pattern`"),
        ({"exclude_modules": ["v_proj"]}, "Not among the config's targets.*v_proj"),
        ({"modules_to_save": ["lm_head"]}, "Missing: lm_head.weight"),
    ],
)
def test_a_setting_that_we_lack_or_that_is_wrong_is_named(settings, message, folder):
    edit(folder, **settings)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_missing_files_and_a_second_adapter(folder):
    with pytest.raises(ValueError, match=r"one adapter.*without_adapters"):
        models.load_adapter(load(folder), folder)
    with pytest.raises(FileNotFoundError, match=CONFIG):
        models.load_adapter(base_model("llama"), folder.parent / "base")
    shutil.rmtree(folder.parent / "base")
    with pytest.raises(FileNotFoundError, match=r"base of the adapter.*`load_adapter`"):
        load(folder)
    models.save_adapter(with_lora(base_model("llama")), folder)
    with pytest.raises(ValueError, match=r"no `base_model_name_or_path`.*`load_adapter`"):
        load(folder)
    (folder / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match=WEIGHTS):
        models.load_adapter(base_model("llama"), folder)


def test_what_cannot_be_saved_writes_nothing(tmp_path):
    class ScaledLoRA(nnx.LoRA):
        pass

    model = saved_base("llama", tmp_path / "base")
    with pytest.raises(ValueError, match="has none"):
        models.save_adapter(model, tmp_path / "adapter")
    with pytest.raises(FileExistsError, match=r"no checkpoint"):
        models.save_adapter(with_lora(model), tmp_path / "base")
    model.lm_head = ScaledLoRA(24, 2, 131, base_module=model.lm_head, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"no place.*lm_head\.lora_a"):
        models.save_adapter(model, tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()
    assert contents(tmp_path / "base").keys() == {"config.json", "model.safetensors"}


def test_the_base_is_found_from_another_directory_and_after_jit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    through_jit = jax.jit(lambda model: model)
    through_jit(with_lora(saved_base("tied", "first")))
    model = through_jit(with_lora(saved_base("tied", "second", seed=1)))
    models.save_adapter(model, "adapter")
    monkeypatch.chdir("adapter")
    assert same_weights(load("."), model)


def test_an_adapters_tokenizer_replaces_its_bases(folder):
    for name in ("tokenizer.model", "chat_template.jinja", "LICENSE"):
        (folder.parent / "base" / name).write_text("base")
    for name in ("tokenizer.json", "README.md"):
        (folder / name).write_text("adapter")
    assert dict(load(folder).origin.companions) == {
        "LICENSE": b"base",
        "tokenizer.json": b"adapter",
    }


def test_an_adapter_and_its_base_on_the_hub(folder, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    served = {("owner/base", "v1"): tmp_path / "base", ("owner/adapter", "v2"): folder}

    def download(hub_id, allow_patterns, revision=None):
        (cache := tmp_path / "cache" / hub_id).mkdir(parents=True, exist_ok=True)
        for file in (x for each in allow_patterns for x in served[hub_id, revision].glob(each)):
            shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(hub, "snapshot_download", download)
    model = with_lora(load("owner/base", revision="v1"))
    models.save_adapter(model, folder)
    (folder / "adapter_model.bin").touch()
    (folder / "config.json").write_text("{}")  # Only in a local folder would this be the base.
    assert same_weights(load("owner/adapter", revision="v2"), model)
    assert not (tmp_path / "cache" / "owner" / "adapter" / "adapter_model.bin").exists()
    models.load_adapter(other := base_model("llama"), "owner/adapter", revision="v2")
    assert same_weights(other, model)
    models.save_adapter(model, tmp_path / "renamed", base="owner/mirror")
    named = settings_in(tmp_path / "renamed")
    assert (named["base_model_name_or_path"], named["revision"]) == ("owner/mirror", None)


def test_a_file_of_many_tensors_is_opened_once(folder, monkeypatch):
    want, opened, safe_open = load(folder), [], safetensors.safe_open

    def counted(file, **options):
        opened.append(file.name)
        return safe_open(file, **options)

    monkeypatch.setattr(reading, "_MOST_TO_REOPEN", 10)
    monkeypatch.setattr(safetensors, "safe_open", counted)
    assert same_weights(load(folder), want)
    assert opened == ["model.safetensors", WEIGHTS]


def test_an_overwritten_adapter_is_whole_at_every_moment(folder, tmp_path, monkeypatch):
    old, new = load(folder), with_lora(load(tmp_path / "base"), seed=2, alpha=9)
    moments, replace = [], os.replace

    def copy_and_replace(*paths):
        # Each copy is what a process killed at that point would leave.
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        models.save_adapter(new, folder)
    assert len(moments) == 3
    for moment, want in zip((*moments, folder), (old, new, new, new), strict=True):
        model = load(moment)
        assert same_weights(model, want)
        assert model.layers[0].mlp.up_proj.lora.alpha == want.layers[0].mlp.up_proj.lora.alpha
        models.save_adapter(new, moment)
        assert contents(moment) == contents(folder)


def test_a_full_disk_leaves_the_old_adapter(folder, monkeypatch):
    def fail(arrays, file, metadata):
        file.write_bytes(b"half")
        raise safetensors.SafetensorError("I/O error: No space left on device")

    before, new = contents(folder), with_lora(base_model("llama"), rank=2)
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        models.save_adapter(new, folder)
    assert contents(folder) == before


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.wide
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_loads_and_saves_what_one_device_does(kind, tmp_path):
    settings = FAMILIES["mixtral"] | {"vocab_size": 132, "tie_word_embeddings": True}
    options = {"targets": ["q_proj", "gate_up_proj"], "modules_to_save": ["lm_head", "o_proj"]}
    want = with_lora(saved_base("mixtral", tmp_path / "base", **settings), **options)
    models.save_adapter(want, tmp_path / "adapter")
    axes = Axes(features="fsdp", heads="tensor", vocab="tensor", experts="data")
    with jax.set_mesh(make_mesh(kind, data=2, fsdp=2, tensor=2)):
        fresh = with_lora(load(tmp_path / "base", axes=axes), **options)
        model = load(tmp_path / "adapter", axes=axes)
        for each in (fresh, model):
            assert {len(x.sharding.device_set) for x in jax.tree.leaves(each)} == {8}
            assert part_shape(each.layers[0].mlp.experts.gate_up_lora.lora_a[...]) == (2, 24, 3)
            assert part_shape(each.embed_tokens.embedding[...]) == (66, 12)
        models.save_adapter(model, tmp_path / "again")
        models.save_pretrained(model, tmp_path / "merged")
        hidden = np.asarray(model(TOKENS))

        edit(tmp_path / "adapter", ensure_weight_tying=False)
        untied = load(tmp_path / "adapter", axes=axes)
        assert part_shape(untied.lm_head.kernel[...]) == (12, 66)
        assert same_weights(models.without_adapters(untied), models.without_adapters(want))
    assert same_weights(load(tmp_path / "again"), want)
    np.testing.assert_allclose(hidden, jax.jit(lambda m: m(TOKENS))(want), atol=1e-4)
    assert_same_log_probs(log_probs(load(tmp_path / "merged")), log_probs(want))
    assert_differ(log_probs(load(tmp_path / "base")), log_probs(want))
