"""Qwen3.5 checkpoints that transformers writes, with every parameter random."""

import copy
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

from fusedjax import linear_log_probs, models
from tests.models.helpers import (
    assert_close,
    by_name,
    jitted_logits,
    random_tokens,
    random_values,
    randomised,
    same_weights,
)
from tests.models.qwen3_5.helpers import MULTIMODAL, ROWS, TEXT, arguments, processed, small_qwen

LABELS = np.random.default_rng(1).integers(TEXT["vocab_size"], size=(2, 18))
COTANGENT = np.random.default_rng(2).standard_normal(LABELS.shape, np.float32)
TEMPERATURE = 0.7


def reference_class(settings):
    has_vision = "vision_config" in settings
    return getattr(
        transformers, f"Qwen3_5For{'ConditionalGeneration' if has_vision else 'CausalLM'}"
    )


def write_reference(settings, folder):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    reference, rng = reference_class(settings)(config).eval(), np.random.default_rng(0)
    for name, parameter in reference.named_parameters():
        values = random_values(rng, name, parameter.shape) - 3 * ("A_log" in name)
        parameter.data = torch.tensor(values).float()
    reference.save_pretrained(folder, max_shard_size="30KB")
    return reference, models.from_pretrained(folder, dtype=jnp.float32)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_reference(MULTIMODAL, tmp_path_factory.mktemp("qwen"))


def tensors(output):
    return {name: torch.tensor(each) for name, each in output.items()}


def reference_step(reference, inputs):
    """Spells out the documented parameter names, without the loader's own mapping."""
    reference = copy.deepcopy(reference).double()
    log_softmax = (reference(**tensors(inputs)).logits / TEMPERATURE).log_softmax(-1)
    picked = log_softmax.gather(-1, torch.tensor(LABELS)[..., None])[..., 0]
    entropy = -(log_softmax.exp() * log_softmax).sum(-1)
    outputs = torch.stack([picked, entropy]) * torch.tensor(inputs["attention_mask"])
    (outputs * torch.tensor(COTANGENT)).sum().backward()
    gradients = {}
    for name, parameter in reference.named_parameters():
        layer, _, leaf = name.removeprefix("model.").removeprefix("language_model.").rpartition(".")
        if leaf == "weight":
            is_table = layer.endswith(("embed_tokens", "pos_embed"))
            leaf = "scale" if "norm" in layer else "embedding" if is_table else "kernel"
        gradient = np.zeros(parameter.shape) if parameter.grad is None else parameter.grad.numpy()
        gradients[f"{layer}.{leaf}"] = gradient.T if leaf == "kernel" else gradient
    return gradients, outputs.detach()


@functools.partial(jax.jit, static_argnums=2)
def our_step(model, inputs, implementation=None):
    def loss(model):
        options = {"temperature": TEMPERATURE, "where": inputs["segment_ids"]}
        options["implementation"] = implementation
        outputs = linear_log_probs(
            model(**inputs), model.head, LABELS, return_entropy=True, **options
        )
        return (jnp.stack(outputs) * COTANGENT).sum(), jnp.stack(outputs)

    return nnx.grad(loss, has_aux=True)(model)


def assert_same_step(ours, theirs):
    assert_close(ours[1], theirs[1])
    gradients = by_name(ours[0])
    assert gradients.keys() == theirs[0].keys()
    for name, want in theirs[0].items():
        if want.any():
            assert_close(gradients[name], want, 1e-4, name)
        else:
            assert not gradients[name].any(), name


def test_text_images_and_videos_through_one_program(pair):
    (reference, model), compiled = pair, None
    for rows in ROWS.values():
        output = processed(rows)
        compiled = compiled or our_step.lower(model, arguments(model, output)).compile()
        assert_same_step(
            compiled(model, arguments(model, output)), reference_step(reference, output)
        )


