"""PEFT loads our adapters, we load PEFT's, and transformers loads what we merge."""

import json
import warnings

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from fusedjax import models
from tests.models.checkpoint.adapters import (
    FAMILIES,
    TOKENS,
    assert_differ,
    assert_same_log_probs,
    load,
    log_probs,
    saved_base,
    trained,
    with_lora,
)
from tests.models.helpers import same_weights
from tests.models.qwen3_5 import helpers as qwen

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft", minversion="0.22")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PICTURE = qwen.processed([[2, (4, 6), 3]], length=11)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]


def reference(family, folder):
    is_multimodal = "vision_config" in FAMILIES[family]
    kind = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return getattr(transformers, kind).from_pretrained(folder, **options)


def theirs(model, family):
    inputs = PICTURE if "vision_config" in FAMILIES[family] else {"input_ids": TOKENS}
    with torch.no_grad():
        logits = model.eval()(**{name: torch.tensor(x) for name, x in inputs.items()}).logits
    return logits.log_softmax(-1).numpy()


def ours(model, family):
    return log_probs(model, "vision_config" in FAMILIES[family] and qwen.arguments(model, PICTURE))


def loaded_by_peft(family, base, folder):
    with warnings.catch_warnings():
        # PEFT only warns of a target that has no tensors, and of a key that it does not know.
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|not match)")
        return peft.PeftModel.from_pretrained(reference(family, base), folder)


