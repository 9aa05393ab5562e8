"""Gemma, gpt-oss, Olmo, Phi and SmolLM3, with transformers in float64 as the reference."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from fusedjax import linear_log_probs, models
from fusedjax.models import families
from tests.models.checkpoint.adapters import assert_same_log_probs, load, with_lora
from tests.models.families.checkpoints import (
    FAMILIES,
    PHI4,
    TOKENS,
    reopened,
    their_log_probs,
    torch,
    transformers,
    written,
)
from tests.models.helpers import assert_all_close, assert_close, by_name, same_weights

each_family = pytest.mark.parametrize("family", FAMILIES)


@jax.jit
def log_probs(model, tokens=TOKENS, **inputs):
    head = model.head
    logits = model(tokens, **inputs) @ (head.kernel.T if head.is_tied else head.kernel)
    capped = logits if head.softcap is None else head.softcap * jnp.tanh(logits / head.softcap)
    return jax.nn.log_softmax(capped)


def their_gradients(model, family):
    """Spells out the documented parameter names and layouts, without the loader's own mapping."""
    gradients = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        layer, _, leaf = name.removeprefix("model.").removeprefix("language_model.").rpartition(".")
        is_tied = layer == "lm_head" and model.config.tie_word_embeddings
        if tensor.grad is None or is_tied:
            continue
        if leaf == "weight":
            leaf = "scale" if "norm" in layer else "embedding" if "embed" in layer else "kernel"
        gradient = tensor.grad.numpy()
        if family == "gpt_oss" and leaf.startswith("gate_up"):
            gradient = np.concatenate([gradient[..., ::2], gradient[..., 1::2]], -1)
        elif leaf == "kernel" or (gradient.ndim == 3 and family != "gpt_oss"):
            gradient = gradient.swapaxes(-1, -2)
        gradients[f"{layer}.{leaf}"] = gradient
    return gradients


@pytest.mark.wide(2)
@each_family
def test_log_probs_and_every_gradient(family, tmp_path):
    reference = written(FAMILIES[family], tmp_path).double()
    reference.get_input_embeddings().padding_idx = None  # Or that row would get no gradient.
    labels, cotangent = TOKENS[::-1], np.random.default_rng(2).standard_normal(TOKENS.shape)
    logits = reference(input_ids=torch.tensor(TOKENS)).logits
    want = logits.log_softmax(-1).gather(-1, torch.tensor(labels.copy())[..., None])[..., 0]
    want.backward(torch.tensor(cotangent))

    def loss(model):
        found = linear_log_probs(model(TOKENS), model.head, labels)
        return (found * cotangent).sum(), found

    gradients, got = jax.jit(nnx.grad(loss, has_aux=True))(load(tmp_path, remat=True))
    assert_close(got, want.detach())
    assert_all_close(by_name(gradients), their_gradients(reference, family), 1e-4)


def test_gemma_4s_layer_scalar_never_trains():
    model = models.from_config(FAMILIES["gemma4_text"], rngs=nnx.Rngs(0))
    models.add_lora(model, rank=2, modules_to_save=["layers.0"], rngs=nnx.Rngs(0))
    for each in (model, models.without_adapters(model)):
        assert not any("layer_scalar" in name for name in by_name(nnx.state(each, nnx.Param)))
    gradients = jax.jit(jax.grad(lambda model: model(TOKENS)[..., 0].sum()))(model)
    assert not by_name(gradients)["layers.0.layer_scalar"].any()


@each_family
def test_older_keys_and_absent_ones_mean_what_they_do_to_transformers(family):
    def check(settings):
        text = transformers.AutoConfig.for_model(
            **json.loads(json.dumps(settings))
        ).to_json_string()
        assert families.read_config(settings) == families.read_config(json.loads(text))

    check(FAMILIES[family])
    model_type = FAMILIES[family]["model_type"]
    check(
        {"model_type": model_type}
        | ({"text_config": {}} if "text_config" in FAMILIES[family] else {})
    )