@pytest.mark.slow
def test_a_tied_text_model_with_scaled_multimodal_positions_and_triton(
    tmp_path, name_implementation
):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    changes = {"rope_parameters": TEXT["rope_parameters"] | yarn, "max_position_embeddings": 32}
    changes |= {"tie_word_embeddings": True, "attention_bias": True, "rms_norm_eps": 0.01}
    reference, model = write_reference(TEXT | changes, tmp_path)
    model.remat = True
    model.set_attributes(implementation=name_implementation("triton").implementation)
    output = processed([[18], [11]])
    ids, mask = output["input_ids"], output["attention_mask"]
    positions = np.random.default_rng(3).integers(40, size=(3, *ids.shape))
    assert_same_step(
        our_step(model, {"tokens": ids, "segment_ids": mask, "positions": positions}, "triton"),
        reference_step(
            reference, {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        ),
    )


@pytest.mark.slow
def test_greedy_generation_from_padded_prompts_with_images(pair):
    reference, model = pair
    output = processed(ROWS["mixed"], side="left")
    options = {"max_new_tokens": 8, "pad_token_id": 0}
    want = reference.generate(**tensors(output), do_sample=False, **options)
    inputs = arguments(model, output)
    tokens, mask, log_probs = models.generate(model, **inputs, key=None, temperature=0, **options)
    np.testing.assert_array_equal(tokens, want)

    # As a trainer does, with the prompts' own `vision`.
    inputs |= {"tokens": tokens, "segment_ids": mask | (tokens != 0)}
    hidden = jax.jit(lambda model, inputs: model(**inputs))(model, inputs)
    again = linear_log_probs(hidden[:, :-1], model.head, tokens[:, 1:], where=mask[:, 1:])
    assert_close(again, log_probs[:, 1:])


@pytest.mark.parametrize("settings", [MULTIMODAL | {"tie_word_embeddings": True}, TEXT])
def test_transformers_loads_a_save_with_an_adapter(settings, tmp_path):
    reference, model = write_reference(settings, tmp_path / "first")
    layer = model.layers[0].linear_attn
    adapter = randomised(nnx.eval_shape(lambda: nnx.LoRA(24, 3, 40, rngs=nnx.Rngs(0))), 1)
    adapter.base_module, layer.in_proj_z = nnx.data(layer.in_proj_z), adapter
    models.save_pretrained(model, tmp_path / "second")
    loaded, report = type(reference).from_pretrained(tmp_path / "second", output_loading_info=True)
    assert not any(report.values())
    for (name, got), want in zip(
        loaded.state_dict().items(), reference.state_dict().values(), strict=True
    ):
        update = (adapter.lora_a[...] @ adapter.lora_b[...]).T if "in_proj_z" in name else 0
        assert_close(got, want.numpy() + update, 1e-6, name)


def test_a_published_checkpoint_s_draft_head_and_extra_settings_are_kept(pair, tmp_path):
    models.save_pretrained(pair[1], tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": np.ones((24, 48), np.float32)}, weights)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"] |= {
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "dtype": "bfloat16",
    }
    config["vision_config"] |= {"deepstack_visual_indexes": [], "rope_parameters": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = models.from_pretrained(tmp_path)
    assert same_weights(model, pair[1])
    models.save_pretrained(model, tmp_path)
    assert load_file(weights)["mtp.fc.weight"].all()
    assert transformers.AutoConfig.from_pretrained(tmp_path).text_config.mtp_num_hidden_layers == 1
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float32


def assert_same_text_model(model, folder, auto_class=transformers.AutoModelForCausalLM):
    loaded, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    tokens = random_tokens(1, 7)
    assert_close(jitted_logits(model, tokens), loaded(torch.tensor(tokens)).logits.detach(), 1e-4)


@pytest.mark.wide
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_both_of_transformers_classes_read_a_tied_save_of_a_brief_config(where, tmp_path):
    settings = copy.deepcopy(MULTIMODAL)
    (settings["text_config"] if where == "inside" else settings)["tie_word_embeddings"] = True
    del settings["vision_config"]["out_hidden_size"], settings["text_config"]["model_type"]
    model = small_qwen(settings)
    models.save_pretrained(model, tmp_path)
    assert_same_text_model(model, tmp_path)
    assert_same_text_model(model, tmp_path, transformers.AutoModelForImageTextToText)

    # The config as it was given opens too, and so does one with transformers' outer default.
    for outer in ({}, {"tie_word_embeddings": where == "outside"}):
        (tmp_path / "config.json").write_text(json.dumps(settings | outer))
        assert same_weights(models.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("lacks", ["the tower's tensors", "the tower's config"])
def test_a_text_model_cut_out_of_a_multimodal_one(lacks, pair, tmp_path):
    models.save_pretrained(pair[1], tmp_path)
    file = tmp_path / "model.safetensors"
    stored = load_file(file)
    if lacks == "the tower's tensors":
        stored = {name: each for name, each in stored.items() if ".visual." not in name}
        save_file(stored, file)
    else:
        config = TEXT | {"architectures": ["Qwen3_5ForConditionalGeneration"]}
        (tmp_path / "config.json").write_text(json.dumps(config))
    model = models.from_pretrained(tmp_path, dtype=jnp.float32)
    assert model.visual is None
    assert_same_text_model(model, tmp_path)
    models.save_pretrained(model, tmp_path)
    assert len(load_file(file)) == len(stored)
    assert_same_text_model(model, tmp_path)


def test_the_doubled_prefixes_that_transformers_5_5_wrote(pair, tmp_path):
    models.save_pretrained(pair[1], tmp_path)
    file = tmp_path / "model.safetensors"
    prefix = "model.language_model."
    save_file({n.replace("model.", prefix, 1): t for n, t in load_file(file).items()}, file)
    assert same_weights(models.from_pretrained(tmp_path), pair[1])
