"""Folders as people have them mean what they do to transformers, before and after a save."""

import json

import jax.numpy as jnp
import pytest
from safetensors.numpy import load_file, save_file

from fusedjax import models
from tests.models.helpers import assert_close, jitted_logits, random_tokens, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = random_tokens(1, 9)
QWEN = {"model_type": "qwen2", "num_hidden_layers": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}


def edit_config(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(kept))


def their_logits(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    assert not any(report.values())
    return model(torch.tensor(TOKENS)).logits.detach()


def assert_same_meaning(folder):
    want, model = their_logits(folder), models.from_pretrained(folder, dtype=jnp.float32)
    assert_close(jitted_logits(model, TOKENS), want)
    models.save_pretrained(model, folder)
    assert_close(their_logits(folder), want)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("base", "changes"),
    [
        ({}, {"attention_dropout": 0.1}),
        ({}, {"sliding_window": 3}),
        ({}, {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}),
        (QWEN, {"attention_bias": True, "mlp_bias": True}),
        (QWEN, WINDOW),
        (QWEN, WINDOW | {"max_window_layers": 0}),
        (QWEN, WINDOW | {"max_window_layers": 1}),
        (QWEN, WINDOW | ALTERNATING),
        (QWEN | {"model_type": "mistral"} | ALTERNATING, {"sliding_window": 3}),
    ],
)
def test_settings(base, changes, tmp_path):
    models.save_pretrained(tiny_model(**base), tmp_path)
    edit_config(tmp_path, changes)
    assert_same_meaning(tmp_path)
    assert changes.items() <= json.loads((tmp_path / "config.json").read_text()).items()


def test_a_tied_flag_beside_two_tables_and_a_class_that_a_trainer_renamed(tmp_path):
    models.save_pretrained(tiny_model(), tmp_path)
    edit_config(tmp_path, {"tie_word_embeddings": True, "architectures": ["FSDPLlamaForCausalLM"]})
    assert_same_meaning(tmp_path)
    assert not transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings


def test_a_base_model_whose_config_leaves_a_size_to_transformers(tmp_path):
    models.save_pretrained(tiny_model(tie_word_embeddings=True, vocab_size=32_000), tmp_path)
    edit_config(tmp_path, {"architectures": ["LlamaModel"]}, without=["vocab_size"])
    file = tmp_path / "model.safetensors"
    save_file({name.removeprefix("model."): each for name, each in load_file(file).items()}, file)
    assert_same_meaning(tmp_path)


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_in_pytorchs_format(shards, tmp_path):
    models.save_pretrained(tiny_model(tie_word_embeddings=True), tmp_path)
    state = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).bfloat16().state_dict()
    (tmp_path / "model.safetensors").unlink()
    # A view that starts inside its block of memory, and runs down its columns.
    name = "model.layers.0.mlp.up_proj.weight"
    state[name] = torch.cat([state[name].T] * 2)[24:].T
    if shards == 1:
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        files = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(state)}
        for file in set(files.values()):
            torch.save({n: t for n, t in state.items() if files[n] == file}, tmp_path / file)
        index = {"metadata": {}, "weight_map": files}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_same_meaning(tmp_path)


def test_a_pytorch_file_that_is_cut_short_or_holds_code_is_refused(tmp_path):
    models.save_pretrained(tiny_model(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    file = tmp_path / "pytorch_model.bin"
    torch.save(torch.nn.Linear(2, 2), file)
    with pytest.raises(ValueError, match=r"refers to torch\.nn"):
        models.from_pretrained(tmp_path)
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin must be a whole"):
        models.from_pretrained(tmp_path)