@pytest.mark.wide
@each_family
def test_greedy_tokens_past_the_window(family, tmp_path):
    reference = written(FAMILIES[family], tmp_path, keeps_settings=True)
    mask = np.arange(6) >= np.array([[0], [3]])
    prompts = TOKENS[:, :6] * mask
    inputs = {"input_ids": torch.tensor(prompts), "attention_mask": torch.tensor(mask).long()}
    options = {"max_new_tokens": 9, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    want = reference.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    options = {"max_new_tokens": 9, "segment_ids": mask, "temperature": 0, "eos_token_id": ()}
    tokens, _, drawn = models.generate(load(tmp_path), prompts, None, **options)
    np.testing.assert_array_equal(tokens, want.sequences)
    assert_close(drawn[:, 6:], torch.stack(want.logits, 1).log_softmax(-1).amax(-1), 1e-4)


@pytest.mark.wide
@each_family
def test_transformers_loads_a_save_with_merged_adapters_and_nothing_is_lost(family, tmp_path):
    written(FAMILIES[family], tmp_path / "base", keeps_settings=True)
    model = load(tmp_path / "base")
    models.save_pretrained(model, tmp_path / "same")
    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("base", "same"))
    assert sorted(x.tobytes() for x in before.values()) == sorted(
        x.tobytes() for x in after.values()
    )
    assert same_weights(load(tmp_path / "same"), model)
    models.save_pretrained(with_lora(model), tmp_path / "merged")
    want = their_log_probs(reopened(FAMILIES[family], tmp_path / "merged"))
    assert_same_log_probs(log_probs(model), want)