def trained_by_peft(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
    rng = np.random.default_rng(2)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data = torch.tensor(0.2 * rng.standard_normal(parameter.shape)).float()
    return model


# Each case is a family, and the options of one or more calls of `add_lora`.
OURS = {
    "all": ("llama", {"dropout": 0.1}),
    "rslora": ("llama", {"rank_stabilized": True, "targets": ["q_proj", "lm_head"]}),
    "patterns": (
        "llama",
        {"targets": r"layers\.1\..*_proj"},
        {"targets": ["layers.0.mlp.up_proj"], "rank": 2, "rank_stabilized": True},
        {"targets": ["layers.0.self_attn.v_proj"], "alpha": 0.5},
    ),
    "whole": ("llama", {"modules_to_save": [*TABLES, "norm", "layers.0.mlp"]}),
    "tied head": ("tied", {"targets": ["all-linear", "lm_head"]}),
    "tied table": ("tied", {"modules_to_save": ["lm_head"]}),
    "mixtral": ("mixtral", {"targets": ["all-linear", "gate"]}),
    "experts": ("qwen3_moe", {"rank_stabilized": True}),
    "dense only": ("qwen3_moe", {"targets": r".*mlp\.\w+_proj", "modules_to_save": ["gate"]}),
    "whole experts": ("mixtral", {"modules_to_save": ["experts"]}),
    "first stack": ("mixtral", {"targets": STACKS[:1]}),
    "second stack": ("mixtral", {"targets": STACKS[1:]}),
    "two ranks": ("mixtral", {"targets": STACKS[:1]}, {"targets": STACKS[1:], "rank": 2}),
    "qwen3_5_text": ("qwen3_5_text", {"modules_to_save": ["model.norm", "conv1d"]}),
    "tower": ("qwen3_5", {"targets": ".*", "modules_to_save": ["merger", "patch_embed"]}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {"targets": ".*"}),
}
THEIRS = {
    "default": ("llama", {}),
    "all": ("llama", {"target_modules": "all-linear", "lora_dropout": 0.5, "use_rslora": True}),
    "patterns": (
        "llama",
        {
            "target_modules": r".*\.(q|v|up)_proj",
            "exclude_modules": ["1.self_attn.q_proj"],
            "rank_pattern": {"^model.layers.0.mlp.up_proj": 5, "v_proj": 2},
            "alpha_pattern": {r"1\..*_proj": 1.5},
        },
    ),
    "one layer": ("llama", {"target_modules": ["o_proj"], "layers_to_transform": 1}),
    "tower's layer": (
        "qwen3_5",
        {
            "target_modules": ["qkv", "up_proj"],
            "layers_to_transform": [0],
            "layers_pattern": "blocks",
        },
    ),
    "head": ("llama", {"target_modules": ["k_proj", "lm_head"]}),
    "whole": ("llama", {"modules_to_save": [*TABLES, "input_layernorm", "0.self_attn"]}),
    "tied head": ("tied", {"target_modules": ["k_proj", "lm_head"]}),
    "untied tables": ("tied", {"modules_to_save": TABLES}),
    "untied head": ("tied", {"modules_to_save": ["lm_head"]}),
    "untied embedding": ("tied", {"target_modules": ["lm_head"], "modules_to_save": TABLES[:1]}),
    "tied tables": ("tied", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "mixtral": ("mixtral", {"target_modules": "all-linear"}),
    "first stack": ("mixtral", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "second stack": ("mixtral", {"target_modules": [], "target_parameters": STACKS[1:]}),
    "parameter": ("llama", {"target_parameters": ["o_proj.weight"], "rank_pattern": {"weight": 2}}),
    "experts": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "qwen3_5_text": ("qwen3_5_text", {"target_modules": "all-linear"}),
    "tower": ("qwen3_5", {"target_modules": "all-linear", "modules_to_save": ["pos_embed"]}),
    "qwen3_5_moe": ("qwen3_5_moe", {"target_modules": "all-linear", "target_parameters": STACKS}),
}


@pytest.mark.wide(2)
@pytest.mark.parametrize("case", OURS)
def test_peft_loads_our_adapter_and_transformers_its_merge(case, tmp_path):
    family, *calls = OURS[case]
    model = saved_base(family, tmp_path / "base")
    for options in calls:
        with_lora(model, **options)
    want = ours(model, family)
    models.save_adapter(model, tmp_path / "adapter")
    models.save_pretrained(model, tmp_path / "merged")

    assert_differ(theirs(reference(family, tmp_path / "base"), family), want)
    adapted = loaded_by_peft(family, tmp_path / "base", tmp_path / "adapter")
    assert_same_log_probs(theirs(adapted, family), want)
    assert_same_log_probs(theirs(reference(family, tmp_path / "merged"), family), want)
    assert same_weights(models.without_adapters(model), load(tmp_path / "base"))
    assert_same_log_probs(ours(load(tmp_path / "adapter"), family), want)


@pytest.mark.wide(2)
@pytest.mark.parametrize("case", THEIRS)
def test_we_load_pefts_adapter_and_can_save_it_again(case, tmp_path):
    family, settings = THEIRS[case]
    base = saved_base(family, tmp_path / "base")
    adapted = trained_by_peft(reference(family, tmp_path / "base"), **settings)
    want = theirs(adapted, family)
    adapted.save_pretrained(tmp_path / "adapter")

    model = load(tmp_path / "adapter")
    assert_differ(theirs(reference(family, tmp_path / "base"), family), want)
    assert_same_log_probs(ours(model, family), want)
    assert same_weights(models.without_adapters(model), base)
    assert nnx.graphdef(models.without_adapters(model)) == nnx.graphdef(base)
    models.save_adapter(model, tmp_path / "again")
    again = loaded_by_peft(family, tmp_path / "base", tmp_path / "again")
    assert_same_log_probs(theirs(again, family), want)
    models.save_pretrained(model, tmp_path / "merged")
    assert_same_log_probs(theirs(reference(family, tmp_path / "merged"), family), want)


def test_hand_wrapped_layers_save_as_an_adapter(tmp_path):
    model, rngs = saved_base("llama", tmp_path / "base"), nnx.Rngs(0)
    attention, mlp = with_lora(model, targets=["o_proj"]).layers[0].self_attn, model.layers[1].mlp
    attention.o_proj = nnx.LoRA(24, 2, 24, base_module=attention.o_proj, rngs=rngs)
    model.lm_head = nnx.LoRA(24, 4, 131, base_module=model.lm_head, rngs=rngs)
    linear = nnx.LoRALinear(24, 37, use_bias=False, lora_rank=2, rngs=rngs)
    linear.kernel, mlp.up_proj = mlp.up_proj.kernel, linear
    models.save_adapter(trained(model), tmp_path / "adapter")
    adapted = loaded_by_peft("llama", tmp_path / "base", tmp_path / "adapter")
    assert_same_log_probs(theirs(adapted, "llama"), log_probs(model))


def test_an_adapter_of_the_text_class_fits_the_multimodal_model(tmp_path):
    saved_base("qwen3_5", tmp_path / "base")
    text = reference("qwen3_5_text", tmp_path / "base")
    settings = {"target_modules": r"model\.layers\..*_proj\w*", "modules_to_save": ["norm"]}
    adapted = trained_by_peft(text, **settings, rank_pattern={r"^model\.layers\.0.*": 2})
    adapted.save_pretrained(tmp_path / "adapter")
    assert_same_log_probs(log_probs(load(tmp_path / "adapter")), theirs(adapted, "qwen3_5_text"))


def test_weights_beside_an_adapter_are_its_base_as_in_transformers(tmp_path):
    models.save_adapter(with_lora(saved_base("llama", tmp_path / "named")), tmp_path / "both")
    saved_base("llama", tmp_path / "other", seed=5)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "other" / name).rename(tmp_path / "both" / name)
    model = load(tmp_path / "both")
    assert_same_log_probs(log_probs(model), theirs(reference("llama", tmp_path / "both"), "llama"))

    # An adapter that names that folder gets its weights, and not its adapter too.
    models.save_adapter(trained(model), tmp_path / "next")
    assert same_weights(load(tmp_path / "next"), model)
    assert_same_log_probs(log_probs(model), theirs(reference("llama", tmp_path / "next"), "llama"))
    models.save_adapter(model, tmp_path / "both")
    models.save_pretrained(model, tmp_path / "merged")
    assert not (tmp_path / "merged" / "adapter_config.json").exists()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "block", "names"),
    [
        ("mixtral", "0.block_sparse_moe", ("w1", "w3", "w2")),
        ("qwen3_moe", "1.mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_an_older_adapter_with_a_module_for_each_expert(family, block, names, tmp_path):
    """The reference adds each product to that expert's own tensor in the checkpoint."""
    model, rng, factors = saved_base(family, tmp_path / "base"), np.random.default_rng(0), {}
    weights = load_file(tmp_path / "base" / "model.safetensors")
    modules = [f"experts.{expert}.{name}" for expert in range(4) for name in names][1:]
    modules = [f"model.layers.{block}.{each}" for each in (*modules, "gate")]
    for module in modules:
        rank, alpha = 2 if ".2." in module else 3, 7 if module.endswith(names[1]) else 5
        outputs, inputs = weights[f"{module}.weight"].shape
        a, b = (0.3 * rng.standard_normal(x, np.float32) for x in ((rank, inputs), (outputs, rank)))
        factors[f"base_model.model.{module}.lora_A.weight"] = a
        factors[f"base_model.model.{module}.lora_B.weight"] = b
        weights[f"{module}.weight"] = weights[f"{module}.weight"] + alpha / rank**0.5 * b @ a
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "use_rslora": True}
    settings |= {"rank_pattern": {r"2\.\w+": 2}, "alpha_pattern": {names[1]: 7}}
    settings |= {"target_modules": modules, "lora_dropout": 0.1}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    save_file(factors, tmp_path / "adapter_model.safetensors")
    save_file(weights, tmp_path / "base" / "model.safetensors", metadata={"format": "pt"})

    models.load_adapter(model, tmp_path)
    assert_same_log_probs(log_probs(model), theirs(reference(family, tmp_path / "base"), family))


@pytest.mark.wide
@pytest.mark.parametrize("version", ["0.18.1", "0.19.1"])
def test_the_stacks_of_an_older_peft_are_transposed(version, tmp_path):
    # The first stack is square, so that only the version tells which way round it is.
    model = saved_base("mixtral", tmp_path / "base", intermediate_size=12)
    base = reference("mixtral", tmp_path / "base")
    base.model.layers[0].mlp.experts.is_transposed = (
        version == "0.18.1"
    )  # PEFT then does as it did.
    adapted = trained_by_peft(base, target_modules=[], target_parameters=STACKS)
    adapted.peft_config["default"].peft_version = version
    adapted.save_pretrained(tmp_path / "adapter")
    models.load_adapter(model, tmp_path / "adapter")
    assert_same_log_probs(log_probs(model), theirs(adapted, "mixtral"))


def test_an_adapter_in_pytorchs_format_and_bfloat16(tmp_path):
    model = saved_base("llama", tmp_path / "base")
    adapted = trained_by_peft(reference("llama", tmp_path / "base"), target_modules=["lm_head"])
    adapted.bfloat16().save_pretrained(tmp_path / "adapter", safe_serialization=False)
    models.load_adapter(model, tmp_path / "adapter")
    want = adapted.base_model.model.lm_head.lora_B.default.weight.detach().float().numpy()
    np.testing.assert_array_equal(model.lm_head.lora.lora_b[...], want.T, strict=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "`use_dora`.*DoRA"),
        ({"lora_bias": True}, "`lora_bias`"),
        ({"init_lora_weights": "pissa"}, '`init_lora_weights`.*"pissa"'),
        ({"trainable_token_indices": [1]}, "`trainable_token_indices`"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*adapts an embedding"),
        ({"target_modules": ["lm_head"]}, "Neither the model's.*lm_head.base_layer.weight"),
    ],
)
def test_what_we_lack_is_named(settings, message, tmp_path):
    saved_base("llama", tmp_path / "base")
    model = saved_base("llama", tmp_path / "other", seed=1)
    trained_by_peft(reference("llama", tmp_path / "base"), **settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        models.load_adapter(model, tmp_path)
    assert same_weights(model, load(tmp_path / "other"))
