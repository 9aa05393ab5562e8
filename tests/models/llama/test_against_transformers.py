"""Checkpoints that transformers writes, with transformers in float64 as the reference."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax import linear_log_probs, models
from fusedjax.models._checkpoint import writing
from fusedjax.models.llama.config import LlamaConfig
from tests.models.helpers import (
    TINY,
    assert_all_close,
    assert_close,
    by_name,
    jitted_logits,
    random_tokens,
    random_values,
    randomised,
    tiny_model,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CONTEXT = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **CONTEXT}
FAMILIES = {
    "llama-tied": {"tie_word_embeddings": True, "num_hidden_layers": 2, "rms_norm_eps": 0.01},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3 | CONTEXT},
    "mistral": {"model_type": "mistral", "sliding_window": 5, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2", "rope_scaling": YARN, "max_position_embeddings": 256},
    "qwen3": {"model_type": "qwen3", "head_dim": 10, "num_key_value_heads": 4},
}


def reference_model(settings):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(TINY | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(random_values(rng, name, parameter.shape)).float()
    return model


def reference_gradients(model):
    """Spells out the documented parameter names, without the loader's own mapping."""
    gradients = {}
    for name, parameter in model.named_parameters():
        layer, _, leaf = name.removeprefix("model.").rpartition(".")
        if leaf == "weight":
            leaf = "scale" if "norm" in layer else "embedding" if "embed" in layer else "kernel"
        gradient = parameter.grad.numpy()
        gradients[f"{layer}.{leaf}"] = gradient.T if leaf == "kernel" else gradient
    return gradients


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_every_gradient(family, tmp_path):
    reference = reference_model(FAMILIES[family])
    reference.save_pretrained(tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    tokens, labels = random_tokens(2, 3, 19)
    cotangent = np.random.default_rng(2).standard_normal(tokens.shape, np.float32)
    # Uneven steps, since RoPE cannot tell positions from the same ones moved along.
    positions = np.cumsum(tokens % 3 + 1, axis=1)

    logits = reference.double()(
        torch.tensor(tokens),
        position_ids=torch.tensor(positions),
        attention_mask=torch.ones(tokens.shape, dtype=torch.long),
    ).logits
    want = logits.log_softmax(-1).gather(-1, torch.tensor(labels)[..., None])[..., 0]
    want.backward(torch.tensor(cotangent).double())

    def loss(model):
        log_probs = linear_log_probs(model(tokens, positions=positions), model.head, labels)
        return (log_probs * cotangent).sum(), log_probs

    model = models.from_pretrained(tmp_path, dtype=jnp.float32, remat=family == "llama-tied")
    gradients, got = jax.jit(nnx.grad(loss, has_aux=True))(model)
    assert_close(got, want.detach())
    assert_all_close(by_name(gradients), reference_gradients(reference), 2e-5)


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 500_000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 7.0, "rope_parameters": LLAMA3 | CONTEXT | {"rope_theta": 500.0}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN, "original_max_position_embeddings": 128},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 2.0}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"attention_factor": 1.5}},
        {"rope_scaling": YARN | {"attn_factor": 0.88, "finetuned": True}},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": {"factor": 2.0}},
    ],
)
def test_rope_frequencies(rope):
    settings = rope | {"head_dim": 64, "max_position_embeddings": 256}
    want = reference_model(settings).model.rotary_emb
    got = LlamaConfig.from_settings(TINY | settings).rotary
    # Each one by itself, because the slow ones that scaling changes add nothing to a norm.
    np.testing.assert_allclose(got.frequencies, want.inv_freq, rtol=1e-5)
    assert got.amplitude == pytest.approx(want.attention_scaling)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_absent_keys_mean_what_they_do_to_transformers(model_type):
    settings = TINY | {"model_type": model_type, "num_attention_heads": 64, "hidden_size": 128}
    settings |= {"rope_scaling": dict(LLAMA3), "use_sliding_window": True, "num_hidden_layers": 30}
    del settings["num_key_value_heads"]
    filled = json.loads(
        transformers.AutoConfig.for_model(**copy.deepcopy(settings)).to_json_string()
    )
    assert LlamaConfig.from_settings(settings) == LlamaConfig.from_settings(filled)


@pytest.mark.parametrize("family", ["llama-tied", "qwen2"])
def test_transformers_loads_a_save_with_merged_adapters(family, tmp_path, monkeypatch):
    if family == "qwen2":
        monkeypatch.setattr(writing, "MAX_SHARD_BYTES", 10_000)
    model = tiny_model(**FAMILIES[family])
    attention = model.layers[0].self_attn
    attention.q_proj = nnx.LoRA(24, 3, 24, base_module=attention.q_proj, rngs=nnx.Rngs(0))
    models.save_pretrained(randomised(model, seed=3), tmp_path)

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    tokens = random_tokens(2, 19)
    want = loaded.double()(torch.tensor(tokens)).logits.detach()
    assert_close(jitted_logits(model, tokens), want)


@pytest.mark.wide
@pytest.mark.parametrize("family", ["llama-tied", "mistral", "qwen2", "qwen3"])
def test_greedy_generation(family, tmp_path):
    reference = reference_model(FAMILIES[family])
    mask = np.arange(7) >= np.array([[0], [2], [6]])
    prompts = random_tokens(3, 7) * mask

    def greedy(**options):
        inputs = {"input_ids": torch.tensor(prompts), "attention_mask": torch.tensor(mask).long()}
        return reference.generate(**inputs, max_new_tokens=12, do_sample=False, **options).numpy()

    reference.generation_config.update(eos_token_id=None, pad_token_id=0)
    # The checkpoint ends a row at a token that the first one is known to reach.
    reference.generation_config.eos_token_id = [int(greedy()[0, 12])]
    reference.save_pretrained(tmp_path)
    want = greedy()

    model = models.from_pretrained(tmp_path, dtype=jnp.float32)
    got, sampled, _ = models.generate(
        model, prompts, None, max_new_tokens=12, segment_ids=mask, temperature=0
    )
    np.testing.assert_array_equal(got, np.pad(want, ((0, 0), (0, 19 - want.shape[1]))))
    assert sampled[0].sum() <= 6