@pytest.mark.slow
@each_family
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_loads_our_adapters_and_we_load_its_own(family, tmp_path):
    peft = pytest.importorskip("peft", minversion="0.22")
    written(FAMILIES[family], tmp_path / "base")
    model = with_lora(load(tmp_path / "base"))
    models.save_adapter(model, tmp_path / "ours")
    base = reopened(FAMILIES[family], tmp_path / "base")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    assert_same_log_probs(log_probs(model), their_log_probs(theirs))
    theirs.save_pretrained(tmp_path / "theirs")
    again = load(tmp_path / "base")
    models.load_adapter(again, tmp_path / "theirs")
    assert_same_log_probs(log_probs(again), their_log_probs(theirs))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_save_never_drops_a_folders_towers(family, tmp_path):
    settings = FAMILIES[family]
    deeper = settings | {"vision_config": settings["vision_config"] | {"num_hidden_layers": 2}}
    written(settings, tmp_path / "other")
    written(deeper, tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    for model in (load(tmp_path / "other"), models.from_config(deeper, rngs=nnx.Rngs(0))):
        with pytest.raises(FileExistsError, match="vision_tower, and this model has other towers"):
            models.save_pretrained(model, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    models.save_pretrained(load(tmp_path), tmp_path)
    reopened(deeper, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_towers_adapters_load_unless_they_have_trained(tmp_path):
    peft = pytest.importorskip("peft", minversion="0.22")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    theirs = peft.get_peft_model(written(FAMILIES["gemma3"], tmp_path / "base"), config)
    for part in ("language_model", "vision_tower"):
        for name, factor in theirs.named_parameters():
            if "lora_B" in name and part in name:
                factor.data += 0.1
        theirs.save_pretrained(tmp_path / part)
    model = load(tmp_path / "base")
    with pytest.raises(ValueError, match=r"Trained in a tower.*vision_tower"):
        models.load_adapter(model, tmp_path / "vision_tower")
    models.load_adapter(model, tmp_path / "language_model")
    assert_same_log_probs(log_probs(model), their_log_probs(theirs))
    models.save_adapter(model, tmp_path / "ours")
    base = reopened(FAMILIES["gemma3"], tmp_path / "base")
    again = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    assert_same_log_probs(log_probs(model), their_log_probs(again))


def packed_in_mxfp4(folder):
    """Rewrites gpt-oss's experts as random MXFP4, and returns transformers' reading of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, rng, unpacked = load_file(folder / "model.safetensors"), np.random.default_rng(0), {}
    for name in [each for each in tensors if each.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = rng.integers(120, 125, size=blocks.shape[:3], dtype=np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(*map(torch.tensor, (blocks, scales))).float()
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": []}
    (folder / "config.json").write_text(json.dumps(settings))
    return unpacked


def test_mxfp4_experts_are_read_and_never_saved_over(tmp_path):
    settings = FAMILIES["gpt_oss"] | {"hidden_size": 64, "num_hidden_layers": 1}
    reference = written(settings, tmp_path)
    reference.load_state_dict(packed_in_mxfp4(tmp_path), strict=False)
    model = load(tmp_path)
    assert_same_log_probs(log_probs(model), their_log_probs(reference))
    with pytest.raises(FileExistsError, match="holds MXFP4"):
        models.save_pretrained(model, tmp_path)
    models.save_pretrained(model, tmp_path / "plain")
    assert_same_log_probs(their_log_probs(reopened(settings, tmp_path / "plain")), log_probs(model))
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"a scale for each block.*down_proj"):
        load(tmp_path)


def test_keys_that_a_borrowing_layer_never_reads_are_saved_again(tmp_path):
    written(FAMILIES["gemma4_text"], tmp_path)
    name, file = "model.layers.3.self_attn.k_proj.weight", tmp_path / "model.safetensors"
    save_file(load_file(file) | {name: np.float32([[1, 2]])}, file)
    models.save_pretrained(load(tmp_path), tmp_path / "again")
    assert load_file(tmp_path / "again/model.safetensors")[name].tolist() == [[1, 2]]


@pytest.mark.slow
def test_longrope_switches_where_transformers_does_and_never_within_a_row(tmp_path):
    reference = written(PHI4 | {"original_max_position_embeddings": 8}, tmp_path)
    model = load(tmp_path)
    for length in (8, 9):
        want = their_log_probs(reference, TOKENS[:, :length])
        assert_same_log_probs(log_probs(model, TOKENS[:, :length]), want)
    padded = log_probs(model, segment_ids=np.broadcast_to(np.arange(13) < 3, TOKENS.shape))
    assert_same_log_probs(padded[:, :3], their_log_probs(reference, TOKENS[:, :3]))
    options = {"temperature": 0, "eos_token_id": ()}
    tokens, _, drawn = models.generate(model, TOKENS[:, :9], None, max_new_tokens=3, **options)
    assert_close(
        drawn[:, 9:], their_log_probs(reference, np.asarray(tokens)).max(-1)[:, 8:-1], 1e-4
    )
    is_real = np.broadcast_to(np.arange(10) >= 7, (2, 10))
    run = functools.partial(models.generate, model, key=None, max_new_tokens=3, **options)
    assert_close(run(TOKENS[:, :10], segment_ids=is_real)[2][:, 7:], run(TOKENS[:, 7:10])[2])
    assert np.isnan(jax.jit(run)(TOKENS[:, :6])[2][:, 6]).all()
    with pytest.raises(ValueError, match=r"cannot grow past 8 tokens.*Lower that to 3"):
        models.generate(model, TOKENS[:, :5], None, max_new_tokens=4, **options)
    with pytest.raises(ValueError, match="room for at most 8 tokens"):
        model(TOKENS[:, :2], cache=model.init_cache(2, 9))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma2", {"hidden_activation": "gelu"}, "`hidden_activation` must be"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "`use_bidirectional_attention`"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "must have a section for"),
        ("gemma3", {"text_config": None}, "`text_config` must be a dictionary"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "must leave a layer of each type"),
        (
            "gemma4_text",
            {"per_layer_config": {"0": {"head_dim": 4}}},
            "`per_layer_config` may only",
        ),
        ("gemma4_text", {"rope_scaling": {"factor": 2.0}}, "`rope_scaling` must be unset"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "`swiglu_limit` must be 7.0"),
        ("phi4", {"partial_rotary_factor": 0.5}, "`short_factor` must list 2 numbers"),
        ("smollm3", {"no_rope_layers": [1]}, "`no_rope_layers` must give 0 or 1"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(family, changes, message):
    with pytest.raises(ValueError, match=message):
        models.from_config(FAMILIES[family] | changes, rngs=nnx.Rngs(0))
